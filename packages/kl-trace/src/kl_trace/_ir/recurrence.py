"""`RECUR`, an operator of our own: one layer and direction of a recurrent network, for any number of steps."""

from __future__ import annotations

import torch
from torch import Tensor

GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}


def _recur(driven: Tensor, weight: Tensor, bias: Tensor, first: Tensor, kind: str) -> Tensor:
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


_OPERATORS = torch.library.Library("kernel_lens", "FRAGMENT")
_OPERATORS.define("recur(Tensor driven, Tensor weight, Tensor bias, Tensor first, str kind) -> Tensor")
_OPERATORS.impl("recur", _recur, "CompositeExplicitAutograd")
RECUR = torch.ops.kernel_lens.recur.default
