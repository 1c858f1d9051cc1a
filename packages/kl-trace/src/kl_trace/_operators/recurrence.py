"""`nn.RNN`, `nn.GRU` and `nn.LSTM` over a dynamic length, which PyTorch would unroll."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._generate.index import loops, of
from kl_trace._generate.program import IndexedView, LoopProgram
from kl_trace._generate.templates.recurrence import Recurrence
from kl_trace._generate.values import TemplateResult
from kl_trace._ir.operators import decomposes, own_operator, rule, traces_function
from kl_trace._ir.tape import Ref
from kl_trace._sizes.symbols import size_of

GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}

MAX_UNITS = 2048


def _step_by_step(driven: Tensor, weight: Tensor, bias: Tensor, first: Tensor, kind: str) -> Tensor:
    """The states after each step, as (step, batch, part, unit). An LSTM has two parts: its output and its cell.

    `driven` is what the input adds to the gates, and `first` has the states before. `weight` is (unit, gate * unit).
    """
    states = [first]
    for given in driven.float():
        hidden = states[-1][:, 0].float()
        cell = states[-1][:, -1].float()
        own = hidden @ weight.float() + bias
        gates = (given + own).chunk(GATES[kind], -1)
        if kind == "lstm":
            cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh()
            parts = [gates[3].sigmoid() * cell.tanh(), cell]
        elif kind == "gru":
            new = (given.chunk(3, -1)[2] + gates[0].sigmoid() * own.chunk(3, -1)[2]).tanh()
            parts = [new + gates[1].sigmoid() * (hidden - new)]
        else:
            parts = [gates[0].tanh() if kind == "rnn_tanh" else gates[0].relu()]
        states.append(torch.stack(parts, 1).to(first.dtype))
    return torch.stack(states[1:])


_RECUR = own_operator(
    "recur(Tensor driven, Tensor weight, Tensor bias, Tensor first, str kind) -> Tensor",
    _step_by_step,
    lambda driven, weight, bias, first, kind: driven.new_empty(driven.shape[0], *first.shape),
)
"""One layer and direction of a recurrent network, for any number of steps."""
decomposes(_RECUR, when=lambda call, goal: not goal.generates)(_step_by_step)


@traces_function(*GATES)
def _run_layers(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`torch.lstm` and its kin, as one `_RECUR` for each layer and direction. PyTorch unrolls any other call."""
    kind = function.__name__.partition(".")[0]
    if len(arguments) != 9 or not isinstance(arguments[3], bool):  # A packed sequence has other arguments.
        return function(*arguments, **options)
    x, given, parameters, has_bias, layers, dropout, training, is_two_way, batch_first = arguments
    states = list(given) if kind == "lstm" else [given]
    ways = 2 if is_two_way else 1
    each = 4 if has_bias else 2
    units = size_of(states[0].shape[-1])
    is_plain = len(parameters) == layers * ways * each and not (dropout and training)
    is_served = x.dtype != torch.float64 and units <= MAX_UNITS
    is_dynamic = not isinstance(size_of(x.shape[batch_first]), int)
    if not (is_plain and is_served and is_dynamic) or torch.is_autocast_enabled(x.device.type):
        return function(*arguments, **options)
    x = x.transpose(0, 1) if batch_first else x
    first = torch.stack(states, 2)
    last = []
    for layer in range(layers):
        outputs = []
        for way in range(ways):
            at = layer * ways + way
            found = _one_way(kind, x.flip(0) if way else x, first[at], parameters[at * each :][:each])
            last.append(found[-1])
            outputs.append(found[:, :, 0].flip(0) if way else found[:, :, 0])
        x = torch.cat(outputs, 2)
    ends = (torch.stack([one[:, part] for one in last]) for part in range(len(states)))
    return x.transpose(0, 1) if batch_first else x, *ends


def _one_way(kind: str, x: Tensor, first: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    inward, around, *biases = parameters
    driven = torch.nn.functional.linear(x, inward, *biases[:1])
    bias = biases[1] if biases else around.new_zeros(around.shape[0])
    states: Tensor = _RECUR(driven, around.t().contiguous(), bias, first, kind)
    return states


@rule(_RECUR)
def _recur(
    p: LoopProgram, out: Ref, driven: IndexedView, weight: IndexedView, bias: IndexedView, first: IndexedView, kind: str
) -> None:
    *axes, gate, source = loops([*out.sizes, GATES[kind], out.sizes[-1]])
    step, batch, part, unit = map(of, axes)
    column = of(gate) * out.sizes[-1] + unit
    operands = driven.at([step, batch, column]), weight.at([of(source), column]), bias.at([column])
    kernel = Recurrence(kind, tuple(axes), gate, source, [*operands, first.at([batch, part, unit])])
    p.assign(out, lambda at: TemplateResult(torch.float32, kernel, tuple(at)))
