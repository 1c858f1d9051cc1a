"""What the kernels for recurrent layers have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kl_trace._generate.index import ZERO, Var, stride_along
from kl_trace._generate.rewrite import Rewrite
from kl_trace._generate.stores import Store
from kl_trace._generate.templates.base import Template
from kl_trace._generate.values import Load, Value
from kl_trace._generate.writer import Writer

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

    def accepts(self, tile: Load) -> bool:
        along = self._loops.source if self._loops.source in tile.free else self._loops.unit
        return tile.mask is None and stride_along(tile.position, along) == 1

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
