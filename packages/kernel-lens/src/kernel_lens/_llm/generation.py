"""Reads a model's generation config, and refuses what would make `generate` choose other tokens than ours."""

from __future__ import annotations

from typing import Any

from kl_core import UsageError

# Each setting that is not implemented, with the value at which it does nothing. None does nothing either.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("penalty_alpha", "min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("token_healing", "remove_invalid_values"), False),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"), []),  # noqa: RUF024
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints", "sequence_bias")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers", "top_h", "max_time")),
    "encoder_repetition_penalty": 1,
}


def require_supported(generation: Any) -> None:
    """Refuse a generation config with a setting that a compiled model does not apply."""
    for name, neutral in _NEUTRAL.items():
        if (value := getattr(generation, name, None)) not in (None, neutral):
            raise UsageError(
                f"The model's generation config sets {name}={value!r:.60}, which a compiled model does not apply.",
                f"To generate without it, set model.generation_config.{name} = None before compiling.",
            )


def repetition_penalty(generation: Any) -> float:
    """The penalty of a generation config, which is 1 if it has none."""
    penalty = generation.repetition_penalty
    if penalty is not None and not penalty > 0:
        raise UsageError(f"The model's generation config sets repetition_penalty={penalty}.", "Make it above 0.")
    return 1.0 if penalty is None else float(penalty)


def defaults(generation: Any) -> dict[str, Any]:
    """The fields of `kl_llm.Config` that it gives."""
    stops = generation.eos_token_id
    return {
        "stop_tokens": [] if stops is None else [stops] if isinstance(stops, int) else list(stops),
        "max_new_tokens": generation.max_new_tokens,
        "top_k": generation.top_k or 0,
        "top_p": 1.0 if generation.top_p is None else generation.top_p,
    }
