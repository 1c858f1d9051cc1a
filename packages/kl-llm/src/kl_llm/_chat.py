"""Renders a chat template. It comes with a model and is not trusted, so it runs in Jinja2's sandbox."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kl_core import InputError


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
        self._source, self._special_tokens = source, special_tokens

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        functions = {"raise_exception": _reject, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
        return sandbox.from_string(self._source or "", {**self._special_tokens, **functions})

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, up to where the assistant's answer starts."""
        if self._source is None:
            raise InputError("The model's tokenizer has no chat template.", "Give the prompt as text.")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or "role" not in message:
                raise InputError(f"Message {index} has no role.", 'Write each as {"role": "user", "content": "..."}.')
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:
            raise InputError(
                f"The chat template failed with {type(error).__name__}: {error}",
                "Check the messages' roles and contents, or give the prompt as text.",
            ) from error
