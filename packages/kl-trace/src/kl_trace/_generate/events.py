"""Adds a tape's events to a loop program, each by its operator's rule."""

from __future__ import annotations

from kl_trace._generate.checks import check_assertion, check_indices
from kl_trace._generate.program import LoopProgram, Unsupported
from kl_trace._ir.operators import about
from kl_trace._ir.tape import Event, KernelLaunch, Operation, Ref, Scalar, Write, is_assertion, map_leaves


def add_event(p: LoopProgram, event: Event, position: int, *, only_checks: bool) -> None:
    """Add a tape's event to the program, after its checks: by its rule, or else as a step that is kept as it is."""
    p.event = event
    p.position = position
    p.origin = event.origin
    if is_assertion(event):
        check_assertion(p, event)
        return
    try:
        if isinstance(event, Operation):
            event = p.event = check_indices(p, event)
        if only_checks or isinstance(event, KernelLaunch):
            raise Unsupported
        if isinstance(event, Write) and event.target == event.source:  # `x[i] += y` ends with that.
            return
        if isinstance(event, Write):
            source = p.view(event.source)
            p.operator = "copy"
            p.assign(event.target, lambda at: p.read(source, at, event.target.sizes))
        else:
            _add_operation(p, event)
    except Unsupported:
        p.operator = "copy"
        p.keep(event if only_checks else p.with_dense_operands(event))


def _add_operation(p: LoopProgram, event: Operation) -> None:
    rule = about(event.op).rule
    if rule is None:
        raise Unsupported
    p.operator = event.op.overloadpacket.__name__.removeprefix("native_").strip("_")
    arguments = map_leaves(
        list(event.arguments.values()),
        (Ref, Scalar),
        lambda leaf: p.view(leaf) if isinstance(leaf, Ref) else leaf.value,
    )
    rule(p, event.outputs[0], *arguments)
