"""`nn.RNN`, `nn.GRU` and `nn.LSTM` over a dynamic length, which PyTorch would unroll."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.recorder import Recorder
from kl_trace._ir.recurrence import RECUR
from kl_trace._sizes.symbols import size_of

MAX_UNITS = 2048


def run_layers(recorder: Recorder, kind: str, *arguments: Any) -> Any:
    """The results of the function `kind` of torch, or `NotImplemented` if it is to be unrolled."""
    if len(arguments) != 9 or not isinstance(arguments[3], bool):  # A packed sequence has other arguments.
        return NotImplemented
    x, given, parameters, has_bias, layers, dropout, training, is_two_way, batch_first = arguments
    states = list(given) if kind == "lstm" else [given]
    ways = 2 if is_two_way else 1
    each = 4 if has_bias else 2
    units = size_of(states[0].shape[-1])
    is_plain = len(parameters) == layers * ways * each and not (dropout and training)
    is_served = recorder.generate_for is not None and x.dtype != torch.float64 and units <= MAX_UNITS
    is_dynamic = not isinstance(size_of(x.shape[batch_first]), int)
    if not (is_plain and is_served and is_dynamic) or torch.is_autocast_enabled(x.device.type):
        return NotImplemented
    x = x.transpose(0, 1) if batch_first else x
    first = torch.stack(states, 2)
    last = []
    for layer in range(layers):
        outputs = []
        for way in range(ways):
            at = layer * ways + way
            found = _one_way(recorder, kind, x.flip(0) if way else x, first[at], parameters[at * each :][:each])
            last.append(found[-1])
            outputs.append(found[:, :, 0].flip(0) if way else found[:, :, 0])
        x = torch.cat(outputs, 2)
    ends = (torch.stack([one[:, part] for one in last]) for part in range(len(states)))
    return x.transpose(0, 1) if batch_first else x, *ends


def _one_way(recorder: Recorder, kind: str, x: Tensor, first: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    inward, around, *biases = parameters
    driven = torch.nn.functional.linear(x, inward, *biases[:1])
    bias = biases[1] if biases else around.new_zeros(around.shape[0])
    return recorder.record_as(RECUR, (driven, around.t().contiguous(), bias, first, kind), [x.shape[0], *first.shape])
