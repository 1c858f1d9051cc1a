"""What a caller may ask of an answer, and the checks that come before anything reaches the GPU."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from kl_core import InputError, UsageError
from kl_llm._config import MOST_LOGPROBS, Config

MOST_ANSWERS = 128
_MOST_STOPS = 16
_LONGEST_STOP = 1000
_TINY, _HUGE = 1e-20, 1e20  # Dividing by them stays within float32.


class Draw(NamedTuple):
    """How a token is drawn. At a `temperature` of 0, the likeliest one is taken."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def filters(self) -> bool:
        """Whether top-k or top-p may keep a token from being drawn."""
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)


class Adjustments(NamedTuple):
    """What changes the logits before the draw. The defaults change nothing."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `generate`, `stream`, `complete` and `updates`. None stands for the model's default.

    Attributes:
        temperature: At 0, the likeliest token is taken. Above 0, tokens are drawn.
        top_k: Draw only from this many of the likeliest tokens. 0 turns it off.
        top_p: Draw only from the likeliest tokens whose probabilities add up to this. 1 turns it off.
        min_p: Draw only from the tokens whose probability is at least this fraction of the likeliest token's.
        seed: The same call with the same seed draws the same random numbers, whatever else the model serves.
        repetition_penalty: Lowers the logits of the tokens in the prompt and the answer, as `transformers` does.
        presence_penalty: An amount that is subtracted from a token's logit once the answer contains that token.
        frequency_penalty: An amount that is subtracted from a token's logit for each time it occurs in the answer.
        stop_tokens: The token ids that end an answer.
        stop: A stop string, or a list of up to 16. The answer's text ends just before the first one that appears.
        n: The number of answers to the prompt.
        logprobs: Give each token's log probability, with those of this many of the likeliest tokens, up to 20.
        json_schema: The answer is JSON that fits this schema, unless it is cut short.
        tools: The functions that the model may call, in the form that OpenAI's API and `transformers` take.
        tool_choice: "auto", "none", "required", or the name of the function that must be called.
        template_arguments: The chat template's own variables, such as `enable_thinking`.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop_tokens: Sequence[int] | None = None
    stop: str | Sequence[str] | None = None
    n: int | None = None
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | None = None
    template_arguments: Mapping[str, Any] | None = None

    @staticmethod
    def of(given: Mapping[str, Any]) -> Options:
        """The options, once each of them is known and valid."""
        for name, value in given.items():
            if name not in _VALID:
                remedy = f"Use max_new_tokens, {', '.join(_VALID)}."
                if name == "do_sample":
                    remedy = "Give temperature=0 to take the likeliest token, or a higher temperature to sample."
                raise UsageError(f"There is no option {name!r:.60}.", remedy)
            _require(name, value, *_VALID[name])
        return Options(**given)

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def sampling(self, config: Config) -> Draw:
        """The temperature, top-k and top-p to draw with. The model's `config` supplies those that were not given."""
        temperature = config.temperature if self.temperature is None else self.temperature
        has_filters = self.top_k or self.min_p or self.top_p not in (None, 1)
        if self.temperature is None and not temperature and has_filters:
            raise UsageError(
                "top_k, top_p and min_p do nothing in greedy decoding.", "Give a temperature too, such as 1.0."
            )
        if not temperature:
            return Draw()
        if config.unapplied_filters:
            raise UsageError(
                f"The model's generation config samples with {', '.join(config.unapplied_filters)}, which a compiled "
                "model does not apply.",
                "Give a temperature of 0, or remove that from the generation config and compile again.",
            )
        top_k = config.top_k if self.top_k is None else self.top_k
        top_p = config.top_p if self.top_p is None else self.top_p
        return Draw(min(max(temperature, _TINY), _HUGE), min(top_k, config.vocabulary), top_p)

    def adjustments(self, config: Config) -> Adjustments:
        """The penalties and `min_p` to apply. Greedy decoding ignores `min_p`."""
        min_p = config.min_p if self.min_p is None else self.min_p
        return Adjustments(
            self.repetition_penalty or config.repetition_penalty,
            self.presence_penalty or 0.0,
            self.frequency_penalty or 0.0,
            min_p if self.sampling(config).temperature else 0.0,
        )


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _whole(least: int, most: float = math.inf) -> Callable[[Any], bool]:
    return lambda value: _is_integer(value) and least <= value <= most


