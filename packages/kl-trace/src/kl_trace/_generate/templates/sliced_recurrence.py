"""The kernel for recurrent layers whose weights are too large for one program.

One launch does all steps. A program computes one step for a slice of the units and a block of the batch. It learns
which from a ticket that it draws from a counter, and it waits until all slices of the step before are counted as done.
Tickets are in the order of the steps, so a program waits only for programs that have started. The launch therefore
ends however few programs the GPU runs at a time, and in whatever order it starts them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kl_trace._generate.index import ZERO, Var, of
from kl_trace._generate.parameters import Role
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, TileConfig
from kl_trace._generate.templates.recurrence import LayerAxes, Recurrence
from kl_trace._generate.values import TensorBuffer, Value, load
from kl_trace._generate.writer import Writer, type_name
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2, volume
from kl_trace._sizes.symbols import Size

_FEWEST_SEQUENCES = 16  # The smallest block of the batch.
_COUNTER_STRIDE = 8  # Each counter has a sector of the cache to itself.
_EARLY_BYTES = 160 << 10  # The most shared memory for a program that loads all its weights before it waits.
# A key is the largest batch. Each shape is a count of warps, and a tile's weight rows, sequences and depth.
_SHAPES = {
    16: ((4, (64, 16, 128)), (4, (32, 16, 256))),
    64: ((4, (64, 32, 128)), (4, (64, 16, 128)), (4, (64, 64, 64))),
    math.inf: ((4, (64, 64, 64)), (8, (128, 128, 64)), (4, (128, 64, 64)), (4, (64, 32, 128))),
}
_LAST_RESORT = TileConfig(4, (64, 16, 16), 2, timed=False)


class Scratch(NamedTuple):
    """The buffers through which the programs of one launch talk. An earlier kernel must fill them.

    Attributes:
        counters: `counter_count` zeros of int32. A launch leaves them at zero, so the tuner can repeat it.
        hidden: The hidden state, as (batch, parity, way, source). It is 0 past the last unit. A step reads the half
            that has its parity, and writes the other.
        carry: The float32 state that needs no product, in the same shape. A plain RNN has none.
    """

    counters: TensorBuffer
    hidden: TensorBuffer
    carry: TensorBuffer | None


def counter_count(loops: LayerAxes) -> Size:
    """The length of `Scratch.counters`: one counter gives the tickets, and each step of each chain has its own."""
    chains = loops.way.size * ceil_div(loops.batch.size, _FEWEST_SEQUENCES)
    return (1 + loops.time.size * chains) * _COUNTER_STRIDE


class SlicedRecurrence(Recurrence):
    """The template of a large recurrent layer. A chain is one direction of one block of the batch.

    A config's blocks are the rows of weights that a program takes, over all gates; its sequences; and the depth of one
    product. With one stage, a program loads all its weights before it waits. With more, it loops over the depth.
    """

    def __init__(
        self,
        kind: str,
        loops: LayerAxes,
        workspace: Scratch,
        *,
        driven: Value,
        weight: Value,
        bias: Value,
        tf32: bool,
    ) -> None:
        """`driven` is what the input adds to each gate. With `tf32`, `weight` is rounded to that already."""
        super().__init__(kind, loops)
        self.scratch = tuple(filter(None, workspace))
        self.tiles = (driven, weight, *(load(buffer, [ZERO] * len(buffer.shape)) for buffer in self.scratch))
        self.extras = (bias,)
        self._workspace = workspace
        self._tf32 = tf32

    def buckets(self, target: Target) -> tuple[Size, list[int]]:
        *limits, _ = _SHAPES
        return self._loops.batch.size, [int(limit) for limit in limits]

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        batch = target.at(self._loops.batch.size, point)
        depth = self._loops.source.size
        itemsize = self.tiles[1].dtype.itemsize
        can_load_early = target.oldest >= 90 and (itemsize == 2 or self._tf32)
        deepest = next_power_of_2(depth) if target.oldest >= 80 else 16  # Without tensor cores, more would spill.
        shapes = next(shapes for most, shapes in _SHAPES.items() if batch <= most)
        found = []
        for warps, (rows, sequences, deep) in shapes:
            deep = max(min(deep * 2 // itemsize, deepest), 16)
            products = math.ceil(depth / deep)
            bytes_each = (rows + sequences) * deep * itemsize
            if can_load_early and sequences <= 32 and products * bytes_each <= min(_EARLY_BYTES, target.shared_bytes):
                found.append(TileConfig(warps, (rows, sequences, deep)))
            stages = min(target.shared_bytes // bytes_each, products + 1, 4)
            if stages >= 2:
                found.append(TileConfig(warps, (rows, sequences, deep), stages))
        return [*found, _LAST_RESORT]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        _, time, batch, way, unit, gate, _ = self._loops
        rows, sequences, deep = config.blocks
        units = rows // next_power_of_2(gate.size)
        slices = ceil_div(unit.size, units)
        chains = volume([way.size, ceil_div(batch.size, sequences)])
        programs = volume([time.size, chains, slices])
        _, hidden, carry = self._workspace

        self._draw_ticket(w, chains, slices)
        w.line(f"unit_start = ticket % {slices} * {units}", f"batch_start = chain // {way.size} * {sequences}")
        w.bind(way, "way", "way")
        self._bind_time(w, "step")
        w.bind_block(batch, "batch_start", sequences, "batch", across=True)
        w.bind_block(unit, "unit_start", units, "unit", across=False)
        inputs = self._of_each_gate(w, self.tiles[0])
        biases = self._of_each_gate(w, self.extras[0])
        starts = [str(start) for start in range(0, self._loops.source.size, deep)] if config.stages == 1 else []
        weights = [self._load_weights(w, config, start) for start in starts]

        self._wait_for_step_before(w, slices)
        if carry is not None:
            w.line(f"carry = {self._load_state(w, carry, unit, (units, sequences))}")
        w.line(f"sums = tl.zeros(({rows}, {sequences}), tl.float32)")
        if weights:
            states = [self._load_hidden(w, config, start) for start in starts]
            w.line(*map(self._product, weights, states))
        else:
            with w.scope(f"for start in range(0, {self._loops.source.size}, {deep}):"):
                w.line(self._product(self._load_weights(w, config, "start"), self._load_hidden(w, config, "start")))
        self._write_gates(w, inputs, self._split_gates(w, units, sequences), biases)

        rounded = "round_to_tf32(hidden)" if self._tf32 else f"hidden.to({type_name(hidden.dtype)})"
        self._store_state(w, hidden, rounded, (units, sequences))
        if carry is not None:
            self._store_state(w, carry, "carry", (units, sequences))
        self._count_as_done(w, slices)
        self._store_parts(w, stores)
        self._reset_counters(w, programs)
        return programs

    def _draw_ticket(self, w: Writer, chains: Size, slices: int) -> None:
        """Write the code that sets `ticket`, `step`, `chain`, `way`, and the counters `done` and `done_before`."""
        counters = w.parameter(self._workspace.counters, Role.OUTPUT)
        count = w.size(chains)
        w.line(
            f'ticket = tl.atomic_add({counters}, 1, sem="relaxed"){".to(tl.int64)" if w.wide else ""}',
            f"step = ticket // {slices} // {count}",
            f"chain = ticket // {slices} % {count}",
            f"way = chain % {self._loops.way.size}",
            f"done = {counters} + (1 + ticket // {slices}) * {_COUNTER_STRIDE}",
            f"done_before = done - tl.where(step > 0, {count} * {_COUNTER_STRIDE}, 0)",
        )

    def _wait_for_step_before(self, w: Writer, slices: int) -> None:
        """One thread reads the counter. The barrier passes what it has acquired on to the others."""
        w.line(f"needed = tl.where(step > 0, {slices}, 0)")
        with w.scope('while tl.atomic_add(done_before, 0, sem="acquire") < needed:'):
            w.line("pass")
        w.line("tl.debug_barrier()")

    def _count_as_done(self, w: Writer, slices: int) -> None:
        """One thread adds to the counter. The barrier puts the stores of the others before its release."""
        w.line("tl.debug_barrier()", f'is_last = tl.atomic_add(done, 1, sem="acq_rel") == {slices - 1}')

    def _reset_counters(self, w: Writer, programs: Size) -> None:
        """Set each counter back to 0 once no program can read it any more."""
        counters = w.parameter(self._workspace.counters, Role.OUTPUT)
        w.line(
            f"tl.store({counters}, 0, ticket == {w.size(programs)} - 1)",
            "tl.store(done_before, 0, is_last & (step > 0))",
            f"tl.store(done, 0, is_last & (step == {w.size(self._loops.time.size)} - 1))",
        )

    def _load_weights(self, w: Writer, config: TileConfig, start: str) -> str:
        """Load the program's rows of all gates, for the sources from `start` on."""
        *_, unit, gate, source = self._loops
        rows, _, deep = config.blocks
        gates = next_power_of_2(gate.size)
        units = rows // gates
        lanes = f"tl.arange(0, {rows})[:, None]"
        with w.scope():
            w.bind(gate, f"{lanes} // {units}", "gate", is_block=True, overshoots=gates != gate.size)
            w.bind(unit, f"unit_start + {lanes} % {units}", "unit", is_block=True, overshoots=unit.size % units != 0)
            w.bind_block(source, start, deep, "source", across=True)
            return w.let(f"tl.broadcast_to({w.value(self.tiles[1])}, ({rows}, {deep}))", "weights")

    def _load_hidden(self, w: Writer, config: TileConfig, start: str) -> str:
        """Load the hidden state of the step before, for the sources from `start` on."""
        _, sequences, deep = config.blocks
        source = self._loops.source
        with w.scope():
            w.bind_block(source, start, deep, "source", across=False)
            return self._load_state(w, self._workspace.hidden, source, (deep, sequences))

    def _load_state(self, w: Writer, state: TensorBuffer, units: Var, shape: tuple[int, int]) -> str:
        """Load a block of what the step before has stored. Other processors wrote it, so it comes past the L1 cache."""
        place, mask = self._state_block(w, state, "step % 2", units, shape)
        arguments = f"{place}, {mask}, 0.0" if mask else place
        return w.let(f'tl.load({arguments}, cache_modifier=".cg")', "state")

    def _store_state(self, w: Writer, state: TensorBuffer, value: str, shape: tuple[int, int]) -> None:
        place, mask = self._state_block(w, state, "(step + 1) % 2", self._loops.unit, shape)
        w.line(f"tl.store({place}, {value}, {mask})" if mask else f"tl.store({place}, {value})")

    def _state_block(
        self, w: Writer, state: TensorBuffer, parity: str, units: Var, shape: tuple[int, int]
    ) -> tuple[str, str]:
        """The pointers to a block of one half of `state`, and its mask, which may be empty."""
        batch, way = self._loops.batch, self._loops.way
        half = Var(2)
        w.bind(half, parity, "parity")
        position = state.position([of(batch), of(half), of(way), of(units)])
        place = f"tl.broadcast_to({w.parameter(state, Role.OUTPUT)} + ({w.index(position)}), {shape})"
        return place, " & ".join(w.range_mask([batch, units]))

    def _product(self, weights: str, state: str) -> str:
        if self.tiles[1].dtype != torch.float32:
            return f"sums = tl.dot({weights}, {state}, sums)"
        return f'sums = tl.dot({weights}, {state}, sums, input_precision="{"tf32" if self._tf32 else "tf32x3"}")'

    def _split_gates(self, w: Writer, units: int, sequences: int) -> list[str]:
        """The names of each gate's rows of `sums`."""
        gates = self._loops.gate.size
        if gates == 1:
            return ["sums"]
        w.line(
            f"even, odd = tl.split(tl.permute(tl.reshape(sums, (2, 2, {units}, {sequences})), (2, 3, 0, 1)))",
            "sums0, sums2 = tl.split(even)",
            "sums1, sums3 = tl.split(odd)",
        )
        return [f"sums{at}" for at in range(gates)]
