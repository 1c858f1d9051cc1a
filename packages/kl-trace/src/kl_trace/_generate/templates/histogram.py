"""The kernel in which each program counts a share of some integers, with no atomics in global memory."""

from __future__ import annotations

from collections.abc import Sequence

from kl_trace._generate.index import Var
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.values import Value
from kl_trace._generate.writer import Writer
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2
from kl_trace._sizes.symbols import Size

_SHARE = 8192  # The integers that one program counts.
_BLOCK = 1024  # The integers in one step of its loop.
_FEWEST_BINS = 32  # Each thread of a warp counts some of the bins.


class Histogram(Template):
    """The template of how often the int32 `value` equals each of the first `bins` numbers, in each share of `place`.

    `value` is -1 where it is none of those.
    """

    def __init__(self, place: Var, value: Value, bins: int) -> None:
        self.axes = (Var(ceil_div(place.size, _SHARE)), Var(bins))
        self.extras = (value,)
        self._place = place

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        return [TileConfig(8, (_BLOCK,))]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        share, number = self.axes
        bins = max(next_power_of_2(number.size), _FEWEST_BINS)
        length = w.size(self._place.size, aligns=True)
        w.line(f"counts = tl.zeros(({bins},), tl.int32)", f"strays = tl.zeros((1, {_BLOCK}), tl.int32)")
        with w.scope(f"for start in range(pid * {_SHARE}, tl.minimum((pid + 1) * {_SHARE}, {length}), {_BLOCK}):"):
            w.bind_block(self._place, "start", _BLOCK, "place", across=True)
            values = w.let(f"tl.broadcast_to({w.value(self.extras[0])}, (1, {_BLOCK}))")
            is_counted = " & ".join([f"({values} >= 0)", *w.range_mask([self._place])])
            # What belongs in no bin is counted in the first, and taken off it at the end.
            w.line(
                f"counts += tl.histogram(tl.reshape(tl.where({is_counted}, {values}, 0), ({_BLOCK},)), {bins})",
                f"strays += tl.where({is_counted}, 0, 1)",
            )
        w.bind(share, "pid", "share")
        numbers = w.bind_block(number, "0", bins, "bin", across=True)
        w.line(f"result = counts[None, :] - tl.where({numbers} == 0, tl.sum(strays), 0)")
        w.define_result("result", [number])
        w.store(stores)
        return share.size
