"""Reads a model's generation config, and refuses what would make `generate` choose other tokens than ours."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from kl_core import UsageError

# Each setting that is not implemented, with the value at which it does nothing. None does nothing either.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("token_healing", "remove_invalid_values"), False),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"), []),  # noqa: RUF024
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints", "sequence_bias")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers", "max_time")),
    "encoder_repetition_penalty": 1,
    "penalty_alpha": 0,
}
# The same for the settings that `generate` uses only when it samples.
_NEUTRAL_IN_SAMPLING: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_DEFAULT_TOP_K = 50  # The default of `generate`.


@dataclass(frozen=True)
class GenerationSettings:
    """What a generation config asks for, with the defaults of `generate` filled in.

    `unapplied_filters` are its filters for sampling that a compiled model lacks, such as "typical_p=0.9".
    """

    stop_tokens: list[int]
    max_new_tokens: int | None
    max_length: int | None
    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    unapplied_filters: list[str]

    @property
    def default_temperature(self) -> float:
        """The temperature of a call that gives none. At 0, decoding is greedy."""
        return self.temperature if self.do_sample else 0.0


def read_settings(config: Any) -> GenerationSettings:
    """Check a generation config. A setting that every call would need, and that is not implemented, is refused."""
    name = next(iter(_in_use(config, _NEUTRAL)), None)
    if name is not None:
        raise UsageError(
            f"The model's generation config sets {_shown(config, name)}, which a compiled model does not apply.",
            f"To generate without it, remove it from generation_config.json, or set model.generation_config.{name} to "
            "None before compiling.",
        )

    def read(name: str, default: Any, is_valid: Callable[[Any], bool], wanted: str) -> Any:
        value = getattr(config, name)
        if value is not None and not is_valid(value):
            raise UsageError(
                f"The model's generation config sets {_shown(config, name)}, which is not valid.",
                f"Make it {wanted}, in generation_config.json or in model.generation_config.",
            )
        return default if value is None else value

    stops = read("eos_token_id", [], _is_token_or_tokens, "a token id or a list of them")
    top_k = int(read("top_k", _DEFAULT_TOP_K, _is_whole, "a whole number"))
    top_p = float(read("top_p", 1, _is_share, "a number from 0 to 1"))
    return GenerationSettings(
        stop_tokens=[int(stops)] if _is_whole(stops) else [int(token) for token in stops],
        max_new_tokens=int(read("max_new_tokens", 0, _is_count, "a whole number from 1")) or None,
        max_length=int(read("max_length", 0, _is_count, "a whole number from 1")) or None,
        do_sample=read("do_sample", False, lambda value: isinstance(value, bool), "true or false"),
        temperature=float(read("temperature", 1, _is_number, "a number from 0")),
        # A top_p of 0 keeps the likeliest token alone, and a top_k below 0 is how some servers turn it off.
        top_k=1 if top_p == 0 else max(top_k, 0),
        top_p=top_p or 1.0,
        min_p=float(read("min_p", 0, _is_share, "a number from 0 to 1")),
        repetition_penalty=float(read("repetition_penalty", 1, _is_positive, "a number above 0")),
        unapplied_filters=[_shown(config, name) for name in _in_use(config, _NEUTRAL_IN_SAMPLING)],
    )


def _in_use(config: Any, neutral_values: dict[str, Any]) -> list[str]:
    """The names of those settings in `neutral_values` that `config` sets to a value that does something."""
    return [name for name, neutral in neutral_values.items() if getattr(config, name, None) not in (None, neutral)]


def _shown(config: Any, name: str) -> str:
    return f"{name}={getattr(config, name)!r:.60}"


def _is_whole(value: Any) -> bool:
    """Whether `value` is a whole number of any type. Some tools write 20 as 20.0."""
    return isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer()


def _is_count(value: Any) -> bool:
    return _is_whole(value) and value > 0


def _is_token_or_tokens(value: Any) -> bool:
    return all(map(_is_whole, value if isinstance(value, (list, tuple)) else [value]))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


def _is_share(value: Any) -> bool:
    return _is_number(value) and value <= 1
