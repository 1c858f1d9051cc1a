"""Chooses the cubins that a launch needs across the range."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from kl_core import TraceError
from kl_trace._ir.call import KernelCall, Pointer, Varying
from kl_trace._ir.tape import leaves
from kl_trace._kernels.archs import Arch
from kl_trace._kernels.binding import Binding, bind, bind_exactly, properties
from kl_trace._kernels.parameter_uses import may_be_demoted
from kl_trace._sizes.points import Array, Samples

MAX_CLASSES = 64
_MAX_ALIGNMENTS = 4


class TooManyVariants(TraceError):
    """Raised for a launch that needs too many cubins. `symbol` is the size that causes most of them."""

    symbol = ""


def _classes(columns: list[Array], count: int) -> tuple[Array, Array]:
    """Group the `count` rows of these columns into classes of equal rows.

    Returns the first row of each class, and the class of each row.
    """
    codes = np.zeros(count, np.int64)
    for column in columns:
        if column.min() != column.max():
            values, numbers = np.unique(column, return_inverse=True)
            codes = np.unique(codes * len(values) + numbers, return_inverse=True)[1]
    return np.unique(codes, return_index=True)[1], codes


def choose_bindings(call: KernelCall, arch: Arch, samples: Samples, mask: Array, place: str) -> list[Binding]:
    """The bindings that cover the samples in `mask`, most specialised first. The example gets the JIT's own cubin."""
    points = np.flatnonzero(mask)
    original = call
    while True:
        splits, alignments, ones = properties(call)
        firsts, codes = _classes([samples.values(split)[points] for split in splits], len(points))
        if len(firsts) <= MAX_CLASSES:
            break
        demoted = _with_one_demoted(call, samples, points)
        if demoted is None:
            raise _too_many(call, samples, points, len(firsts), place)
        call = demoted
    bindings = [bind_exactly(original, arch, samples.point(0))] if mask[0] else []
    for code in range(len(firsts)):
        members = points[codes == code]
        flags = np.array([samples.values(test)[members] != 0 for test in alignments], bool).reshape(-1, len(members))
        patterns = flags[:, _classes(list(flags), len(members))[0]].T
        patterns = patterns[np.argsort(-patterns.sum(1), kind="stable")]
        if len(patterns) > _MAX_ALIGNMENTS:
            patterns = np.stack([patterns[0], patterns.all(0)])
        always_one = {test for test in ones if samples.values(test)[members].all()}
        for pattern in patterns:
            assumed = {test for test, holds in zip(alignments, pattern, strict=True) if holds}
            bindings.append(bind(call, arch, samples.point(members[0]), assumed | always_one))
    distinct = {binding.guard: binding for binding in bindings}.values()
    return sorted(distinct, key=lambda b: -sum(leaf.aligned or leaf.type == "constexpr" for leaf in b.leaves))


def _with_one_demoted(call: KernelCall, samples: Samples, points: Array) -> KernelCall | None:
    """The call, with one constexpr made an ordinary argument: that with the most values. None if none can be."""
    # Beside a narrow or unsigned integer, a constant takes that type, and an argument keeps its own.
    has_narrow_pointer = any(re.match(r"uint|int8|int16", one.dtype) for one in leaves(call.arguments, Pointer))
    if has_narrow_pointer or re.search(r"\.(uint|int8|int16)", call.kernel.src):
        return None
    counts = {
        name: len(np.unique(samples.values(value.value)[points]))
        for name, value in call.arguments.items()
        if isinstance(value, Varying) and value.constexpr and value.type is int and may_be_demoted(call.kernel, name)
    }
    if not counts:
        return None
    name = max(counts, key=counts.__getitem__)
    return replace(call, arguments=call.arguments | {name: replace(call.arguments[name], constexpr=False)})


def _too_many(call: KernelCall, samples: Samples, points: Array, count: int, place: str) -> TooManyVariants:
    worst = max(properties(call)[0], key=lambda split: len(np.unique(samples.values(split)[points])))
    names = [name for name, value in {**call.arguments, **call.options}.items() if getattr(value, "value", 0) == worst]
    symbol = max((s for s in samples.symbols if s.name in worst.symbols), key=lambda s: s.high - s.low)
    error = TooManyVariants(
        f"Kernel {call.name!r}, launched at {place}, needs {count} variants, which are compiled one by one, "
        f"and the limit is {MAX_CLASSES}: its constexpr {', '.join(names) or 'argument'} is {worst}.",
        f"Narrow the axis {symbol.name!r} (now {symbol.low}..{symbol.high}) or leave it out of dynamic_shapes, "
        "or make that constexpr a plain argument.",
    )
    error.symbol = symbol.name
    return error
