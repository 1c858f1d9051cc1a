"""Text to tokens and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kl_core import Bundle, InputError, UsageError
from kl_llm._config import TOKENIZER_FILE, Config

_CONTEXT = 4
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Text:
    """A bundle's tokenizer and chat template."""

    def __init__(self, bundle: Bundle, config: Config) -> None:
        if TOKENIZER_FILE not in bundle.manifest.files:
            raise InputError(
                f"{bundle.manifest.name!r} was compiled without a tokenizer, so it takes no text.",
                "Give token ids, or compile it with tokenizer=.",
            )
        try:
            from tokenizers import Tokenizer

            from kl_llm._chat import ChatTemplate
        except ImportError as error:
            raise UsageError(f"Text needs the package {error.name}.", "Install kl-llm with its extra `text`.") from None
        self._tokenizer = Tokenizer.from_file(str(bundle.file(TOKENIZER_FILE)))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._chat = ChatTemplate(config.chat_template, config.special_tokens)

    def encode(self, prompt: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """A chat template writes the special tokens itself."""
        text = prompt if isinstance(prompt, str) else self._chat.render(prompt)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The prompt is not valid Unicode at character {error.start}.", "Decode it from its true encoding."
            ) from None
        return list(self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids)

    def pieces(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens`, as soon as it ends in a whole character.

        A token's text can depend on those before it, as a leading space does, so it is decoded after them.
        """
        context, pending = list(prompt[-_CONTEXT:]), []
        for token in tokens:
            pending.append(token)
            piece = self._after(context, pending)
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                context, pending = pending, []
        if piece := self._after(context, pending):
            yield piece

    def _after(self, context: list[int], tokens: list[int]) -> str:
        before, both = (self._tokenizer.decode(ids, skip_special_tokens=True) for ids in (context, context + tokens))
        if both.startswith(before) and not before.endswith(_INCOMPLETE):
            return str(both[len(before) :])
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))
