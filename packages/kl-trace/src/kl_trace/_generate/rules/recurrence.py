"""A layer of a recurrent network."""

from __future__ import annotations

import torch

from kl_trace._generate.index import loops, of
from kl_trace._generate.program import IndexedView, LoopProgram
from kl_trace._generate.rules.registry import rule
from kl_trace._generate.templates.recurrence import Recurrence
from kl_trace._generate.values import TemplateResult
from kl_trace._ir.recurrence import GATES, RECUR
from kl_trace._ir.tape import Ref


@rule(RECUR)
def _recur(
    p: LoopProgram, out: Ref, driven: IndexedView, weight: IndexedView, bias: IndexedView, first: IndexedView, kind: str
) -> None:
    *axes, gate, source = loops([*out.sizes, GATES[kind], out.sizes[-1]])
    step, batch, part, unit = map(of, axes)
    column = of(gate) * out.sizes[-1] + unit
    operands = driven.at([step, batch, column]), weight.at([of(source), column]), bias.at([column])
    kernel = Recurrence(kind, tuple(axes), gate, source, [*operands, first.at([batch, part, unit])])
    p.assign(out, lambda at: TemplateResult(torch.float32, kernel, tuple(at)))
