"""What a `transformers` model declares about its layers and its call."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, DynamicCache, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from kernel_lens._llm.cache import ATTENTION, RECURRENT, STATELESS, refusal
from kl_core import UsageError

_CACHE_PARAMETERS = ("cache", "cache_params", "past_key_values")  # The name depends on the model and the release.


class Architecture:
    """What a `transformers` model declares about its layers and its call.

    `model` may be a wrapper around the `transformers` model, as PEFT makes. The declarations then come from the inner
    model, and calls go to the wrapper.
    """

    def __init__(self, model: Any) -> None:
        inner = _find_inner(model)
        self.config = inner.config
        self.generation_config = getattr(model, "generation_config", None) or inner.generation_config
        self.text_config = text = inner.config.get_text_config(decoder=True)
        self.layer_types, _ = get_layer_types_and_kwargs(text)
        if unknown := [kind for kind in self.layer_types if kind not in (*ATTENTION, *RECURRENT, STATELESS)]:
            raise refusal(f"it has layers of the type {unknown[0]!r}")
        self.window = _sliding_window(inner.config)
        self.attention_types = [kind for kind in ATTENTION if kind in self.layer_types]
        self.additive_mask = text._attn_implementation == "eager"
        if self.attention_types and text._attn_implementation not in ("sdpa", "eager"):
            raise UsageError(
                f"The model's attention is {text._attn_implementation!r}, which takes no mask over a fixed cache.",
                'Load it with attn_implementation="sdpa".',
            )
        self._parameters = inspect.signature(inner.forward).parameters
        self._cache_name = next((name for name in _CACHE_PARAMETERS if name in self._parameters), "")
        if not self._cache_name:
            raise refusal("its forward takes no cache")
        if self.attention_types and "position_ids" not in self._parameters:
            raise refusal("its forward takes no position_ids")
        devices = {parameter.device for parameter in model.parameters()}
        if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
            raise UsageError(
                f"The model's weights are on {', '.join(sorted(map(str, devices)))}.",
                "Load it whole onto one GPU, or onto the CPU.",
            )
        self.device = devices.pop()
        self.dtype = inner.dtype

    def last_logits(
        self, model: Any, ids: torch.Tensor, cache: Any, positions: torch.Tensor | None = None, mask: Any = None
    ) -> torch.Tensor:
        """Call the model, and return the logits after each row's last token."""
        optional = {"position_ids": positions, "attention_mask": mask, "logits_to_keep": 1}
        options = {name: value for name, value in optional.items() if name in self._parameters}
        with _grouped_experts(self.text_config):
            result = model(input_ids=ids, use_cache=True, return_dict=True, **{self._cache_name: cache}, **options)
        logits: torch.Tensor = result.logits
        return logits[:, -1]


@contextlib.contextmanager
def _grouped_experts(config: Any) -> Iterator[None]:
    """Have a mixture of experts use `grouped_mm` inside the block, unless the user has chosen an implementation.

    Left to choose, `transformers` copies an expert's weights for each token of a small call, which saves launches in
    eager. A compiled step is one launch either way, and `grouped_mm` copies nothing.
    """
    if config._experts_implementation != "auto":
        yield
        return
    config._experts_implementation = "grouped_mm"
    try:
        yield
    finally:
        config._experts_implementation = "auto"


def is_text_encoder(config: Any) -> bool:
    """Whether the config is that of a model like BERT, whose tokens see later ones.

    `AutoModelForCausalLM` loads those too.
    """
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


def _sliding_window(config: Any) -> int:
    """The number of tokens that a sliding layer sees, or 0 if there is none."""
    layers = DynamicCache(config=config).layers
    windows: set[int] = {getattr(layer, "sliding_window", 0) for layer in layers} - {0}
    if len(windows) > 1:
        raise refusal("its sliding windows differ in length")
    return max(windows, default=0)


def _find_inner(model: Any) -> Any:
    """The `transformers` model that `model` is or wraps. Any but a causal language model is refused."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    inner: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is not None and inner.config.is_encoder_decoder:
        raise refusal("it has an encoder")
    if inner is None or not inner.can_generate() or is_text_encoder(inner.config):
        raise UsageError(
            f"Expected a causal language model from transformers, got a {type(model).__name__}.",
            "If it is one, load it with AutoModelForCausalLM. Any other model compiles with "
            "kernel_lens.compile(model, example_inputs).",
        )
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise refusal("its adapter adds tokens of its own to every call")
    return inner
