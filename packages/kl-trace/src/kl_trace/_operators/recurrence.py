"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, which PyTorch would unroll into their steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._generate.index import ZERO, loops, of
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram
from kl_trace._generate.templates.recurrence import LayerAxes, Recurrence
from kl_trace._generate.templates.sliced_recurrence import Scratch, SlicedRecurrence, counter_count
from kl_trace._generate.templates.small_recurrence import small_template
from kl_trace._generate.values import TemplateResult, TensorBuffer, Value, bitcast, constant, inside, where
from kl_trace._ir.operators import Call, decomposes, onnx_cliff, own_operator, rule, traces_function
from kl_trace._ir.tape import Ref
from kl_trace._sizes.arithmetic import ceil_div
from kl_trace._sizes.symbols import Size, size_of

_MOST_UNROLLED_STEPS = 16  # With more steps than this, a layer in plain ONNX operators counts as a cliff.
GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}
"""The number of gates in each kind of layer."""

_UNROLLED_STEPS = 2  # A fixed length up to this is left to PyTorch, whose steps fuse with the work around them.
_ROW_MULTIPLE = 8  # Rows of a multiple of this many elements load in runs of 16 bytes.
_EXACT_UNITS = 384  # Up to this many units, cuDNN may do without TF32 even where it is allowed.


def _step_by_step(driven: Tensor, weight: Tensor, bias: Tensor, first: Tensor, kind: str) -> Tensor:
    """The states at each time, as (part, time, batch, way, unit). An LSTM has two parts: its output and its cell.

    A way is a direction. The second, which only a bidirectional layer has, starts at the last time.

    Args:
        driven: What the input adds to the gates, as (time, batch, way, gate * unit).
        weight: The hidden-to-hidden weight, as (way, gate * unit, unit).
        bias: The hidden-to-hidden bias, as (way, gate * unit).
        first: The states before the first step, as (part, way, batch, unit).
        kind: The kind of layer, which is a key of `GATES`.
    """
    ways = []
    for way in range(weight.shape[0]):
        inputs = driven[:, :, way].float().unbind()
        around, own_bias = weight[way].float().t(), bias[way].float()
        state = first[:, way].float().unbind()
        states = []
        for given in reversed(inputs) if way else inputs:
            state = _one_step(kind, given, torch.addmm(own_bias, state[0], around), state[-1])
            states.append(state)
        in_time = reversed(states) if way else states
        ways.append(torch.stack([torch.stack(part) for part in zip(*in_time, strict=True)]))
    return torch.stack(ways, 3).to(driven.dtype)


def _one_step(kind: str, given: Tensor, own: Tensor, carry: Tensor) -> tuple[Tensor, ...]:
    """The parts of the next state. `given` and `own` are what the input and the state add to the gates."""
    gates = (given + own).chunk(GATES[kind], -1)
    if kind == "lstm":
        cell = gates[1].sigmoid() * carry + gates[0].sigmoid() * gates[2].tanh()
        return gates[3].sigmoid() * cell.tanh(), cell
    if kind == "gru":
        new = (given.chunk(3, -1)[2] + gates[0].sigmoid() * own.chunk(3, -1)[2]).tanh()
        return (new + gates[1].sigmoid() * (carry - new),)
    return (gates[0].tanh() if kind == "rnn_tanh" else gates[0].relu(),)


_RECUR = own_operator(
    "recur(Tensor driven, Tensor weight, Tensor bias, Tensor first, str kind) -> Tensor",
    _step_by_step,
    lambda driven, weight, bias, first, kind: driven.new_empty(first.shape[0], *driven.shape[:3], weight.shape[2]),
)
"""One layer of a recurrent network, in all its directions and for any number of steps."""
decomposes(_RECUR, when=lambda call, goal: not goal.generates)(_step_by_step)


