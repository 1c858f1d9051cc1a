"""Keeps an answer to a JSON schema, or to a call of a tool, with llguidance."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import llguidance.numpy

from kl_core import InputError
from kl_llm._config import Config
from kl_llm._scheduling.request import Array
from kl_llm._tools import ToolFormat

# A model that may write any whitespace sometimes writes nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_REMEDY = "Simplify the schema. The manual of llguidance lists the keywords that it supports."


class Matcher:
    """Follows one answer through a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._raise_error()

    def copy(self) -> Matcher:
        return Matcher(self._matcher.deep_copy())

    def allow(self, masks: Array, row: int) -> None:
        llguidance.numpy.fill_next_token_bitmask(self._matcher, masks, row)
        self._raise_error()

    def take(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._raise_error()
        return self._matcher.is_stopped()

    def _raise_error(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"The JSON schema cannot be followed: {self._matcher.get_error():.300}", _REMEDY)


class Grammars:
    """Makes the matchers for one model's tokens."""

    def __init__(self, tokenizer_json: str, config: Config) -> None:
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer_json, config.vocabulary, config.stop_tokens or None)
        except ValueError as error:
            raise InputError(f"llguidance cannot use the model's tokenizer: {error}", "Leave the schema out.") from None

    def for_schema(self, schema: Mapping[str, Any]) -> Matcher:
        return self._matcher(f"start: {_rule(schema)}")

    def for_call(self, form: ToolFormat, functions: Sequence[Mapping[str, Any]]) -> Matcher:
        """The grammar of one call of any of these functions, after the call's opening."""
        rules = [f"start: {' | '.join(f'call{at}' for at in range(len(functions)))}"]
        for at, function in enumerate(functions):
            head = json.dumps({form.name_key: function["name"], form.arguments_key: 0}).removesuffix("0}")
            rules.append(f'call{at}: {json.dumps(head)} arguments{at} "}}"')
            rules.append(f"arguments{at}: {_rule({'type': 'object', **function.get('parameters', {})})}")
        return self._matcher("\n".join(rules))

    def _matcher(self, lark: str) -> Matcher:
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        return Matcher(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0))


def _rule(schema: Mapping[str, Any]) -> str:
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': _SPACING}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The JSON schema is not JSON: {error}.", "Give plain dicts, lists and texts.") from None
