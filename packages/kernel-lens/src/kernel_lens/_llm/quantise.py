"""Has torchao quantise a language model's linear layers."""

from __future__ import annotations

import importlib.util
import math
from typing import Any

from kl_core import UsageError, logger

SCHEMES = ("float8", "int8", "int4")
_GROUP = 128  # The most weights of a row that share a scale in int4.
_LEAST_GROUP = 32


def require_scheme(scheme: str) -> None:
    """Raise unless `quantise` can apply this scheme here."""
    if scheme not in SCHEMES:
        raise UsageError(f"--quantize {scheme} is unknown.", f"Use one of {', '.join(SCHEMES)}.")
    if importlib.util.find_spec("torchao") is None:
        raise UsageError("--quantize needs the package torchao.", "pip install torchao")


def quantise(model: Any, scheme: str) -> None:
    """Quantise the model in place, but for its output layer. That one is the most sensitive, and is often tied."""
    import torch
    from torchao import quantization as ao

    if getattr(model.config, "quantization_config", None) is not None:
        raise UsageError("The checkpoint is quantised already.", "Leave --quantize out.")
    head = model.get_output_embeddings()
    layers = [part for part in model.modules() if isinstance(part, torch.nn.Linear) and part is not head]
    layers = [layer for layer in layers if layer.in_features % _LEAST_GROUP == 0 and layer.out_features % 16 == 0]
    if not layers:
        raise UsageError(
            f"The model has no nn.Linear that can be quantised: that takes a multiple of {_LEAST_GROUP} inputs, and of "
            "16 outputs.",
            "Leave --quantize out.",
        )
    # torchao's float8 product runs only in bfloat16, and from sm_89 on.
    has_float8 = model.device.type == "cuda" and torch.cuda.get_device_capability(model.device) >= (8, 9)
    if scheme == "int4":
        group = math.gcd(_GROUP, *(layer.in_features for layer in layers))
        int4 = torch.int4  # type: ignore[attr-defined]
        config = ao.IntxWeightOnlyConfig(int4, ao.PerGroup(group), ao.MappingType.ASYMMETRIC)
    elif scheme == "int8":
        config = ao.Int8WeightOnlyConfig(set_inductor_config=False)
    elif has_float8 and model.dtype == torch.bfloat16:
        config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
    else:
        config = ao.Float8WeightOnlyConfig(set_inductor_config=False)
    logger.info("Quantising %d layers with torchao's %s", len(layers), type(config).__name__)
    chosen = set(layers)
    ao.quantize_(model, config, lambda module, _: module in chosen)
