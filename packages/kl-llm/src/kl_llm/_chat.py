"""Renders a chat template. It comes with a model and is not trusted, so it runs in Jinja2's sandbox."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kl_core import InputError

_MEDIA = re.compile(r"(input_)?(image|audio|video|file|document)(s|_url)?")
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_MARK = "kernel-lens-message-{}-end"


class _Generation(jinja2.ext.Extension):
    """The tag `{% generation %}`, which marks the assistant's words for training and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    """A model's chat template.

    It offers the functions and variables that templates on the Hugging Face Hub expect.
    """

    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        functions = {"raise_exception": _reject, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
        return sandbox.from_string(self._source or "", {**self._special_tokens, **functions})

    @functools.cached_property
    def _variables(self) -> set[str]:
        """The names that the template reads."""
        try:
            return jinja2.meta.find_undeclared_variables(self._template.environment.parse(self._source or ""))
        except jinja2.TemplateError as error:
            raise _failure(error) from error

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """The conversation, up to where the assistant's answer starts. `arguments` are the template's own variables."""
        if self._source is None:
            raise InputError("The model's tokenizer has no chat template.", "Give the prompt as text.")
        if tools and "tools" not in self._variables:
            raise InputError("The model's chat template takes no tools.", "Leave them out, or serve another model.")
        for name in arguments or ():
            if name not in (own := self._variables - {"messages", "tools"}):
                raise InputError(
                    f"The model's chat template has no argument {name!r:.60}.",
                    f"Leave it out. The template reads: {', '.join(sorted(own)) or 'no others'}.",
                )
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or "role" not in message:
                raise InputError(f"Message {index} has no role.", 'Write each as {"role": "user", "content": "..."}.')
            if (medium := _medium_in(message)) is not None:
                raise InputError(
                    f"Message {index} has content of the type {medium!r:.60}, and a compiled model reads only text.",
                    "Leave it out, or describe it in words.",
                )
        if any(map(_has_text_parts, messages)) and not self._reads_parts:
            messages = [_with_parts_joined(message) for message in messages]
        variables = {"tools": tools or None, **(arguments or {})}
        if not (text := self._render(messages, variables)):
            raise InputError("The chat template gave no text.", "Correct the template, or give the prompt as text.")
        self._require_roles_shown(messages, variables)
        return text

    def _require_roles_shown(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> None:
        """Refuse a message that the template drops for its role. Many templates do so with "User" or "human"."""
        unusual = [index for index, message in enumerate(messages) if message["role"] not in _USUAL_ROLES]
        if not unusual:
            return
        marked = list(messages)
        for index in unusual:
            marked[index] = {**messages[index], "content": _MARK.format(index)}
        shown = set(re.findall(_MARK.format(r"(\d+)"), self._render(marked, variables)))
        for index in unusual:
            if str(index) not in shown:
                raise InputError(
                    f"The model's chat template leaves out message {index}, whose role is "
                    f"{messages[index]['role']!r:.60}.",
                    f"Give it one of the roles {', '.join(_USUAL_ROLES)}.",
                )

    @functools.cached_property
    def _reads_parts(self) -> bool:
        """Whether the template takes a list of parts as content. One that does not may print the list, or drop it."""
        words = "first\nsecond"  # In a printed list, the line break would be escaped.
        try:
            return words in self._render([{"role": "user", "content": [{"type": "text", "text": words}]}], {})
        except InputError:
            return False

    def _render(self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]) -> str:
        defaults = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **arguments})
        except Exception as error:
            raise _failure(error) from error


def _failure(error: Exception) -> InputError:
    return InputError(
        f"The chat template failed with {type(error).__name__}: {error}",
        "Check the messages' roles and contents, or give the prompt as text.",
    )


def _medium_in(message: Mapping[str, Any]) -> str | None:
    """The type of the first thing in a message that is not text, such as "image_url"."""
    content = message.get("content")
    parts = content if isinstance(content, (list, tuple)) else [content]
    labels = [str(key) for key, value in message.items() if not _is_absent(value)]
    for part in parts:
        if isinstance(part, Mapping):
            if "type" in part:
                labels.append(str(part["type"]))
            elif message["role"] != "tool":  # A tool's result may have any keys.
                labels.extend(map(str, part))
        elif not isinstance(part, (str, int, float, list, tuple, type(None))):
            return type(part).__name__
    return next(filter(_MEDIA.fullmatch, labels), None)


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, (list, tuple)) and not value)


def _has_text_parts(message: Mapping[str, Any]) -> bool:
    """Whether its content is a list of parts like {"type": "text", "text": "..."}."""
    content = message.get("content")
    if not isinstance(content, (list, tuple)):
        return False
    return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) and "type" in part for part in content)


def _with_parts_joined(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not _has_text_parts(message):
        return message
    return {**message, "content": "".join(part["text"] for part in message["content"])}