@traces_function(*GATES)
def _run_layers(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`torch.lstm` and its kin, as one `_RECUR` for each layer. PyTorch unrolls any other call."""
    kind = function.__name__.partition(".")[0]
    if len(arguments) != 9 or not isinstance(arguments[3], bool):  # A packed sequence has other arguments.
        return function(*arguments, **options)
    x, given, parameters, has_bias, layers, dropout, training, is_two_way, batch_first = arguments
    ways = 2 if is_two_way else 1
    each = 4 if has_bias else 2  # The parameters of one direction of one layer: two weights, and their biases.
    time_axis = 1 if batch_first else 0
    steps = size_of(x.shape[time_axis])
    is_plain = len(parameters) == layers * ways * each and not (dropout and training)
    is_short = isinstance(steps, int) and steps <= _UNROLLED_STEPS
    if not is_plain or is_short or x.dtype == torch.float64 or torch.is_autocast_enabled(x.device.type):
        return function(*arguments, **options)
    first = torch.stack(list(given) if kind == "lstm" else [given])
    last = []
    for layer in range(layers):
        own = parameters[layer * ways * each :][: ways * each]
        stacked = [torch.stack(own[at::each]) for at in range(each)]
        states = _one_layer(kind, x, first[:, layer * ways : (layer + 1) * ways], stacked, batch_first and layer == 0)
        last += [states[:, 0 if way else -1, :, way] for way in range(ways)]
        x = states[0].flatten(2)
    x = x.clone()  # As in PyTorch, the output has a storage to itself.
    ends = (torch.stack([one[part] for one in last]) for part in range(first.shape[0]))
    return x.transpose(0, 1) if batch_first else x, *ends


def _one_layer(kind: str, x: Tensor, first: Tensor, parameters: Sequence[Tensor], batch_first: bool) -> Tensor:
    """Call `_RECUR`. Each of the `parameters` has the directions as its first axis."""
    inward, around, *biases = parameters
    driven = torch.nn.functional.linear(x, inward.flatten(0, 1), biases[0].flatten() if biases else None)
    driven = driven.unflatten(2, around.shape[:2])
    bias = biases[1] if biases else around.new_zeros(around.shape[:2])
    states: Tensor = _RECUR(driven.transpose(0, 1) if batch_first else driven, around, bias, first, kind)
    return states


@rule(_RECUR)
def _recur(
    p: LoopProgram, out: Ref, driven: IndexedView, weight: IndexedView, bias: IndexedView, first: IndexedView, kind: str
) -> None:
    units = out.sizes[-1]
    sources = ceil_div(units, _ROW_MULTIPLE) * _ROW_MULTIPLE
    tf32 = weight.dtype == torch.float32 and units > _EXACT_UNITS and _allows_tf32(p)
    if tf32 or sources != units:
        given = weight
        weight = p.define([*weight.sizes[:2], sources], lambda at: _as_operand(given, at, tf32=tf32))

    axes = LayerAxes(*loops([*out.sizes, GATES[kind], sources]))
    part, time, batch, way, unit, gate, source = map(of, axes)
    row = gate * units + unit
    operands = {
        "driven": driven.at([time, batch, way, row]),
        "weight": weight.at([way, row, source]),
        "bias": bias.at([way, row]),
    }
    kernel: Recurrence
    if small := small_template(p.target, GATES[kind], units, weight.dtype):
        kernel = small(kind, axes, **operands, first=first.at([part, way, batch, unit]))
    else:
        kernel = SlicedRecurrence(kind, axes, _scratch(p, axes, first, tf32=tf32), **operands, tf32=tf32)
    states = p.define(out.sizes, lambda at: TemplateResult(torch.float32, kernel, tuple(at)).to(out.dtype), now=True)
    p.assign(out, states.at)


def _allows_tf32(p: LoopProgram) -> bool:
    """Whether PyTorch would let cuDNN round a recurrent layer's operands to TF32."""
    setting = torch.backends.cudnn.rnn.fp32_precision  # type: ignore[attr-defined]
    return p.target.conv_tf32 and p.target.oldest >= 80 and setting == "tf32"


def _as_operand(view: IndexedView, at: Indices, *, tf32: bool) -> Value:
    """An element of a product's operand: 0 past the end of its row, and rounded to TF32 if that is asked for."""
    value = view.at(at, inside(at[-1], view.sizes[-1]))
    if not tf32:
        return value
    rounded = (bitcast(torch.int32, value) + 0x1000) & constant(-0x2000, torch.int32)
    return where(value.is_nan(), value, bitcast(torch.float32, rounded))


def _scratch(p: LoopProgram, axes: LayerAxes, first: IndexedView, *, tf32: bool) -> Scratch:
    """Define the buffers of a `SlicedRecurrence`, as they must be at its start."""

    def define(sizes: Sequence[Size], element: Element) -> TensorBuffer:
        buffer = p.define(sizes, element, now=True).buffer
        buffer.keeps_order = True
        return buffer

    def hidden(at: Indices) -> Value:
        batch, _, way, unit = at
        return _as_operand(first, [ZERO, way, batch, unit], tf32=tf32)

    def carry(at: Indices) -> Value:
        batch, _, way, unit = at
        return _as_operand(first, [ZERO + (axes.part.size - 1), way, batch, unit], tf32=False).widened()

    shape = [axes.batch.size, 2, axes.way.size, axes.source.size]
    counters = define([counter_count(axes)], lambda at: constant(0, torch.int32))
    return Scratch(counters, define(shape, hidden), define(shape, carry) if axes.gate.size > 1 else None)


@onnx_cliff(_RECUR)
def _has_many_steps(call: Call) -> bool:
    """A plain graph has a dozen nodes for each step."""
    steps = call.first.sizes[0]
    return not isinstance(steps, int) or steps > _MOST_UNROLLED_STEPS
