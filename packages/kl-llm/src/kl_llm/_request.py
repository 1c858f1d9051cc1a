"""Checks what a caller asks for, before anything reaches the GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from kl_core import InputError, UsageError
from kl_llm._config import Config

_COLDEST, _HOTTEST = 1e-20, 1e20  # Dividing by them stays within float32.


@dataclass(frozen=True)
class Row:
    """One prompt, the most tokens that may follow it, and the seed of its draws."""

    prompt: list[int]
    budget: int
    seed: int


@dataclass(frozen=True)
class Request:
    """One batch of prompts with its options, checked.

    `sampling` has the temperature, top-k and top-p, as the method `decode` takes them.
    """

    rows: list[Row]
    sampling: tuple[float, float, float]
    stop_tokens: frozenset[int]


def is_integer(value: object) -> bool:
    """Whether `value` is a whole number, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise UsageError(f"{name}={value!r:.60} is not valid.", f"Give {wanted}.")


def make_request(
    config: Config,
    prompts: Sequence[Sequence[Any]],
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Sequence[int] | None = None,
) -> Request:
    """Check the arguments of `generate`, and fill in the model's defaults."""
    for name, value in (("max_new_tokens", max_new_tokens), ("top_k", top_k), ("seed", seed)):
        _require(value is None or (is_integer(value) and value >= 0), name, value, "a whole number from 0")
    stops = config.stop_tokens if stop_tokens is None else stop_tokens
    is_list = isinstance(stops, (list, tuple, set, frozenset))
    _require(is_list and all(map(is_integer, stops)), "stop_tokens", stops, "a list of token ids")
    seeds = np.random.SeedSequence(seed).generate_state(len(prompts), np.uint64).view(np.int64).tolist()
    rows = []
    for index, prompt in enumerate(prompts):
        label = "The prompt" if len(prompts) == 1 else f"Prompt {index}"
        budget = _budget(config, len(prompt), max_new_tokens, label)
        rows.append(Row(_tokens(config, prompt, label), budget, seeds[index]))
    return Request(rows, _sampling(config, temperature, top_k, top_p), frozenset(stops))


def _sampling(
    config: Config, temperature: float | None, top_k: int | None, top_p: float | None
) -> tuple[float, float, float]:
    if top_p is not None:
        _require(_is_number(top_p) and 0 < top_p <= 1, "top_p", top_p, "a number above 0 and at most 1")
    if temperature is None:
        temperature = config.temperature
        if not temperature and (top_k is not None or top_p is not None):
            raise UsageError("top_k and top_p do nothing in greedy decoding.", "Give a temperature too, such as 1.0.")
    _require(_is_number(temperature) and 0 <= temperature < math.inf, "temperature", temperature, "a number from 0")
    if not temperature:
        return 0.0, 0.0, 1.0
    if config.unapplied_filters:
        raise UsageError(
            f"The model's generation config samples with {', '.join(config.unapplied_filters)}, which a compiled model "
            "does not apply.",
            "Give a temperature of 0, or remove that from the generation config and compile again.",
        )
    return (
        min(max(temperature, _COLDEST), _HOTTEST),
        min(config.top_k if top_k is None else top_k, config.vocabulary),
        config.top_p if top_p is None else top_p,
    )


def _tokens(config: Config, prompt: Sequence[Any], label: str) -> list[int]:
    if not prompt:
        raise InputError(f"{label} is empty.", "Give at least one token.")
    for place, token in enumerate(prompt):
        if not (type(token) is int or is_integer(token)) or not 0 <= token < config.vocabulary:
            raise InputError(
                f"{label} has {token!r:.60} at position {place}, which is not a token of this model.",
                f"Give whole numbers from 0 to {config.vocabulary - 1}, from the model's own tokenizer.",
            )
    return [int(token) for token in prompt]


def _budget(config: Config, length: int, asked: int | None, label: str) -> int:
    """The most tokens that may follow a prompt of `length` tokens. `asked` is the caller's `max_new_tokens`."""
    room = config.max_length - length
    needed = 1 if asked is None else asked
    if needed > room:
        raise InputError(
            f"{label} does not fit: its {length} tokens and {needed} new exceed max_length={config.max_length}.",
            "Shorten it, ask for fewer new tokens, or compile with a larger max_length.",
        )
    if asked is not None:
        return asked
    if config.max_new_tokens is not None:
        return min(config.max_new_tokens, room)
    if config.stop_length is None:
        return room
    if length >= config.stop_length:
        raise InputError(
            f"{label} has {length} tokens, and the model's generation config ends an answer at {config.stop_length}.",
            "Give max_new_tokens.",
        )
    return min(config.stop_length - length, room)
