"""Text to tokens and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kl_core import InputError
from kl_llm._config import Config
from kl_llm._extras import missing_package

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_BYTES = 4  # The most in UTF-8.
_CHARACTERS_PER_TOKEN = 8  # More than in most texts, so that one which fits is usually read once.
_CUT_WORD_TOKENS = 256  # A text that is cut short can end in more tokens than the whole one has there.


class Text:
    """A bundle's tokenizer and chat template."""

    def __init__(self, tokenizer_json: str, config: Config) -> None:
        try:
            from tokenizers import Tokenizer

            from kl_llm._chat import ChatTemplate
        except ImportError as error:
            raise missing_package("Text", error, extra="text") from None
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.chat = ChatTemplate(config.chat_template, config.special_tokens)
        self._max_length = config.max_length
        added = self._tokenizer.get_added_tokens_decoder()
        self._special_tokens = frozenset(token for token, described in added.items() if described.special)

    def encode(self, text: str, *, is_chat: bool = False) -> list[int]:
        """The token ids of a text.

        The tokenizer's special tokens are added, unless it starts with them. A chat template has written its own.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The prompt is not valid Unicode at character {error.start}.", "Decode it from its true encoding."
            ) from None
        self._refuse_if_far_too_long(text)
        (plain,) = self._tokenizer.encode_batch([text], add_special_tokens=False)  # This form lets other threads run.
        if is_chat:
            return list(plain.ids)
        marked = self._tokenizer.post_process(plain)
        opening = marked.ids[: marked.sequence_ids.index(0)] if plain.ids else []
        is_marked_already = bool(opening) and plain.ids[: len(opening)] == opening
        return list(plain.ids if is_marked_already else marked.ids)

    def decoder(self, prompt: Sequence[int]) -> TextDecoder:
        return TextDecoder(self._tokenizer, self._special_tokens, prompt)

    def token_text(self, token: int) -> str:
        """The text of one token alone. A special token is spelled out."""
        return str(self._tokenizer.decode([token], skip_special_tokens=False))

    def as_answered(self, text: str) -> str:
        """What is left of `text` when the model writes it: all but its special tokens."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Refuse a huge text without tokenising all of it.

        This reads ever longer starts of the text, so the work depends on `max_length` and not on the text's size.
        """
        too_many = self._max_length + _CUT_WORD_TOKENS
        characters = too_many * _CHARACTERS_PER_TOKEN
        while characters < len(text):
            if len(self._tokenizer.encode(text[:characters], add_special_tokens=False)) > too_many:
                raise InputError(
                    f"The prompt does not fit: its {len(text):,} characters exceed max_length={self._max_length}.",
                    "Shorten it, or compile with a larger max_length.",
                )
            characters *= 2


class TextDecoder:
    """Turns the tokens of one answer into text, each piece as soon as it ends in a whole character.

    A token's text can depend on the tokens before it, as a leading space does. So each piece is decoded after a
    context. For the first piece that is the whole prompt, since a cut could split a character. For each later one it is
    the piece before it.
    """

    def __init__(self, tokenizer: Any, special_tokens: frozenset[int], prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = special_tokens
        self._context = list(prompt)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        if token in self._special_tokens or self._tokenizer.id_to_token(token) is None:
            return ""  # It has no text. If held back, it would be decoded again with each token.
        self._pending.append(token)
        if len(self._pending) > _CHARACTER_BYTES and self._ends_incomplete():
            return ""
        piece = self.rest()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._context = self._pending
        self._pending = []
        return piece

    def rest(self) -> str:
        """The text of the tokens that `add` has held back.

        Bytes that form no character can spoil the text of the bytes before them. Then the tokens are decoded alone.
        """
        if not self._pending:
            return ""
        before = self._tokenizer.decode(self._context, skip_special_tokens=True)
        both = self._tokenizer.decode(self._context + self._pending, skip_special_tokens=True)
        if both.startswith(before):
            return str(both[len(before) :])
        return str(self._tokenizer.decode(self._pending, skip_special_tokens=True))

    def _ends_incomplete(self) -> bool:
        """Whether the last few tokens show that the text still ends in U+FFFD. A long run of those is decoded once."""
        tails = (self._pending[-count:] for count in range(1, _CHARACTER_BYTES + 1))
        return all(self._tokenizer.decode(tail).endswith(_INCOMPLETE) for tail in tails)
