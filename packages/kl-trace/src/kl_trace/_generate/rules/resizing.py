"""Nearest and linear interpolation. Positions are computed in float32, as in PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kl_trace._generate.index import ZERO, Index, Lookup, of
from kl_trace._generate.program import Indices, Program, Unsupported, View
from kl_trace._generate.rules.registry import rule
from kl_trace._generate.sizes import plain, quotient
from kl_trace._generate.values import Value, computed_in, constant, index_value, scalar, where
from kl_trace._ir.tape import Ref
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


@dataclass(frozen=True)
class _Axis:
    """`factor` is the scale that the model gave, if it gave one."""

    before: Size
    after: Size
    factor: Any

    def step(self, dtype: torch.dtype) -> Value:
        if self.factor is None:
            return scalar(self.before, dtype) / scalar(self.after, dtype)
        return scalar(1.0 / self.factor, dtype)

    def clamped(self, position: Value) -> Index:
        last = scalar(plain(self.before - 1), position.dtype)
        return ZERO if self.before == 1 else of(Lookup(position.apply("minimum", last), self.before))


def _axes(out: Ref, x: View, factors: Sequence[Any]) -> list[_Axis]:
    return list(map(_Axis, x.sizes[2:], map(plain, out.sizes[2:]), factors))


def _nearest(p: Program, out: Ref, x: View, sizes: Any, *factors: Any) -> None:
    def source(axis: _Axis, index: Index) -> Index:
        times = quotient(axis.after, axis.before)
        if isinstance(times, int) and times & (times - 1) == 0 and axis.factor in (None, times):
            return index // times
        middle = index_value(index, torch.float32) + 0.5 * ("exact" in p.operator)
        return axis.clamped((middle * axis.step(torch.float32)).to(torch.int32))

    p.assign(out, lambda at: x.at([*at[:2], *map(source, _axes(out, x, factors), at[2:])]))


def _linear(p: Program, out: Ref, x: View, sizes: Any, align_corners: bool, *factors: Any) -> None:
    if not x.dtype.is_floating_point:
        raise Unsupported
    axes, wide = _axes(out, x, factors), computed_in(x.dtype)
    if all(axis.before == axis.after for axis in axes):
        p.assign(out, x.at)
        return

    def position(axis: _Axis, index: Index) -> Value:
        if not align_corners:
            return (index_value(index, wide) + 0.5).apply("fma", axis.step(wide), -0.5).apply("maximum", 0)
        gaps = scalar(plain(axis.after - 1), wide)
        return index_value(index, wide) * where(gaps > 0, scalar(plain(axis.before - 1), wide) / gaps, 0)

    def blend(at: Indices, chosen: Indices) -> Value:
        """Between the two neighbours along the first axis that has no place `chosen` yet."""
        if len(chosen) == x.rank:
            return x.at(chosen).widened()
        axis = axes[len(chosen) - 2]
        exact = position(axis, at[len(chosen)])
        low = exact.to(torch.int32)
        share = exact - low.to(wide)
        below, above = (blend(at, [*chosen, axis.clamped(place)]) for place in (low, low + constant(1, torch.int32)))
        return below * (1 - share) + above * share

    p.assign(out, lambda at: blend(at, at[:2]))


for _rank, _name in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    rule(getattr(aten, f"upsample_nearest{_rank}d").default, getattr(aten, f"_upsample_nearest_exact{_rank}d").default)(
        _nearest
    )
    rule(getattr(aten, f"upsample_{_name}{_rank}d").default)(_linear)
