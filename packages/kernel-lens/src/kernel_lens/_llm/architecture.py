"""What a `transformers` model declares about its call."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedModel

from kl_core import TraceError, UsageError

_CACHE_PARAMETERS = ("cache", "cache_params", "past_key_values")  # The name depends on the model and the release.
_BY_HAND = (
    "Write its prefill and decoding step as methods of a module, and give those to kernel_lens.compile as methods=."
)


def refusal(reason: str, remedy: str = _BY_HAND) -> TraceError:
    """The error for a model whose use of its cache cannot be compiled."""
    return TraceError(f"compile_causal_lm cannot serve this model: {reason}.", remedy)


class Architecture:
    """What a `transformers` model declares about its call.

    `model` may be a wrapper around the `transformers` model, as PEFT makes. The declarations then come from the inner
    model, and calls go to the wrapper.
    """

    def __init__(self, model: Any) -> None:
        inner = _find_inner(model)
        self.config = inner.config
        self.generation_config = getattr(model, "generation_config", None) or inner.generation_config
        self.text_config = inner.config.get_text_config(decoder=True)
        self._parameters = inspect.signature(inner.forward).parameters
        self._cache_name = next((name for name in _CACHE_PARAMETERS if name in self._parameters), "")
        if not self._cache_name:
            raise refusal("its forward takes no cache")
        self.takes_positions = "position_ids" in self._parameters
        devices = {parameter.device for parameter in model.parameters()}
        if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
            raise UsageError(
                f"The model's weights are on {', '.join(sorted(map(str, devices)))}.",
                "Load it whole onto one GPU, or onto the CPU.",
            )
        self.device = devices.pop()
        self.dtype = inner.dtype
        if model.training:
            raise UsageError("The model is in training mode.", "Call eval() on it.")

    def call(
        self, model: Any, ids: torch.Tensor, cache: Any, positions: torch.Tensor | None = None, mask: Any = None
    ) -> tuple[torch.Tensor, Any]:
        """Call the model. Returns the logits after each row's last token, and the cache that the model returns."""
        optional = {"position_ids": positions, "attention_mask": mask, "logits_to_keep": 1}
        options = {name: value for name, value in optional.items() if name in self._parameters}
        with _grouped_experts(self.text_config):
            result = model(input_ids=ids, use_cache=True, return_dict=True, **{self._cache_name: cache}, **options)
        return result.logits[:, -1], next((result[name] for name in _CACHE_PARAMETERS if name in result), cache)


@contextlib.contextmanager
def _grouped_experts(config: Any) -> Iterator[None]:
    """Have a mixture of experts use `grouped_mm` inside the block, unless the user has chosen an implementation.

    Left to choose, `transformers` copies an expert's weights for each token of a small call, which saves launches in
    eager. A compiled step is one launch either way, and `grouped_mm` copies nothing.
    """
    if getattr(config, "_experts_implementation", None) != "auto":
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
