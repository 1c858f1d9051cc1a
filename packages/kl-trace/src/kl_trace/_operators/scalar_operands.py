"""Rounds the scalar operands of float16 and bfloat16 arithmetic, where eager does.

A scalar is a number or a tensor with no axes, and does not widen the result. Most of PyTorch's kernels round it to the
result's type first, so that 1e5 becomes infinite in float16. Some take it as a float32, as all later stages here do.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.torch_api import OpOverload, real_tensors, schema_of
from kl_trace._ir.operators import Call, Goal, rewrites
from kl_trace._sizes.symbols import SYMBOLIC

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_TENSORS = ("self", "other", "exponent", "tensor1", "tensor2")

# Comparisons round their scalars at every stage. For `clamp` and its like, it makes no difference.
_OPERATORS = (
    *(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.floor_divide, aten.remainder, aten.fmod, aten.pow),
    *(aten.addcmul, aten.addcdiv, aten.atan2, aten.hypot, aten.logaddexp, aten.logaddexp2, aten.xlogy),
    *(aten.special_xlog1py, aten.nextafter, aten.logical_and, aten.logical_or, aten.logical_xor),
    *(aten.hardshrink, aten.softshrink, aten.threshold, aten.lerp.Tensor),
)

# By operator, the arguments that are not rounded. On a GPU, that holds only for a scalar that is on the host.
_UNROUNDED_ON_CPU = {
    **dict.fromkeys((aten.mul, aten.div, aten.floor_divide), ("other",)),
    **dict.fromkeys((aten.addcmul, aten.addcdiv), ("value",)),
    aten.softshrink: ("lambd",),
    aten.threshold: ("threshold",),
}
_UNROUNDED_ON_GPU = {
    **dict.fromkeys((aten.add, aten.sub, aten.rsub), ("self", "other", "alpha")),
    **dict.fromkeys((aten.div, aten.floor_divide), ("other",)),
    aten.mul: ("self", "other"),
    **dict.fromkeys((aten.addcmul, aten.addcdiv), ("value",)),
}


def _has_halves(call: Call, goal: Goal) -> bool:
    return any(ref.dtype in _HALVES for ref in call.operands)


@rewrites(*_OPERATORS, when=_has_halves)
def _with_rounded_scalars(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The result of `op` on the scalars that eager's kernel sees, or `NotImplemented` if they are those already."""
    names = [argument.name for argument in schema_of(op).arguments]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    tensors = [value for value in given.values() if isinstance(value, Tensor)]
    if (dtype := _common_type(tensors)) not in _HALVES:
        return NotImplemented
    on_gpu = any(tensor.is_cuda for tensor in tensors)
    unrounded = (_UNROUNDED_ON_GPU if on_gpu else _UNROUNDED_ON_CPU).get(op.overloadpacket, ())
    kept = {name for name, value in given.items() if name in unrounded and _is_host_scalar(value)}
    if given.get("rounding_mode") == "trunc" and "other" not in kept:  # That kernel rounds the quotient too.
        return torch.div(given["self"], given["other"]).trunc()
    changed = {}
    for name, value in given.items():
        rounded = value if name in kept else _rounded(value, dtype, tensors[0], may_be_a_tensor=name in _TENSORS)
        if rounded is not value:
            changed[name] = rounded
    if not changed:
        return NotImplemented
    given |= changed
    return op.overloadpacket(*(given[name] for name in names[: len(args)]), **{name: given[name] for name in kwargs})


def _is_host_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or (value.ndim == 0 and not value.is_cuda)


def _common_type(tensors: list[Tensor]) -> torch.dtype:
    """The type that these tensors, some of which are floats, promote to. Floats with axes decide, if there are any."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    deciding = [tensor for tensor in floats if tensor.ndim] or floats
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in deciding))


def _rounded(value: Any, dtype: torch.dtype, like: Tensor, *, may_be_a_tensor: bool) -> Any:
    """`value` rounded to `dtype`, if it is a scalar that `dtype` may not hold. Otherwise the same object."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.ndim == 0 and value.dtype != dtype else value
    if isinstance(value, SYMBOLIC) and may_be_a_tensor:
        size: Any = value
        return like.new_full((), size, dtype=torch.float32).to(dtype)
    if type(value) not in (int, float) or math.isnan(value):
        return value
    with real_tensors():
        number = torch.tensor(float(value), dtype=torch.float32, device="cpu").to(dtype).item()
    return value if number == value else number