def _number(least: float, most: float) -> Callable[[Any], bool]:
    def is_valid(value: Any) -> bool:
        if _is_integer(value):  # It may be too large for a float.
            return least <= int(value) <= most
        return isinstance(value, Real) and not isinstance(value, bool) and least <= float(value) <= most

    return is_valid


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, (list, tuple, set, frozenset)) and all(map(is_item, value))


def _is_stop(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _LONGEST_STOP


def _is_tool(value: Any) -> bool:
    function = value.get("function") if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping):
        return False
    return isinstance(function.get("name"), str) and isinstance(function.get("parameters", {}), Mapping)


# For each option: the test of a value, and the words in which an error asks for a valid one.
_VALID: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (_number(0, 1e308), "a number from 0"),
    "top_k": (_whole(0), "a whole number from 0"),
    "top_p": (_number(_TINY, 1), "a number above 0 and at most 1"),
    "min_p": (_number(0, 1), "a number from 0 to 1"),
    "seed": (_whole(0), "a whole number from 0"),
    "repetition_penalty": (_number(0.001, 1000), "a number from 0.001 to 1000"),
    "presence_penalty": (_number(-2, 2), "a number from -2 to 2"),
    "frequency_penalty": (_number(-2, 2), "a number from -2 to 2"),
    "stop_tokens": (_list_of(_is_integer), "a list of token ids"),
    "stop": (
        lambda value: _is_stop(value) or (_list_of(_is_stop)(value) and len(value) <= _MOST_STOPS),
        f"a text of 1 to {_LONGEST_STOP} characters, or a list of up to {_MOST_STOPS}",
    ),
    "n": (_whole(1, MOST_ANSWERS), f"a whole number from 1 to {MOST_ANSWERS}"),
    "logprobs": (_whole(0, MOST_LOGPROBS), f"a whole number from 0 to {MOST_LOGPROBS}"),
    "json_schema": (lambda value: isinstance(value, Mapping), 'a dict, such as {"type": "object"}'),
    "tools": (_list_of(_is_tool), 'a list of {"type": "function", "function": {"name": ..., "parameters": {...}}}'),
    "tool_choice": (lambda value: isinstance(value, str), '"auto", "none", "required" or the name of a function'),
    "template_arguments": (lambda value: isinstance(value, Mapping), "a dict of the template's variables"),
}
assert list(_VALID) == [field.name for field in dataclasses.fields(Options)]


def _require(name: str, value: object, is_valid: Callable[[Any], bool], wanted: str) -> None:
    if value is not None and not is_valid(value):
        raise UsageError(f"{name}={value!r:.60} is not valid.", f"Give {wanted}.")


def checked_tokens(config: Config, prompt: Sequence[Any], label: str) -> list[int]:
    """The prompt as a new list of tokens of this model. `label` names the prompt in an error."""
    if not prompt:
        raise InputError(f"{label} is empty.", "Give at least one token.")
    if set(map(type, prompt)) == {int} and min(prompt) >= 0 and max(prompt) < config.vocabulary:
        return list(prompt)
    for place, token in enumerate(prompt):
        if not _whole(0, config.vocabulary - 1)(token):
            raise InputError(
                f"{label} has {token!r:.60} at position {place}, which is not a token of this model.",
                f"Give whole numbers from 0 to {config.vocabulary - 1}, from the model's own tokenizer.",
            )
    return [int(token) for token in prompt]


def budget(config: Config, length: int, asked: int | None, label: str) -> int:
    """The most tokens that may follow a prompt of `length` tokens. `asked` is the caller's `max_new_tokens`."""
    _require("max_new_tokens", asked, _whole(0), "a whole number from 0")
    room = config.max_length - length
    needed = 1 if asked is None else asked
    if needed > room:
        raise InputError(
            f"{label} does not fit: its {length} tokens and {needed} new exceed max_length={config.max_length}.",
            "Shorten it, ask for fewer new tokens, or compile with a larger max_length.",
        )
    if asked is not None:
        return int(asked)
    if config.max_new_tokens is not None:
        return min(config.max_new_tokens, room)
    if config.stop_length is None:
        return room
    if length >= config.stop_length:
        raise InputError(
            f"{label} has {length} tokens, and the model's generation config ends an answer at {config.stop_length}.",
            "Give max_new_tokens, which is max_tokens in OpenAI's API.",
        )
    return min(config.stop_length - length, room)
