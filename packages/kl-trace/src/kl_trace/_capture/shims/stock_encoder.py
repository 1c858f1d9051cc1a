"""Matches the fast path of `nn.TransformerEncoder`, which drops the padded positions and gives zeros for them.

Eager takes that path in inference. A trace takes the slow path, which computes those positions like any other.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import TransformerEncoder

from kl_trace._compat import targets
from kl_trace._compat.patches import Patches


def patch_stock_encoder(patches: Patches) -> None:
    """Give `nn.TransformerEncoder` the results of its fast path, without nested tensors."""
    patches.wrap(targets.ENCODER_FORWARD, _forward)


def _forward(
    original: Callable[..., Any],
    encoder: TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    is_fast = (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and src.ndim == 3
        and not encoder.layers[0].training
        and not torch.is_autocast_enabled()
    )
    if not is_fast or mask is not None or src_key_padding_mask is None:
        return original(encoder, src, mask, src_key_padding_mask, is_causal)
    padding = src_key_padding_mask != 0
    dropped = padding.cumsum(1) > 0
    if getattr(encoder, "mask_check", True):  # Eager then drops nothing unless all padding is at the ends of the rows.
        dropped = dropped & (dropped == padding).all()
    layers = copy.copy(encoder)
    vars(layers).update(norm=None, use_nested_tensor=False)
    result = original(layers, src.masked_fill(dropped[..., None], 0), None, padding | dropped, False)
    result = result.masked_fill(dropped[..., None], 0)
    return result if encoder.norm is None else encoder.norm(result)
