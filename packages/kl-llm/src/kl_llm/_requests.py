"""Turns a call's prompts and options into requests for the scheduler, each with its reader."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kl_core import Bundle, InputError, UsageError
from kl_llm._answers import AnswerReader, CallFinder
from kl_llm._config import TOKENIZER_FILE, Config
from kl_llm._extras import missing_package
from kl_llm._options import Options, budget, checked_tokens
from kl_llm._scheduling.request import Request
from kl_llm._text import Text
from kl_llm._tools import ToolFormat

if TYPE_CHECKING:
    from kl_llm._grammar import Grammars, Matcher

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
FORMS = "A prompt is a text, a list of token ids, or a list of chat messages."


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def listed(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts of a call as a list, and whether the caller gave a list of them."""
    prompts = _plain(prompts)
    is_list = isinstance(prompts, (list, tuple)) and bool(prompts)
    is_batch = is_list and isinstance(_plain(prompts[0]), (str, list, tuple))
    found = [_plain(prompt) for prompt in prompts] if is_batch else [prompts]
    for prompt in found:
        if not isinstance(prompt, (str, list, tuple)):
            raise InputError(f"Expected a prompt, got a {type(prompt).__name__}.", FORMS)
    return found, is_batch


def _is_chat(prompt: Any) -> bool:
    return not isinstance(prompt, str) and bool(prompt) and isinstance(prompt[0], Mapping)


def is_text(prompt: Any) -> bool:
    """Whether a prompt is a text or a list of chat messages, and not token ids."""
    return isinstance(prompt, str) or _is_chat(prompt)


class Requests:
    """Makes the requests for one model. It runs on the caller's thread, and loads what text needs at its first use."""

    def __init__(self, bundle: Bundle, config: Config) -> None:
        self._bundle = bundle
        self._config = config
        # It is read now, since a new export may replace the bundle's folder while the model serves.
        has_tokenizer = TOKENIZER_FILE in bundle.manifest.files
        self._tokenizer_json = bundle.file(TOKENIZER_FILE).read_text(encoding="utf-8") if has_tokenizer else None

    def _tokenizer(self) -> str:
        """The tokenizer's JSON. It raises if the model has no tokenizer."""
        if self._tokenizer_json is None:
            raise InputError(
                f"{self._bundle.manifest.name!r} was compiled without a tokenizer, so it takes no text.",
                "Compile it with its tokenizer: as tokenizer=, or saved in the checkpoint's folder. As it is, it takes "
                "only token ids, and cannot be served over HTTP.",
            )
        return self._tokenizer_json

    @functools.cached_property
    def text(self) -> Text:
        return Text(self._tokenizer(), self._config)

    @functools.cached_property
    def _tool_format(self) -> ToolFormat:
        return ToolFormat.of(self.text)

    @functools.cached_property
    def _grammars(self) -> Grammars:
        try:
            from kl_llm._grammar import Grammars
        except ImportError as error:
            raise missing_package("A JSON schema", error, extra="text") from None
        return Grammars(self._tokenizer(), self._config)

    def make(
        self, prompts: Sequence[Any], max_new_tokens: int | None, options: Options, *, decodes_ids: bool = False
    ) -> list[AnswerReader]:
        """Make a request for each answer, and return their readers. Nothing is submitted yet.

        With `decodes_ids`, the answer to a prompt of token ids has text as well as tokens.
        """
        config = self._config
        sampling, adjustments = options.sampling(config), options.adjustments(config)
        stop_tokens = frozenset(config.stop_tokens if options.stop_tokens is None else options.stop_tokens)
        functions, is_forced = _functions(options)
        grammar = self._grammar(options, functions, is_forced)
        count = options.n or 1
        seeds = np.random.SeedSequence(options.seed).generate_state(len(prompts) * count, np.uint64).view(np.int64)
        readers: list[AnswerReader] = []
        for number, prompt in enumerate(prompts):
            label = "The prompt" if len(prompts) == 1 else f"Prompt {number}"
            ids = self._encode(prompt, options, opening=self._tool_format.opening if is_forced else "")
            most = budget(config, len(ids), max_new_tokens, label)
            tokens = checked_tokens(config, ids, label)
            for _ in range(count):
                request = Request(
                    list(tokens),
                    most,
                    int(seeds[len(readers)]),
                    sampling,
                    adjustments,
                    stop_tokens,
                    grammar=None if grammar is None else grammar.copy(),
                    top_logprobs=options.logprobs,
                    is_watched=bool(options.stop),
                )
                self._require_supported(request)
                decoder = self.text.decoder(tokens) if decodes_ids or options.stop or is_text(prompt) else None
                names = [function["name"] for function in functions]
                calls = CallFinder(self._tool_format, names, is_forced=is_forced) if functions else None
                readers.append(AnswerReader(len(readers), request, decoder, options.stop_texts, calls))
        return readers

    def _encode(self, prompt: Any, options: Options, opening: str) -> Sequence[Any]:
        """The tokens of a prompt. `opening` starts the assistant's answer."""
        if _is_chat(prompt):
            text = self.text.chat.render(prompt, options.tools, options.template_arguments)
            return self.text.encode(text + opening, is_chat=True)
        if options.tools or options.template_arguments:
            raise UsageError("tools and template_arguments go to the chat template.", "Give the prompt as messages.")
        return self.text.encode(prompt) if isinstance(prompt, str) else prompt

    def _grammar(self, options: Options, functions: list[Any], is_forced: bool) -> Matcher | None:
        if options.json_schema is not None and functions:
            raise UsageError(
                "An answer that keeps to a JSON schema cannot call a tool.", 'Give tool_choice="none", or no schema.'
            )
        if is_forced:
            return self._grammars.for_call(self._tool_format, functions)
        return None if options.json_schema is None else self._grammars.for_schema(options.json_schema)

    def _require_supported(self, request: Request) -> None:
        if not self._config.page_size and (request.is_adjusted or request.top_logprobs is not None):
            raise UsageError(
                f"{self._bundle.manifest.name!r} was compiled by an earlier release, so it takes no penalty, min_p, "
                "logprobs or JSON schema.",
                "Leave those out, or compile it again.",
            )


def _functions(options: Options) -> tuple[list[Any], bool]:
    """The functions that the answer may call, and whether it must call one."""
    functions = [tool["function"] for tool in options.tools or ()]
    choice = options.tool_choice
    if choice == "none":
        return [], False
    if choice in (None, "auto"):
        return functions, False
    chosen = [function for function in functions if choice in ("required", function["name"])]
    if not chosen:
        raise UsageError(f"tool_choice={choice!r:.60} needs such a function among the tools.", "Add it to tools.")
    return chosen, True
