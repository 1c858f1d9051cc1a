"""The models that `kl_core.conformance` describes."""

from __future__ import annotations

from typing import Any

import torch

from kl_core.conformance import MAX_ROWS, WEIGHT, Sample
from kl_trace._compat.triton_api import cdiv, jit, tl

_BLOCK = 1024


@jit  # type: ignore[untyped-decorator]
def multiply(x, out, n, factor, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """The samples' one kernel."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


def _times(x: torch.Tensor, factor: float, out: torch.Tensor | None = None) -> torch.Tensor:
    out = torch.empty_like(x) if out is None else out
    multiply[(cdiv(x.numel(), _BLOCK),)](x, out, x.numel(), factor, BLOCK=_BLOCK)
    return out


class _Layers(torch.nn.Module):
    """The sample with launches between standard operators."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(WEIGHT))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        y = _times((_times(x, 3.0) @ self.weight).relu(), 2.0)
        return {"y": y, "top": y.amax(1)}


class _Stateful(torch.nn.Module):
    """The sample that changes its input and a buffer."""

    def __init__(self) -> None:
        super().__init__()
        self.state = torch.nn.Buffer(torch.ones(8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _times(x, 2.0, out=x) + _times(self.state, 0.5, out=self.state)


def conformance_sample(sample: Sample) -> dict[str, Any]:
    """Arguments for `compile`."""
    rows = torch.export.Dim("rows", min=1, max=MAX_ROWS)
    model = {"layers": _Layers, "stateful": _Stateful}[sample]()
    return {"model": model, "inputs": (torch.ones(6, 8),), "dynamic_shapes": ({0: rows},)}
