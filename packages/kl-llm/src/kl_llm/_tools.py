"""Finds the calls of tools in an answer. The chat template shows how the model writes one."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from kl_core import InputError
from kl_llm._text import Text

_NAME = "find_the_weather"
_ARGUMENTS = {"place": "Sample Town"}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "A town."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A sample.", "parameters": _PARAMETERS}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_WORDS = "It is dry."
_QUESTION = {"role": "user", "content": "Is it raining?"}


@dataclass(frozen=True)
class ToolCall:
    """The model asks for the function `name` to be called with `arguments`."""

    name: str
    arguments: dict[str, Any]


def _object_at(text: str, start: int) -> tuple[dict[str, Any], int]:
    """The JSON object that starts there, and its end. If none does, the object is empty."""
    try:
        found, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return {}, start
    return (found, end) if isinstance(found, dict) else ({}, start)


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes a call: `opening`, and then a JSON object with these two keys.

    `marker` is what an answer's text shows of the opening, such as "<tool_call>". If it is empty, an answer that calls
    a tool starts with the JSON. `closing` is what the text shows after the JSON, such as "</tool_call>".
    """

    opening: str
    marker: str
    closing: str
    name_key: str
    arguments_key: str

    @staticmethod
    def of(text: Text) -> ToolFormat:
        """Render a sample call with the chat template, and see how it comes out."""
        asked = text.chat.render([_QUESTION], [_TOOL])

        def written(**message: Any) -> str:
            whole = text.chat.render([_QUESTION, {"role": "assistant", **message}], [_TOOL])
            return whole[len(os.path.commonprefix([asked, whole])) :]  # noqa: RUF071

        answer = written(content="", tool_calls=[_CALL])
        end_of_turn = text.as_answered(written(content=_WORDS).rpartition(_WORDS)[2])
        for brace in re.finditer("{", answer):
            start = brace.start()
            found, end = _object_at(answer, start)
            keys = [[key for key, value in found.items() if value == wanted] for wanted in (_NAME, _ARGUMENTS)]
            if all(keys):
                last_line = answer[:start].rstrip().rpartition("\n")[2]
                opening = answer[answer.rindex(last_line, 0, start) : start] if last_line else ""
                marker = text.as_answered(opening).strip().removesuffix("[").strip()
                closing = text.as_answered(answer[end:]).removesuffix(end_of_turn)
                return ToolFormat(opening, marker, closing.strip(), keys[0][0], keys[1][0])
        raise InputError(
            "The model's chat template does not write a call of a tool as a JSON object, so its calls cannot be read.",
            'Give tool_choice="none" and read the answer yourself, or serve another model.',
        )

    def split(self, text: str, names: Collection[str]) -> tuple[str, list[ToolCall]]:
        """Take the calls of the functions `names` out of a text that starts where a call may.

        Returns the rest of the text too. A call that is cut short, or names another function, stays in it.
        """
        before_call = re.compile(rf"(?:{re.escape(self.marker)}|[\s\[,;])*" if self.marker else r"[\s\[,;]*")
        after_call = re.compile("".join(rf"(?:\s*{re.escape(word)})?" for word in self.closing.split()))
        kept, calls = [], []
        position = 0
        while position < len(text):
            start = _end_of(before_call, text, position)
            found, end = _object_at(text, start)
            name, arguments = found.get(self.name_key), found.get(self.arguments_key, {})
            if isinstance(name, str) and name in names and isinstance(arguments, dict):
                calls.append(ToolCall(name, arguments))
                position = _end_of(after_call, text, end)
                continue
            next_marker = text.find(self.marker, end) if self.marker else -1
            end = len(text) if next_marker < 0 else next_marker
            kept.append(text[position:end])
            position = end
        rest = "".join(kept)
        return ("" if calls and not rest.strip("] \t\r\n") else rest), calls


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    """Where a pattern ends that matches at any place, if only an empty text."""
    found = pattern.match(text, start)
    assert found is not None
    return found.end()
