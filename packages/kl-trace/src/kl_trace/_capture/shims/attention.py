"""Records `scaled_dot_product_attention`, for which PyTorch would pick a kernel by device and size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from kl_trace._capture.recorder import Recorder
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import real_tensors, without_autocast
from kl_trace._example.origin import refusal
from kl_trace._generate.rules.attention import is_supported
from kl_trace._ir.tape import map_leaves
from kl_trace._sizes.symbols import size_of


def patch_attention(patches: Patches, recorder: Recorder) -> None:
    """Record the attention calls that never reach `Functions`.

    Those come from PyTorch's own layers, or have a test on a size as a flag.
    """

    def patched(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves((args, kwargs), torch.SymBool, bool)
        return attend(recorder, *args, **kwargs) if recorder.env.operators else original(*args, **kwargs)

    patches.wrap(targets.ATTENTION, patched)


def attend(
    recorder: Recorder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Record one attention: whole if a kernel can be generated for it, and otherwise in plain operators."""
    if dropout_p:
        raise refusal("applies dropout in attention", "Call eval() on the model.")
    tensors = (query, key, value, attn_mask)
    if torch.is_autocast_enabled(query.device.type):  # It narrows the operands, and none of the steps inside.
        narrow = torch.get_autocast_dtype(query.device.type)
        tensors = map_leaves(
            tensors, torch.Tensor, lambda t: t if t.dtype in (torch.bool, torch.float64) else t.to(narrow)
        )
    query, key, value, attn_mask = tensors
    # The fused kernels give the result the query's order in memory, and models count on it.
    heads_inside = query.ndim == 4 and bool(query.stride(1) < query.stride(2))
    with without_autocast():
        if recorder.generate_for is None or not is_supported(query, key, value, recorder.generate_for):
            result = _in_plain_operators(query, key, value, attn_mask, is_causal, scale, enable_gqa)
            return result.transpose(1, 2).contiguous().transpose(1, 2) if heads_inside else result
        shape = _result_shape(query, key, value, attn_mask, enable_gqa)
    with real_tensors(), recorder.fake_mode:
        order = (0, 2, 1, 3) if heads_inside else range(len(shape))
        result = torch.empty([shape[axis] for axis in order], dtype=query.dtype, device=query.device).permute(*order)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    recorder.log(torch.ops.aten.scaled_dot_product_attention.default, (*tensors, 0.0, is_causal), options, result)
    return result


def _result_shape(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, grouped: bool) -> list[Any]:
    """The shape of the attention's result. Operands that do not fit each other raise, as they do in PyTorch."""
    heads = query.shape[-3]
    shared = [(*t.shape[:-3], heads) if grouped and heads % t.shape[-3] == 0 else t.shape[:-2] for t in (key, value)]
    batch = torch.broadcast_shapes(query.shape[:-2], *shared)
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"attention got the shapes {query.shape}, {key.shape} and {value.shape}, which do not fit")
    if mask is not None:
        mask.expand(*batch, query.shape[-2], key.shape[-2])
    return [*batch, query.shape[-2], value.shape[-1]]


def _in_plain_operators(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
) -> torch.Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    q, k, v = (tensor.to(wide) for tensor in (query, key, value))
    if enable_gqa:
        k, v = (
            t.unsqueeze(-3).expand(*t.shape[:-2], q.shape[-3] // t.shape[-3], -1, -1).flatten(-4, -3) for t in (k, v)
        )
    scores = (q * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)) @ k.transpose(-1, -2)
    if is_causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    if attn_mask is not None:  # PyTorch adds a boolean mask too, so it hides no NaN.
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores + (torch.where(attn_mask, q.new_zeros(()), -math.inf) if is_boolean else attn_mask)
    weights = scores.softmax(-1)
    result = weights @ v
    if size_of(scores.shape[-1]) != 0:
        # A query whose scores are all -inf gives zeros. Any other with NaN weights has a sum of NaN or +inf.
        sees_nothing = weights.narrow(-1, 0, 1).isnan() & (scores.sum(-1, keepdim=True) == -math.inf)
        result = torch.where(sees_nothing, 0.0, result)
    return result.to(query.dtype)
