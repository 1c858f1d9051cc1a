"""The kernel for recurrent layers. One program takes a sequence through all its steps, with its state in registers."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kl_trace._generate.index import ZERO, Var
from kl_trace._generate.rewrite import Rewrite
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.values import Value
from kl_trace._generate.writer import Writer, type_name
from kl_trace._sizes.arithmetic import next_power_of_2
from kl_trace._sizes.symbols import Size

_TILE = 4096
# `x0` is what the input adds to gate 0, and `h0` what the state adds.
_STEPS = {
    "rnn_tanh": ["hidden = libdevice.tanh(x0 + h0)"],
    "rnn_relu": ["hidden = tl.maximum(x0 + h0, 0.0, tl.PropagateNan.ALL)"],
    "gru": [
        "new = libdevice.tanh(x2 + tl.sigmoid(x0 + h0) * h2)",
        "hidden = new + tl.sigmoid(x1 + h1) * (hidden - new)",
    ],
    "lstm": [
        "cell = tl.sigmoid(x1 + h1) * cell + tl.sigmoid(x0 + h0) * libdevice.tanh(x2 + h2)",
        "hidden = tl.sigmoid(x3 + h3) * libdevice.tanh(cell)",
    ],
}


class Recurrence(Template):
    """The template of a recurrent layer.

    Its axes are those of its result: the step, the batch, the part of the state (hidden or cell), and the unit.
    The weight takes the unit `source` to a `gate` of a unit. A config's blocks are the sources and the units of a tile
    of weights.
    """

    contracts = True

    def __init__(self, kind: str, axes: tuple[Var, ...], gate: Var, source: Var, operands: Sequence[Value]) -> None:
        """`operands` are the operator's: what the input adds to each gate, the weight, the bias and the first state."""
        self.axes = axes
        self.tiles = tuple(operands[:2])
        self.extras = tuple(operands[2:])
        self._kind = kind
        self._gate = gate
        self._source = source

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        units = next_power_of_2(self._source.size)
        sources = min(units, _TILE // units)
        return [TileConfig(max(1, min(8, sources * units // 256)), (sources, units))]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        step, batch, part, unit = self.axes
        sources, units = config.blocks
        driven, weight = self.tiles
        bias, first = self.extras
        gates = range(self._gate.size)
        states = ["hidden", "cell"][: part.size]

        def row(value: Value, axis: Var, at: int) -> str:
            """`value` for all the units, where `axis` is `at`."""
            name = w.value(Rewrite({axis: ZERO + at})(value).to(torch.float32))
            return f"{name} + tl.zeros((1, {units}), tl.float32)"

        w.bind(batch, "pid", "batch")
        lanes = w.bind_block(unit, "0", units, "unit", across=True)
        w.line(*[f"{name} = {row(first, part, at)}" for at, name in enumerate(states)])
        w.line(*[f"bias{at} = {row(bias, self._gate, at)}" for at in gates])
        with w.scope(f"for step in range({w.size(step.size)}):"):
            w.bind(step, "step", "step")
            w.line(*[f"x{at} = {row(driven, self._gate, at)}" for at in gates])
            w.line(*[f"sums{at} = tl.zeros(({sources}, {units}), tl.float32)" for at in gates])
            with w.scope(f"for start in range(0, {unit.size}, {sources}):"):
                source = w.bind_block(self._source, "start", sources, "source", across=False)
                is_source = f"({source} == {lanes}) & ({lanes} < {unit.size})"
                w.line(f"turned = tl.sum(tl.where({is_source}, hidden, 0.0), 1, keep_dims=True)")
                w.line(*[f"sums{at} += turned * ({row(weight, self._gate, at)})" for at in gates])
            w.line(*[f"h{at} = tl.sum(sums{at}, 0, keep_dims=True) + bias{at}" for at in gates])
            w.line(*_STEPS[self._kind])
            w.line(*[f"{name} = {name}.to({type_name(first.dtype)}).to(tl.float32)" for name in states])
            which = w.bind_block(part, "0", part.size, "part", across=False)
            w.line(f"result = tl.where({which} == 0, hidden, {states[-1]})")
            w.define_result("result", (part, unit))
            w.store(stores)
        return batch.size
