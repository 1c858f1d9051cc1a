"""Reads the body of a request to OpenAI's API, as the arguments of `LLM.updates`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from kl_core import InputError

_SAME_NAME = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "n", "stop"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_RENAMED_IN_A_CHAT = {"tools": "tools", "chat_template_kwargs": "template_arguments"}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # They ask nothing of the answer.
# Options that are not implemented, each with the value at which it asks for nothing. Clients and routers send those.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("echo", "store", "no_stop_trim", "include_stop_str_in_output", "continue_final_message"), False),
    **dict.fromkeys(("return_hidden_states", "use_beam_search"), False),
    **dict.fromkeys(("parallel_tool_calls", "skip_special_tokens", "add_generation_prompt"), True),
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), True),
    "best_of": 1,
    "min_tokens": 0,
    "top_logprobs": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "service_tier": "auto",
    "suffix": "",
}
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.


@dataclass(frozen=True)
class Body:
    """The parsed body of a completion or chat request. `count` is the number of answers that it asks for."""

    model: Any
    prompts: list[Any]
    max_new_tokens: int | None
    options: dict[str, Any]
    streams: bool
    includes_usage: bool

    @property
    def count(self) -> int:
        each = self.options.get("n")
        return len(self.prompts) * (each if type(each) is int and each > 0 else 1)


def read_body(data: bytes, eos_tokens: list[int], *, is_chat: bool) -> Body:
    """Read a request for a model whose own stop tokens are `eos_tokens`.

    This refuses a field that would not be applied. `LLM` checks the values of the options.
    """
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not JSON: {error}.", "Send a JSON object in UTF-8.") from None
    fields = _fields(parsed, "The body")
    names = dict(zip(_SAME_NAME, _SAME_NAME, strict=True)) | (_RENAMED_IN_A_CHAT if is_chat else {})
    options = {ours: fields.pop(theirs) for theirs, ours in names.items() if theirs in fields}
    if type(options.get("seed")) is int:
        options["seed"] %= 2**64  # OpenAI takes negative ones.
    if options.get("top_k") == -1:
        options["top_k"] = 0
    options["stop_tokens"] = _stop_tokens(fields, eos_tokens)
    options["json_schema"] = _schema(fields.pop("response_format", None))
    max_new_tokens = _count(fields, "max_tokens", None if is_chat else _COMPLETION_TOKENS)
    if is_chat:
        prompts = [_messages(fields.pop("messages", None))]
        max_new_tokens = _count(fields, "max_completion_tokens", max_new_tokens)
        options["tool_choice"] = _tool_choice(fields.pop("tool_choice", None))
        if _flag(fields, "logprobs"):
            options["logprobs"] = fields.pop("top_logprobs", 0)
    else:
        prompts = _prompts(fields.pop("prompt", None))
        options["logprobs"] = fields.pop("logprobs", None)
    stream_options = _fields(fields.pop("stream_options", {}), "stream_options")
    streams, includes_usage = _flag(fields, "stream"), _flag(stream_options, "include_usage")
    body = Body(fields.pop("model", None), prompts, max_new_tokens, options, streams, includes_usage)
    for name, value in (fields | stream_options).items():
        if name not in _LABELS and (name not in _NEUTRAL or value != _NEUTRAL[name]):
            remedy = "Set logprobs to true." if name == "top_logprobs" and is_chat else "Leave it out."
            raise InputError(f"This server does not apply {name!r:.60} with the value {value!r:.60}.", remedy)
    return body


def _fields(value: Any, what: str) -> dict[str, Any]:
    """The fields of a JSON object. One that is null counts as left out."""
    if not isinstance(value, dict):
        raise InputError(f"{what} is not a JSON object.", "Send one, as in OpenAI's API.")
    return {name: item for name, item in value.items() if item is not None}


def _flag(fields: dict[str, Any], name: str) -> bool:
    value = fields.pop(name, False)
    if not isinstance(value, bool):
        raise InputError(f"{name}={value!r:.60} is not valid.", "Give true or false.")
    return value


def _count(fields: dict[str, Any], name: str, default: int | None) -> int | None:
    if name not in fields:
        return default
    value = fields.pop(name)
    if type(value) is not int or value < 0:
        raise InputError(f"{name}={value!r:.60} is not valid.", "Give a whole number from 0.")
    return value


def _stop_tokens(fields: dict[str, Any], eos_tokens: list[int]) -> list[int]:
    """As in vLLM, `stop_token_ids` end an answer beside the model's own, unless `ignore_eos` drops those."""
    given = fields.pop("stop_token_ids", [])
    if not _are_ids(given):
        raise InputError(f"stop_token_ids={given!r:.60} is not valid.", "Give a list of token ids.")
    return [*given] if _flag(fields, "ignore_eos") else [*given, *eos_tokens]


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _prompts(prompt: Any) -> list[Any]:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or _are_ids(value)

    if is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_prompt, prompt)):
        return prompt
    raise InputError("prompt is missing or not valid.", "Give a text, a list of token ids, or a list of those.")


def _messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not messages:
        raise InputError("messages is missing or empty.", 'Send [{"role": "user", "content": "..."}].')
    return [_message(_fields(message, f"Message {index}")) for index, message in enumerate(messages)]


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """The message as chat templates expect it. They take the arguments of a call as an object, and not as its text."""
    message.setdefault("content", "")
    if message.get("role") == "developer":
        message["role"] = "system"
    try:
        for call in message.get("tool_calls", ()):
            if isinstance(arguments := call["function"]["arguments"], str):
                call["function"]["arguments"] = json.loads(arguments or "{}")
    except (TypeError, KeyError, ValueError, RecursionError):
        raise InputError(
            "A message has tool_calls that are not valid.", "Send them as this server gave them."
        ) from None
    return message


def _tool_choice(choice: Any) -> Any:
    """The choice as a text. A function is named as {"type": "function", "function": {"name": ...}}."""
    function = choice.get("function") if isinstance(choice, dict) else None
    return function.get("name", choice) if isinstance(function, dict) else choice


def _schema(response_format: Any) -> Any:
    fields = _fields(response_format or {"type": "text"}, "response_format")
    kind = fields.get("type")
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind == "json_schema" and "schema" in _fields(fields.get("json_schema"), "json_schema"):
        return fields["json_schema"]["schema"]
    raise InputError(
        "response_format is not valid.",
        'Give the type "text" or "json_object", or "json_schema" with {"json_schema": {"schema": {...}}}.',
    )
