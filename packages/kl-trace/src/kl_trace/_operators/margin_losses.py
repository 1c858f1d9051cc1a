"""The multi-class margin losses, as PyTorch's kernels compute them.

The kernels add up the terms that are above 0, and so pass over a NaN. PyTorch's decompositions clamp, which keeps it,
and that for several labels also counts the entries after a row's last label.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kl_trace._operators.compositions import composes, widened

aten = torch.ops.aten

_MEAN, _SUM = 1, 2


def is_margin_loss(function_name: str) -> bool:
    """Whether a function is one of these losses.

    They must run without PyTorch's Python dispatcher, which would decompose them before the recorder sees them.
    """
    return function_name.startswith(("multi_margin_loss", "multilabel_margin_loss"))


def _reduced(losses: Tensor, reduction: int, shape: torch.Size) -> Tensor:
    if reduction == _MEAN:
        return losses.mean()
    if reduction == _SUM:
        return losses.sum()
    return losses.view(shape)


@composes(aten.multi_margin_loss.default)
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


@composes(aten.multilabel_margin_loss_forward.default)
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
