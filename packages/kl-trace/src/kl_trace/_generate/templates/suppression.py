"""The kernel of non-maximum suppression: a box survives unless it overlaps an earlier one that has survived.

A program takes one block of boxes, and compares it with each earlier block as soon as that one's survivors are known.
So no matrix of all pairs is stored. A program learns its block from a ticket, and waits only for earlier tickets,
whose programs have started. The launch therefore ends in whatever order the GPU starts them.
"""

from __future__ import annotations

from collections.abc import Sequence

from kl_trace._generate.index import ZERO, Var
from kl_trace._generate.parameters import Role
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.values import TensorBuffer, Value, load
from kl_trace._generate.writer import Writer
from kl_trace._sizes.arithmetic import ceil_div
from kl_trace._sizes.symbols import Size

_BLOCK = 64  # The boxes that one program takes.


class Suppression(Template):
    """The template of whether each `box` survives. `overlaps` says whether the `rival` would remove it.

    `counters` has two int32 zeros: for the tickets, and for the blocks that are done. A launch leaves them at zero.
    `flags` has an int32 for each box, through which a program tells the later ones of its survivors.
    """

    def __init__(self, box: Var, rival: Var, overlaps: Value, counters: TensorBuffer, flags: TensorBuffer) -> None:
        self.axes = (box,)
        self.extras = (overlaps,)
        self.scratch = (counters, flags)
        self.tiles = tuple(load(buffer, [ZERO]) for buffer in self.scratch)
        self._rival = rival

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        return [TileConfig(8, (_BLOCK,))]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        (box,) = self.axes
        counters, flags = (w.parameter(buffer, Role.OUTPUT) for buffer in self.scratch)
        programs = ceil_div(box.size, _BLOCK)
        w.line(f'ticket = tl.atomic_add({counters}, 1, sem="relaxed"){".to(tl.int64)" if w.wide else ""}')
        boxes = w.bind_block(box, f"ticket * {_BLOCK}", _BLOCK, "box", across=True)
        with w.scope():
            rivals, overlaps = self._compare_with(w, "ticket")
            w.line(f"within = {overlaps} & ({rivals} < {boxes})")
        self._remove_by_earlier_blocks(w, counters, flags)
        self._remove_within_block(w)

        w.line(f"tl.store({', '.join([f'{flags} + {boxes}', 'alive', *w.range_mask([box])])})")
        # One thread adds to the counter. The barrier puts the stores of the others before its release.
        w.line("tl.debug_barrier()", f'tl.atomic_add({counters} + 1, 1, sem="release")')
        # The last program has seen all others done, so none reads the counters any more.
        with w.scope(f"if ticket == {w.size(programs)} - 1:"):
            w.line(*(f'tl.atomic_xchg({counters} + {at}, 0, sem="relaxed")' for at in (0, 1)))
        w.line("result = alive")
        w.define_result("result", self.axes)
        w.store(stores)
        return programs

    def _compare_with(self, w: Writer, block: str) -> tuple[str, str]:
        """The names of the rivals in this block, as a column, and of the tile that says which boxes each overlaps."""
        rivals = w.bind_block(self._rival, f"{block} * {_BLOCK}", _BLOCK, "rival", across=False)
        return rivals, w.let(f"tl.broadcast_to({w.value(self.extras[0])}, ({_BLOCK}, {_BLOCK}))", "overlaps")

    def _remove_by_earlier_blocks(self, w: Writer, counters: str, flags: str) -> None:
        """Set `spared` to 1 for each box that no survivor of an earlier block overlaps."""
        w.line(f"spared = tl.full((1, {_BLOCK}), 1, tl.int32)", "done = tl.full((), 0, tl.int32)")
        with w.scope("for earlier in range(ticket):"):
            rivals, overlaps = self._compare_with(w, "earlier")
            with w.scope("while done <= earlier:"):
                w.line(f'done = tl.atomic_add({counters} + 1, 0, sem="acquire")')
            # One thread has read the counter. Another processor wrote the flags, so they come past the L1 cache.
            w.line(
                "tl.debug_barrier()",
                f'survived = tl.load({flags} + {rivals}, cache_modifier=".cg")',
                f"spared &= 1 - tl.max(tl.where({overlaps}, survived, 0), 0, keep_dims=True)",
            )

    @staticmethod
    def _remove_within_block(w: Writer) -> None:
        """Set `alive`. The first box's fate is right from the start, and each round settles at least one more."""
        w.line("alive = spared", "changes = tl.full((), 1, tl.int32)")
        with w.scope("while changes > 0:"):
            w.line(
                "settled = spared & (1 - tl.max(tl.where(within, tl.trans(alive), 0), 0, keep_dims=True))",
                "changes = tl.max(settled ^ alive)",
                "alive = settled",
            )
