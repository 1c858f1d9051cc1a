"""The kernels for recurrent layers whose weights fit in one processor. A program runs all steps of its sequences."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Sequence

import torch

from kl_trace._generate.index import ZERO
from kl_trace._generate.rewrite import Rewrite
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, TileConfig
from kl_trace._generate.templates.recurrence import LayerAxes, Recurrence
from kl_trace._generate.values import Value
from kl_trace._generate.writer import Writer, type_name
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2, volume
from kl_trace._sizes.symbols import Size

_STATE_BYTES = 16 << 10  # The shared memory that a program may need besides its weights.
_REGISTER_BYTES = 128 << 10  # The most weights that a program holds in registers, which is half of a processor's.
_RUN = 32  # So many sources of a row fill a line of the cache, and eight threads share them.


def small_template(target: Target, gates: int, units: int, dtype: torch.dtype) -> type[SmallRecurrence] | None:
    """The template in which one program can keep the weights of one direction at hand, if there is one."""
    weights = gates * _padded(units) ** 2
    room = target.shared_bytes - _STATE_BYTES
    if dtype.itemsize == 2 and target.oldest >= 80:
        return ByTensorCores if 2 * weights <= room else None
    return ByMultiplyAdds if 4 * weights <= _REGISTER_BYTES + room else None


def _padded(units: int) -> int:
    return max(next_power_of_2(units), 16)


class SmallRecurrence(Recurrence):
    """A template that keeps the state in registers. A config's one block counts the sequences of a program."""

    def __init__(self, kind: str, loops: LayerAxes, *, driven: Value, weight: Value, bias: Value, first: Value) -> None:
        """`driven` is what the input adds to each gate, and `first` is the state before the first step."""
        super().__init__(kind, loops)
        self.tiles = (driven, weight)
        self.extras = (bias, first)
        self._units = _padded(loops.unit.size)

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        part, time, batch, way, unit, gate, _ = self._loops
        (sequences,) = config.blocks
        bias, first = self.extras
        steps = w.size(time.size)

        w.line(f"way = pid % {way.size}")
        w.bind(way, "way", "way")
        w.bind_block(batch, f"pid // {way.size} * {sequences}", sequences, "batch", across=True)
        w.bind_block(unit, "0", self._units, "unit", across=False)
        weights = self._hold_weights(w)
        biases = self._of_each_gate(w, bias)
        for name, at in (("hidden", 0), ("carry", part.size - 1)):
            start = w.value(Rewrite({part: ZERO + at})(first).to(torch.float32))
            w.line(f"{name} = tl.broadcast_to({start}, ({self._units}, {sequences}))")

        self._load_inputs(w, "0")
        with w.scope(f"for step in range({steps}):"):
            # Each step loads the inputs of the next, so that it never waits for memory.
            inputs = [f"given{at}" for at in range(gate.size)]
            w.line(*[f"{name} = coming{at}" for at, name in enumerate(inputs)])
            self._load_inputs(w, f"tl.minimum(step + 1, {steps} - 1)")
            for mask in w.range_mask([unit]):  # A NaN past the last unit would spread through the products.
                w.line(f"hidden = tl.where({mask}, hidden, 0.0)")
            self._write_gates(w, inputs, self._products(w, weights), biases)
            self._bind_time(w, "step")
            self._store_parts(w, stores)
        return volume([way.size, ceil_div(batch.size, sequences)])

    def _load_inputs(self, w: Writer, step: str) -> None:
        """Write the code that sets `coming0` and so on to what the input adds to each gate at `step`."""
        with w.scope():
            self._bind_time(w, step)
            w.line(*[f"coming{at} = {name}" for at, name in enumerate(self._of_each_gate(w, self.tiles[0]))])

    def _load_weights(self, w: Writer, gate: int, start: int, count: int) -> str:
        """Load the weights of one gate, for `count` sources from `start` on."""
        with w.scope():
            w.bind_block(self._loops.source, str(start), count, "source", across=True)
            block = w.value(Rewrite({self._loops.gate: ZERO + gate})(self.tiles[1]))
            return w.let(f"tl.broadcast_to({block}, ({self._units}, {count}))", "weights")

    @abc.abstractmethod
    def _hold_weights(self, w: Writer) -> list[str]:
        """Load the weights that stay for all steps, and return their names."""

    @abc.abstractmethod
    def _products(self, w: Writer, held: Sequence[str]) -> list[str]:
        """Multiply the weights of each gate by `hidden`, and return the names of the results."""


class ByTensorCores(SmallRecurrence):
    """A small recurrent layer in a 16-bit type. Triton keeps the operands of its products in shared memory."""

    def buckets(self, target: Target) -> tuple[Size, list[int]]:
        return self._loops.batch.size, [target.processors // self._loops.way.size]

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        sequences = target.at(self._loops.batch.size, point) * self._loops.way.size
        blocks = (1,) if sequences <= target.processors else (4, 2, 1)
        return [TileConfig(min(self._units // 16, 8), (block,)) for block in blocks]

    def _hold_weights(self, w: Writer) -> list[str]:
        return [self._load_weights(w, gate, 0, self._units) for gate in range(self._loops.gate.size)]

    def _products(self, w: Writer, held: Sequence[str]) -> list[str]:
        w.line(f"before = hidden.to({type_name(self.tiles[1].dtype)})")
        return [w.let(f"tl.dot({weights}, before)", "sums") for weights in held]


class ByMultiplyAdds(SmallRecurrence):
    """A small recurrent layer without tensor cores, where a program takes one sequence.

    It serves float32, whose exact product on tensor cores would need each weight twice, and the GPUs before sm_80.

    The weights come in runs of sources. Those that do not fit the registers are loaded in each step, from the L1 cache.
    """

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        warps = min(self._units // 8, 8)
        return [TileConfig(warps, (1,)), TileConfig(2 * warps, (1,))]

    def _runs(self) -> tuple[int, list[tuple[int, int]]]:
        """The length of a run, and the gate and the first source of each."""
        length = min(self._units, _RUN)
        return length, list(itertools.product(range(self._loops.gate.size), range(0, self._loops.source.size, length)))

    def _hold_weights(self, w: Writer) -> list[str]:
        length, runs = self._runs()
        room = _REGISTER_BYTES // (4 * self._units * length)
        return [self._load_weights(w, gate, start, length) for gate, start in runs[:room]]

    def _products(self, w: Writer, held: Sequence[str]) -> list[str]:
        length, runs = self._runs()
        pieces = _pieces(w, w.let(f"tl.reshape(hidden, ({self._units},))", "before"), self._units, length)
        for at, (gate, start) in enumerate(runs):
            weights = held[at] if at < len(held) else self._load_weights(w, gate, start, length)
            w.line(f"terms{gate} {'+=' if start else '='} {weights} * {pieces[start // length]}[None, :]")
        return [w.let(f"tl.sum(terms{gate}, 1, keep_dims=True)", "sums") for gate in range(self._loops.gate.size)]


def _pieces(w: Writer, vector: str, size: int, length: int) -> list[str]:
    """Cut a `vector` of `size` elements into pieces of `length`, and return their names."""
    if size == length:
        return [vector]
    halves = w.fresh("low"), w.fresh("high")
    w.line(f"{', '.join(halves)} = tl.split(tl.trans(tl.reshape({vector}, (2, {size // 2}))))")
    return [piece for half in halves for piece in _pieces(w, half, size // 2, length)]
