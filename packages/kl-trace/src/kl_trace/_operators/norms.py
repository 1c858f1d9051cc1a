"""Softmax, and the layer, group and batch norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import widened
from kl_trace._compat.torch_api import OpOverload, decomposition_table, schema_of
from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram
from kl_trace._generate.values import Value, computed_in, scalar
from kl_trace._ir.operators import (
    Arguments,
    Call,
    Goal,
    WhenEmpty,
    generated_in_parts,
    onnx_fault,
    rewrites,
    rule,
    when_empty,
)
from kl_trace._ir.tape import Operation, Ref, named_arguments
from kl_trace._operators.arguments import outputs_of
from kl_trace._operators.elementwise import exp
from kl_trace._operators.reductions import Reducing, moments, nan_if_infinite, reducing
from kl_trace._sizes.arithmetic import floor_div

aten = torch.ops.aten


@rule(aten._softmax.default, aten._log_softmax.default)
def _softmax(p: LoopProgram, out: Ref, x: IndexedView, dim: int, half_to_float: bool) -> None:
    over = reducing(p, x, dim)
    top = over.fold(Fold.MAX, over.wide, nans=False)  # The sum spreads a NaN.
    total = over.fold(Fold.SUM, lambda at: exp(over.wide(at) - top(at)))
    if p.operator == "softmax":
        p.assign(out, lambda at: exp(over.wide(at) - top(at)) * (1 / total(at)))
    else:
        p.assign(out, lambda at: over.wide(at) - top(at) - total(at).apply(Op.LOG))


def _scaled(value: Value, weight: IndexedView | None, bias: IndexedView | None, at: Indices) -> Value:
    value = value if weight is None else value * convert(weight.at(at), value.dtype)
    return value if bias is None else value + convert(bias.at(at), value.dtype)


def _mean_and_spread(over: Reducing, eps: float) -> tuple[Element, Element]:
    """The mean, and the reciprocal of the standard deviation."""
    mean, squares = moments(over)
    count = scalar(over.count, computed_in(over.x.dtype))
    return mean, lambda at: (squares(at) / count + eps).apply(Op.RSQRT)


@rule(aten.native_layer_norm.default)
def _layer_norm(
    p: LoopProgram,
    out: Ref,
    x: IndexedView,
    shape: Sequence[Any],
    weight: IndexedView | None,
    bias: IndexedView | None,
    eps: float,
) -> None:
    first = x.rank - len(shape)
    over = Reducing(p, x, tuple(range(first, x.rank)))
    mean, spread = _mean_and_spread(over, eps)
    p.assign(out, lambda at: _scaled((over.wide(at) - mean(at)) * spread(at), weight, bias, at[first:]))
    _, mean_out, spread_out = outputs_of(p)
    over.assign(mean_out, lambda at: nan_if_infinite(mean(at)))
    over.assign(spread_out, spread)


@rule(aten.native_group_norm.default)
def _group_norm(
    p: LoopProgram, out: Ref, x: IndexedView, weight: IndexedView | None, bias: IndexedView | None, *settings: Any
) -> None:
    """A group norm, which finds each channel's mean and variance and then merges those of a group.

    That way it reads memory in order, whether the input is contiguous or channels-last.
    """
    groups, eps = settings[-2:]
    pixels = Reducing(p, x, tuple(range(2, x.rank)))
    members = floor_div(x.sizes[1], groups)
    wide = computed_in(x.dtype)
    channel_mean, channel_squares = moments(pixels)

    def group_mean(term: Callable[[Indices, Indices], Value]) -> IndexedView:
        """The mean of `term` over each group's channels. It takes the group's indices, and the channel's."""

        def member(at: Indices, within: Indices) -> Value:
            return term(at, [at[0], at[1] * members + within[0]])

        total = p.fold(Fold.SUM, [x.sizes[0], groups], [members], member)
        return p.define(total.sizes, lambda at: total.at(at) / scalar(members, wide))

    def channel_variance(group: Indices, channel: Indices) -> Value:
        gap = channel_mean(channel) - mean.at(group)
        return channel_squares(channel) / scalar(pixels.count, wide) + gap * gap

    def centred(at: Indices) -> Value:
        return pixels.wide(at) - mean.at([at[0], at[1] // members])

    mean = group_mean(lambda group, channel: channel_mean(channel))
    variance = group_mean(channel_variance)
    spread = p.define(variance.sizes, lambda at: (variance.at(at) + eps).apply(Op.RSQRT))

    def normalised(at: Indices) -> Value:
        return _scaled(centred(at) * spread.at([at[0], at[1] // members]), weight, bias, at[1:2])

    def scaled_and_shifted(at: Indices) -> Value:
        """PyTorch's own form. It cancels more digits, and an infinite weight can make it NaN."""
        group = [at[0], at[1] // members]
        scale = _scaled(spread.at(group), weight, None, at[1:2])
        return pixels.wide(at).apply(Op.FMA, scale, _scaled(-mean.at(group) * scale, None, bias, at[1:2]))

    p.assign(out, normalised if weight is None or _is_a_finite_weight(weight) else scaled_and_shifted)
    p.assign(outputs_of(p)[1], lambda at: nan_if_infinite(mean.at(at)))
    p.assign(outputs_of(p)[2], spread.at)


def _is_a_finite_weight(view: IndexedView) -> bool:
    contents = view.tensor()
    return contents is not None and bool(contents.isfinite().all())


_BATCH_NORMS = (
    *(aten.native_batch_norm, aten.cudnn_batch_norm, aten._batch_norm_no_update),
    *(aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training),
)


def _is_generated_with_running_statistics(call: Call, goal: Goal) -> bool:
    return goal.generates and not call.named.get("training")


def _eps(named: Arguments) -> Any:
    return named["eps"] if "eps" in named else named["epsilon"]


@rule(*_BATCH_NORMS)
def _batch_norm(p: LoopProgram, out: Ref, x: IndexedView, weight: Any, bias: Any, *_: Any) -> None:
    """A batch norm with the batch's own statistics. An instance norm is one too."""
    assert isinstance(p.event, Operation)
    over = Reducing(p, x, (0, *range(2, x.rank)))
    mean, spread = _mean_and_spread(over, _eps(p.event.arguments))
    spreads = p.define([x.sizes[1]], lambda at: spread([ZERO, *at]))
    p.assign(out, lambda at: _scaled((over.wide(at) - mean(at)) * spreads.at(at[1:2]), weight, bias, at[1:2]))
    over.assign(outputs_of(p)[1], mean)
    p.assign(outputs_of(p)[2], spreads.at)


@rewrites(*_BATCH_NORMS, when=_is_generated_with_running_statistics)
def _with_running_statistics(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """With running statistics, a batch norm is one multiply-add, which a convolution does on its accumulator.

    The factors stay in float32, so no weight is rounded again and none can overflow. `fold_constants` computes them.
    """
    named = named_arguments(op, args, kwargs)
    x, weight, bias, mean, variance = (
        named[name] for name in ("input", "weight", "bias", "running_mean", "running_var")
    )
    steps = decomposition_table[aten.native_batch_norm.default]
    _, *saved = steps(x, weight, bias, mean, variance, False, 0.0, _eps(named))
    result = _multiply_add(x, widened(mean), (widened(variance) + _eps(named)).rsqrt(), weight, bias)
    workspaces = [None] * (len(schema_of(op).returns) - 3)
    return result, *saved, *workspaces


def _multiply_add(x: Tensor, mean: Tensor, spread: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scale = spread if weight is None else spread * weight
    shift = -(mean * scale)
    if bias is not None:
        shift = shift + bias
    per_channel = (-1, *[1] * (x.ndim - 2))
    return torch.addcmul(shift.view(per_channel), x, scale.view(per_channel)).to(x.dtype)


def _has_negative_eps(call: Call) -> bool:
    return bool(call.named.get("eps", 0) < 0)


def _is_scalar_or_double(call: Call) -> bool:
    return not call.first.sizes or call.result.dtype == torch.float64


generated_in_parts(aten._safe_softmax, aten._fused_rms_norm, aten._weight_norm_interface)
when_empty(WhenEmpty.GIVES_EMPTY, aten._softmax, aten._log_softmax, aten.native_layer_norm)
onnx_fault("loses a NaN", aten._softmax, aten._log_softmax, when=_is_scalar_or_double)
onnx_fault("takes a negative eps for 0", aten.native_group_norm, *_BATCH_NORMS, when=_has_negative_eps)
