"""`contiguous()` and `reshape()` copy in general, and give the same memory at the sizes where they need no copy.

The graph always copies. That shows only if the model changes one of the two tensors and then reads the other.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kl_core import Expr, TraceError, fold
from kl_trace._capture.tracer import ExecutionPath
from kl_trace._example.layout import reach
from kl_trace._explore.coverage import Coverage
from kl_trace._ir.cuts import ToExpr
from kl_trace._ir.tape import Operation, OptionalCopy, Ref, Write, leaves, pointers_of, writes
from kl_trace._sizes.symbols import contiguous_strides, product

_REMEDY = "Use clone() for a copy, or change the original tensor."

Use = tuple[int, Ref | Expr]
"""A storage, and a view of it or the byte at which a kernel's pointer starts."""


def require_real_copies(coverage: Coverage, expr: ToExpr) -> None:
    """Leave out the sizes at which the model could tell the graph's copy from eager's view."""
    path = coverage.example_path
    steps = list(_steps(path)) if path.tape.copies else []
    for copy in path.tape.copies:
        overlaps = sorted((_overlap(copy.source, part, expr) for part in _exposed(copy, steps)), key=str)
        if not overlaps:
            continue
        contiguous = replace(copy.source, strides=contiguous_strides(copy.source.sizes))
        name, wanted = path.asked.wanted.get(copy.storage, ("contiguous", contiguous))
        if name == "contiguous":
            is_view = _lies_as(copy.source, wanted, expr)
        else:
            is_view = _can_be_viewed_as(copy.source, wanted, expr)
        holds = Expr.call("not", fold("and", [is_view, fold("or", overlaps)]))
        if not holds.evaluate(path.point):
            raise TraceError(
                f"The code at {copy.origin} gets its tensor back at the example's sizes and a copy at others, "
                "and one of the two is then changed in place.",
                _REMEDY,
            )
        coverage.require(holds, f"{copy.origin} (it copies only at some sizes, unlike clone())")


def _steps(path: ExecutionPath) -> Iterator[tuple[list[Use], list[Use]]]:
    """What each event changes and what it reads, and then the same for returning."""
    for event in path.tape.events:
        if isinstance(event, Write):
            yield [(event.target.storage, event.target)], [(event.source.storage, event.source)]
        elif isinstance(event, Operation):
            yield [], [(ref.storage, ref) for ref in leaves((event.args, event.kwargs), Ref)]
        else:
            changed = set(writes(event))
            pointers = pointers_of(event.call)
            uses: list[Use] = [(event.storages[one.buffer], one.offset) for one in pointers if one.buffer is not None]
            yield [use for use in uses if use[0] in changed], uses
    returned: list[Use] = [(storage, Expr.of(0)) for storage in path.returns.positions("input")]
    yield [], [*returned, *((ref.storage, ref) for _, ref in path.results)]


def _exposed(copy: OptionalCopy, steps: Sequence[tuple[list[Use], list[Use]]]) -> set[Ref | Expr]:
    """The parts of the source that are read after the copy changed, or changed before the copy is read."""
    exposed: set[Ref | Expr] = set()
    stale: set[Ref | Expr] = set()
    diverged = False
    for changes, reads in steps[copy.position :]:
        for storage, part in reads:
            if storage == copy.storage:
                exposed |= stale
            elif storage == copy.source.storage and diverged:
                exposed.add(part)
        stale |= {part for storage, part in changes if storage == copy.source.storage}
        diverged = diverged or any(storage == copy.storage for storage, _ in changes)
    return exposed


def _lies_as(source: Ref, wanted: Ref, expr: ToExpr) -> Expr:
    """Whether two tensors of one shape have the same strides. That of an axis of 1 does not count."""
    axes = [
        fold("or", [Expr.call("eq", expr(size), 1), Expr.call("eq", expr(ours), expr(theirs))])
        for size, ours, theirs in zip(source.sizes, source.strides, wanted.strides, strict=True)
    ]
    return fold("and", axes)


def _can_be_viewed_as(source: Ref, wanted: Ref, expr: ToExpr) -> Expr:
    """The condition under which `source` can take the shape of `wanted` without a copy.

    Two neighbouring axes must follow each other in memory, unless an axis of `wanted` ends between them too.
    Axes are neighbours if all that lie between them have a size of 1.
    """
    sizes, strides = source.sizes, source.strides
    ends = [expr(product(wanted.sizes[:at])) for at in range(1, len(wanted.sizes))]
    pairs = []
    for outer, inner in itertools.combinations(range(len(sizes)), 2):
        reasons = [
            *(Expr.call("eq", expr(sizes[axis]), 1) for axis in (outer, inner)),
            *(Expr.call("ne", expr(size), 1) for size in sizes[outer + 1 : inner]),
            *(Expr.call("eq", expr(product(sizes[: outer + 1])), end) for end in ends),
            Expr.call("eq", expr(strides[outer]), expr(strides[inner] * sizes[inner])),
        ]
        pairs.append(fold("or", reasons))
    return fold("and", pairs)


def _overlap(source: Ref, part: Ref | Expr, expr: ToExpr) -> Expr:
    """The condition under which `part` may share bytes with `source`. A kernel may reach all behind its pointer."""
    start, end = _span(source, expr)
    if isinstance(part, Expr):
        return Expr.call("lt", part, end)
    first, last = _span(part, expr)
    return fold("and", [Expr.call("lt", first, end), Expr.call("lt", start, last)])


def _span(ref: Ref, expr: ToExpr) -> tuple[Expr, Expr]:
    end = ref.offset + reach(ref.sizes, ref.strides)
    return expr(ref.offset * ref.dtype.itemsize), expr(end * ref.dtype.itemsize)
