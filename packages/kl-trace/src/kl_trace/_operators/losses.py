"""Losses. The multi-class margin losses are written as PyTorch's kernels compute them.

Those kernels add up the terms that are above 0, and so pass over a NaN. PyTorch's decompositions differ in two ways.
They clamp, which keeps a NaN. And the one for several labels also counts the entries after a row's last label.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.checked_values import outside_0_to_1
from kl_trace._capture.tensor_math import widened
from kl_trace._compat.torch_api import no_python_dispatcher
from kl_trace._generate.index import ZERO
from kl_trace._generate.ops import Fold
from kl_trace._generate.program import IndexedView, Indices, LoopProgram
from kl_trace._generate.values import Value, computed_in, constant, scalar, where
from kl_trace._ir.operators import (
    Arguments,
    IndexUse,
    decomposes,
    demands,
    generated_in_parts,
    indices,
    rejects,
    rule,
    traces_function,
)
from kl_trace._ir.tape import Ref
from kl_trace._operators.arguments import outputs_of, require_shape
from kl_trace._operators.places import look_up

aten = torch.ops.aten

_MEAN, _SUM = 1, 2  # PyTorch's numbers for `reduction`. 0 is none.


@traces_function("multi_margin_loss", "multilabel_margin_loss", "multilabel_margin_loss_forward")
def _kept_whole(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch's Python dispatcher would decompose a margin loss before the recorder sees it."""
    with no_python_dispatcher():
        return function(*args, **kwargs)


def _reduced(losses: Tensor, reduction: int, shape: torch.Size) -> Tensor:
    if reduction == _MEAN:
        return losses.mean()
    if reduction == _SUM:
        return losses.sum()
    return losses.view(shape)


@decomposes(aten.multi_margin_loss.default)
def _one_label(
    x: Tensor, target: Tensor, power: int = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    scores = torch.atleast_2d(widened(x))
    labels = target.reshape(-1, 1)
    classes = torch.arange(scores.shape[1], device=x.device)
    excess = margin - scores.gather(1, labels) + scores
    terms = excess if power == 1 else excess * excess
    if weight is not None:
        terms = terms * weight.reshape(-1)[labels]
    losses = torch.where((excess > 0) & (classes != labels), terms, 0).mean(1)
    return _reduced(losses, reduction, target.shape).to(x.dtype)


@decomposes(aten.multilabel_margin_loss_forward.default)
def _several_labels(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first negative one. The second result says which classes are among them."""
    scores, labels = torch.atleast_2d(widened(x), target)
    classes = torch.arange(scores.shape[1], device=x.device)
    is_listed = (labels < 0).cumsum(1) == 0
    is_label = (is_listed[:, :, None] & (labels[:, :, None] == classes)).any(1)
    excess = 1 - scores.gather(1, torch.where(is_listed, labels, 0))[:, :, None] + scores[:, None]
    counts = (excess > 0) & is_listed[:, :, None] & ~is_label[:, None]
    losses = torch.where(counts, excess, 0).sum((1, 2)) / scores.shape[1]
    return _reduced(losses, reduction, x.shape[:-1]).to(x.dtype), is_label.to(x.dtype).view(target.shape)


@demands(aten.nll_loss2d_forward)
def _one_class_for_each_position(named: Arguments) -> None:
    scores, weight = named["self"], named["weight"]
    require_shape("the target", named["target"].shape, [scores.shape[0], *scores.shape[2:]])
    if weight is not None:
        require_shape("the flattened weight", [weight.numel()], [scores.shape[1]])


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _negative_likelihood(
    p: LoopProgram,
    out: Ref,
    x: IndexedView,
    target: IndexedView,
    weight: IndexedView | None,
    reduction: int,
    ignored: Any,
) -> None:
    """The rule of `nll_loss`. It reads only each target's score, so a `log_softmax` before it writes nothing."""
    axis = min(x.rank - 1, 1)
    wide = computed_in(x.dtype)

    def weight_and_loss(at: Indices) -> tuple[Value, Value]:
        label = target.at(at).to(torch.int64)
        counts = label.ne(scalar(ignored, torch.int64))
        place, valid = look_up(label, x.sizes[axis], wraps=False)
        share = constant(1, wide) if weight is None else weight.at([place], valid).widened()
        score = where(valid, x.at([*at[:axis], place, *at[1:]], valid).widened(), math.nan)
        return where(counts, share, 0), where(counts, -score * share, 0)

    weights = p.fold(Fold.SUM, [], target.sizes, lambda _, at: weight_and_loss(at)[0]).at([])
    if reduction in (_MEAN, _SUM):
        total = p.fold(Fold.SUM, [], target.sizes, lambda _, at: weight_and_loss(at)[1]).at([])
        p.assign(out, lambda at: total / weights if reduction == _MEAN else total)
    else:
        p.assign(out, lambda at: weight_and_loss(at or [ZERO] * target.rank)[1])
    has_total = reduction in (_MEAN, _SUM) or x.rank == 1
    p.assign(outputs_of(p)[1], lambda at: weights if has_total else constant(0, wide))


@indices(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _classes(named: Arguments) -> list[IndexUse]:
    sizes = named["self"].sizes
    classes = sizes[1] if len(sizes) > 1 else sizes[0]  # Scores with one axis have no batch.
    return [IndexUse("target", named["target"], classes, ignored=named["ignore_index"])]


def _labels(named: Arguments, *, ignored: int | None = None) -> list[IndexUse]:
    classes = (named["self"].sizes or (1,))[-1]
    return [IndexUse("target", named["target"], classes, ignored=ignored)]


indices(aten.multi_margin_loss)(_labels)
indices(aten.multilabel_margin_loss_forward)(functools.partial(_labels, ignored=-1))
rejects(aten.binary_cross_entropy)(lambda named: outside_0_to_1(named["self"], named["target"]))
generated_in_parts(aten.mse_loss)
