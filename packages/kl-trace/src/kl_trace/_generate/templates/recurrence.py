"""What the kernels for recurrent layers share, and the kernel for layers whose weights fit in one program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kl_trace._generate.index import ZERO, Var
from kl_trace._generate.rewrite import Rewrite
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.values import Value
from kl_trace._generate.writer import Writer, type_name
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2, volume
from kl_trace._sizes.symbols import Size

_STATE_BYTES = 16 << 10  # The shared memory that a program may need besides its weights.
# `x0` is what the input adds to gate 0, and `h0` what the state adds. `carry` is the float32 state that passes from
# step to step without a product: an LSTM's cell, or a GRU's own output.
_STEPS = {
    "rnn_tanh": ["hidden = libdevice.tanh(x0 + h0)"],
    "rnn_relu": ["hidden = tl.maximum(x0 + h0, 0.0, tl.PropagateNan.ALL)"],
    "gru": [
        "new = libdevice.tanh(x2 + tl.sigmoid(x0 + h0) * h2)",
        "carry = new + tl.sigmoid(x1 + h1) * (carry - new)",
        "hidden = carry",
    ],
    "lstm": [
        "carry = tl.sigmoid(x1 + h1) * carry + tl.sigmoid(x0 + h0) * libdevice.tanh(x2 + h2)",
        "hidden = tl.sigmoid(x3 + h3) * libdevice.tanh(carry)",
    ],
}


class LayerAxes(NamedTuple):
    """The loops of a recurrent layer. The first five are the axes of its result.

    `part` counts the parts of the state (hidden, and an LSTM's cell), and `way` the directions. The second direction
    goes through `time` backwards. A weight takes the unit `source` to a `gate` of a `unit`.
    """

    part: Var
    time: Var
    batch: Var
    way: Var
    unit: Var
    gate: Var
    source: Var


class Recurrence(Template):
    """A template for a recurrent layer. Its tiles have the units down their rows and the batch across their columns.

    The weights are thus the left operand of each product, which lets tensor cores take a small batch.
    """

    contracts = True
    timed_in_each_bucket = True

    def __init__(self, kind: str, loops: LayerAxes) -> None:
        self.axes = loops[:5]
        self._kind = kind
        self._loops = loops

    def _bind_time(self, w: Writer, step: str) -> None:
        """Bind the time to the one that the program's direction reaches at `step`."""
        time = self._loops.time
        if self._loops.way.size == 2:
            step = f"tl.where(way == 0, {step}, {w.size(time.size)} - 1 - {step})"
        w.bind(time, step, "time")

    def _of_each_gate(self, w: Writer, value: Value) -> list[str]:
        """The names of `value` at each gate."""
        gate = self._loops.gate
        return [w.value(Rewrite({gate: ZERO + at})(value)) for at in range(gate.size)]

    def _write_gates(self, w: Writer, driven: Sequence[str], sums: Sequence[str], biases: Sequence[str]) -> None:
        """Write the code that sets `hidden`, and updates `carry`. Each argument has a name for each gate."""
        for at, (given, total, bias) in enumerate(zip(driven, sums, biases, strict=True)):
            w.line(f"x{at} = {given}.to(tl.float32)", f"h{at} = {total} + {bias}.to(tl.float32)")
        w.line(*_STEPS[self._kind])

    def _store_parts(self, w: Writer, stores: Sequence[Store]) -> None:
        """Write the stores of one step's results."""
        part = self._loops.part
        w.define_result("result", (self._loops.unit, self._loops.batch))
        for at, name in enumerate(["hidden", "carry"][: part.size]):
            with w.scope():
                w.bind(part, str(at), "part")
                w.line(f"result = {name}")
                w.store(stores)


def fits_one_program(target: Target, gates: int, units: int, dtype: torch.dtype) -> bool:
    """Whether `SmallRecurrence` can hold the weights of one direction. A float32 weight is held as two TF32 numbers."""
    bytes_each = 8 if dtype == torch.float32 else 2
    return gates * _padded(units) ** 2 * bytes_each + _STATE_BYTES <= target.shared_bytes


def _padded(units: int) -> int:
    return max(next_power_of_2(units), 16)


class SmallRecurrence(Recurrence):
    """One program takes a few sequences through all their steps, with the weights in shared memory.

    A config's one block counts those sequences.
    """

    def __init__(self, kind: str, loops: LayerAxes, *, driven: Value, weight: Value, bias: Value, first: Value) -> None:
        """`driven` is what the input adds to each gate, and `first` is the state before the first step."""
        super().__init__(kind, loops)
        self.tiles = (driven, weight)
        self.extras = (bias, first)

    def buckets(self, target: Target) -> tuple[Size, list[int]]:
        return self._loops.batch.size, [target.processors // self._loops.way.size]

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        warps = min(_padded(self._loops.unit.size) // 16, 8)
        sequences = target.at(self._loops.batch.size, point) * self._loops.way.size
        blocks = (1,) if sequences <= target.processors else (4, 2, 1)
        return [TileConfig(warps, (block,)) for block in blocks]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        part, time, batch, way, unit, _, source = self._loops
        (sequences,) = config.blocks
        units = _padded(unit.size)
        driven, weight = self.tiles
        bias, first = self.extras
        precision = ', input_precision="tf32x3"' if weight.dtype == torch.float32 else ""
        steps = w.size(time.size)

        w.line(f"way = pid % {way.size}")
        w.bind(way, "way", "way")
        w.bind_block(batch, f"pid // {way.size} * {sequences}", sequences, "batch", across=True)
        w.bind_block(unit, "0", units, "unit", across=False)
        w.bind_block(source, "0", units, "source", across=True)
        weights = [
            w.let(f"tl.broadcast_to({_zero_past(w, source, name)}, ({units}, {units}))", "weights")
            for name in self._of_each_gate(w, weight)
        ]
        biases = self._of_each_gate(w, bias)
        for name, at in (("hidden", 0), ("carry", part.size - 1)):
            start = w.value(Rewrite({part: ZERO + at})(first).to(torch.float32))
            w.line(f"{name} = tl.broadcast_to({start}, ({units}, {sequences}))")

        def load_inputs(step: str) -> None:
            with w.scope():
                self._bind_time(w, step)
                w.line(*[f"coming{at} = {name}" for at, name in enumerate(self._of_each_gate(w, driven))])

        load_inputs("0")
        with w.scope(f"for step in range({steps}):"):
            # Each step loads the inputs of the next, so that it never waits for memory.
            inputs = [f"given{at}" for at in range(len(weights))]
            w.line(*[f"{name} = coming{at}" for at, name in enumerate(inputs)])
            load_inputs(f"tl.minimum(step + 1, {steps} - 1)")
            w.line(f"before = {_zero_past(w, unit, 'hidden')}.to({type_name(weight.dtype)})")
            sums = [w.let(f"tl.dot({name}, before{precision})", "sums") for name in weights]
            self._write_gates(w, inputs, sums, biases)
            self._bind_time(w, "step")
            self._store_parts(w, stores)
        return volume([way.size, ceil_div(batch.size, sequences)])


def _zero_past(w: Writer, axis: Var, name: str) -> str:
    """The block `name`, with 0 in the lanes past the end of `axis`. A NaN there would spread through a product."""
    for mask in w.range_mask([axis]):
        name = f"tl.where({mask}, {name}, 0.0)"
    return name
