"""What one graph runs, takes and gives: all of a call, or one stage of it."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace

import torch

from kl_core import Expr, Parameters, Tree
from kl_trace._capture.tracer import ExecutionPath, Tracer
from kl_trace._ir.cuts import from_event, label_of, made_before, with_values
from kl_trace._ir.tape import Operation, Tape, new_tensor, whole
from kl_trace._sizes.declare import Axis, Declaration


@dataclass(frozen=True)
class Interface:
    """The part of a tape that one graph runs, with what it takes and gives.

    `labels` name the tape's results. `needs` has the storages of earlier stages that it or a later one takes.
    """

    tape: Tape
    declaration: Declaration
    labels: list[str]
    returns: Tree
    args: Tree
    kwargs: Tree
    parameters: Parameters | None
    needs: frozenset[int] = frozenset()


def interface_of(tracer: Tracer, path: ExecutionPath, wanted: Set[int] = frozenset()) -> Interface:
    """The interface of the graph for `path`.

    `wanted` has what the stages that follow it need. `kl_core.Stage` describes the form.
    """
    example = tracer.example
    declaration = tracer.declaration
    tape = path.tape
    labels = [label for label, _ in path.results]
    returns = path.returns
    start = 0 if tracer.earlier is None else len(tracer.earlier.path.tape.events)
    earlier = made_before(tape, start)
    if path.reads:
        made = sorted(wanted - earlier)
        tape = with_values(replace(tape, results=[whole(tape.storages, storage) for storage in made]), path.reads)
        labels = ["values to read", *map(label_of, made)]
        returns = _tuple_of(len(labels))
    elif tracer.earlier is not None and tape.results:
        returns = Tree("tuple", children=(returns,))
    elif tracer.earlier is not None:
        tape = _with_a_result(tape)
        labels = ["unused"]
        returns = Tree("tuple", children=(returns, Tree("tensor", 0)))
    if tracer.earlier is None:
        return Interface(tape, declaration, labels, returns, example.args_tree, example.kwargs_tree, example.parameters)
    names = [symbol.name for symbol in declaration.symbols if symbol.name in declaration.reads]
    tape = from_event(tape, start, {name: tracer.symbols.symbol(Expr.of(name)) for name in names}, wanted)
    declaration = replace(
        declaration,
        shapes=(*declaration.shapes, *((Axis(name), 0) for name in names)),
        orders=(*declaration.orders, *[()] * len(names)),
    )
    args = _tuple_of(len(example.tensors) + len(tape.handed))
    needs = earlier.intersection([*tape.handed, *wanted])
    return Interface(tape, declaration, labels, returns, args, Tree("dict"), None, frozenset(needs))


def _tuple_of(count: int) -> Tree:
    return Tree("tuple", children=tuple(Tree("tensor", at) for at in range(count)))


def _with_a_result(tape: Tape) -> Tape:
    """The tape with a dummy result. A graph needs an output, also where it has nothing to do but return an input."""
    storages = list(tape.storages)
    result = new_tensor(storages, torch.int32, (1,))
    fill = Operation(torch.ops.aten.full.default, ([1], 0), {"dtype": torch.int32}, (result,), "the end of forward")
    return replace(tape, storages=storages, events=[*tape.events, fill], results=[result])
