"""Finds the calls of tools in an answer. The chat template shows how the model writes one."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from kl_core import InputError
from kl_llm._text import Text

_NAME = "find_the_weather"
_ARGUMENTS = {"place": "Sample Town"}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "A town."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A sample.", "parameters": _PARAMETERS}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_QUESTION = {"role": "user", "content": "Is it raining?"}


@dataclass(frozen=True)
class ToolCall:
    """The model asks for the function `name` to be called with `arguments`."""

    name: str
    arguments: dict[str, Any]


def _objects_in(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each outermost JSON object in a text, with the place at which it starts."""
    decoder = json.JSONDecoder()
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            found, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        else:
            yield start, found


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes a call: `opening`, and then a JSON object with these two keys.

    `marker` is what an answer's text shows of the opening, such as "<tool_call>". If it is empty, an answer that calls
    a tool starts with the JSON.
    """

    opening: str
    marker: str
    name_key: str
    arguments_key: str

    @staticmethod
    def of(text: Text) -> ToolFormat:
        """Render a sample call with the chat template, and see how it comes out."""
        asked = text.chat.render([_QUESTION], [_TOOL])
        answered = text.chat.render([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], [_TOOL])
        answer = answered[len(os.path.commonprefix([asked, answered])) :]  # noqa: RUF071
        for start, found in _objects_in(answer):
            keys = [[key for key, value in found.items() if value == wanted] for wanted in (_NAME, _ARGUMENTS)]
            if all(keys):
                last_line = answer[:start].rstrip().rpartition("\n")[2]
                opening = answer[answer.rindex(last_line, 0, start) : start] if last_line else ""
                marker = text.as_answered(opening).strip().removesuffix("[").strip()
                return ToolFormat(opening, marker, keys[0][0], keys[1][0])
        raise InputError(
            "The model's chat template does not write a call of a tool as a JSON object, so its calls cannot be read.",
            'Give tool_choice="none" and read the answer yourself, or serve another model.',
        )

    def calls_in(self, text: str, names: Collection[str]) -> list[ToolCall]:
        """The calls of these functions that a text has."""
        calls = []
        for _, found in _objects_in(text):
            name, arguments = found.get(self.name_key), found.get(self.arguments_key, {})
            if isinstance(name, str) and name in names and isinstance(arguments, dict):
                calls.append(ToolCall(name, arguments))
        return calls
