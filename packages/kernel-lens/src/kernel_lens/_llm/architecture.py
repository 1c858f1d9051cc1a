"""What a `transformers` model declares about its layers and its call."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from kernel_lens._llm.cache import ATTENTION, RECURRENT, refusal
from kl_core import UsageError


class Architecture:
    """What a `transformers` model declares about its layers and its call.

    `model` may wrap the `transformers` model, as PEFT does. It is the one that is called.
    """

    def __init__(self, model: Any) -> None:
        inner = _find_inner(model)
        self.config = inner.config
        self.generation_config = getattr(model, "generation_config", None) or inner.generation_config
        text = inner.config.get_text_config(decoder=True)
        self.layer_types, options = get_layer_types_and_kwargs(text)
        self.window: int = options.get("sliding_window", 0)
        if unknown := [kind for kind in self.layer_types if kind not in (*ATTENTION, *RECURRENT)]:
            raise refusal(f"it has layers of the type {unknown[0]!r}")
        self.attention_types = [kind for kind in ATTENTION if kind in self.layer_types]
        self.additive_mask = text._attn_implementation == "eager"
        if self.attention_types and text._attn_implementation not in ("sdpa", "eager"):
            raise UsageError(
                f"The model's attention is {text._attn_implementation!r}, which takes no mask over a fixed cache.",
                'Load it with attn_implementation="sdpa".',
            )
        self._parameters = inspect.signature(inner.forward).parameters
        self._cache_name = "cache_params" if "cache_params" in self._parameters else "past_key_values"
        if self._cache_name not in self._parameters:
            raise refusal("its forward takes no cache")
        if self.attention_types and "position_ids" not in self._parameters:
            raise refusal("its forward takes no position_ids")
        devices = {parameter.device for parameter in model.parameters()}
        if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
            raise UsageError(
                f"The model's weights are on {', '.join(sorted(map(str, devices)))}.",
                "Load it whole onto one GPU, or onto the CPU.",
            )
        self.device, self.dtype = devices.pop(), inner.dtype

    def last_logits(
        self, model: Any, ids: torch.Tensor, cache: Any, positions: torch.Tensor | None = None, mask: Any = None
    ) -> torch.Tensor:
        optional = {"position_ids": positions, "attention_mask": mask, "logits_to_keep": 1}
        options = {name: value for name, value in optional.items() if name in self._parameters}
        logits: torch.Tensor = model(
            input_ids=ids, use_cache=True, return_dict=True, **{self._cache_name: cache}, **options
        ).logits
        return logits[:, -1]


def _find_inner(model: Any) -> Any:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    inner: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None or not inner.can_generate():
        raise UsageError(
            f"Expected a causal language model from transformers, got a {type(model).__name__}.",
            "Load it with AutoModelForCausalLM.",
        )
    if inner.config.is_encoder_decoder:
        raise refusal("it has an encoder")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise refusal("its adapter adds tokens of its own to every call")
    return inner
