"""Checks of assertions, and of the indices that may be out of range. A check reports to the host's fault word.

A check of indices is a loop of its own over the index tensor. If it were part of the gather's value, it would also see
the lanes that a mask hides.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from kl_core import FAULT_CHECK_BITS, FAULT_INDEX_LIMIT, TraceError
from kl_trace._generate.index import ZERO, loops, of
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import Element, LoopProgram
from kl_trace._generate.steps import BoundsCheck
from kl_trace._generate.stores import Store
from kl_trace._generate.values import FAULT_WORD, TensorBuffer, Value, all_of, constant, inside, load, scalar
from kl_trace._ir.indices import unproved_indices, with_index
from kl_trace._ir.operators import IndexUse
from kl_trace._ir.tape import Operation, Ref, new_tensor, whole
from kl_trace._sizes.arithmetic import at_most, plain
from kl_trace._sizes.symbols import Size


def check_indices(p: LoopProgram, event: Operation) -> Operation:
    """Add the checks that `event` needs. Returns the event, which may now read copies that the checks write."""
    for use in unproved_indices(event):
        distinct = _without_broadcast(use.ref)
        buffer = p.buffer(distinct.storage)
        key = (buffer, p.version(buffer), _elements(distinct), plain(use.size), use.wraps, use.ignored)
        if key not in p.checked:
            p.checked[key] = _check(p, event, use, distinct)
        copy = p.checked[key]
        if copy is not None:
            moving = iter(copy.strides)
            strides = tuple(0 if size == 1 else next(moving) for size in distinct.sizes)
            named = with_index(event.arguments, use, replace(copy, sizes=use.ref.sizes, strides=strides))
            args = tuple(named.values())[: len(event.args)]
            event = replace(event, args=args, kwargs={name: named[name] for name in event.kwargs})
    return event


def check_assertion(p: LoopProgram, event: Operation) -> None:
    """Add the check of a `torch._assert_async`."""
    holds = p.view(event.args[0]).at([ZERO])
    number = p.check_number(f"The assertion at {event.origin} failed.")
    stores = [report(constant(0, torch.int64), ~holds, number)]
    if p.position in p.copying_checks:
        p.tokens.append(TensorBuffer(torch.int32, (1,), keeps_order=True))
        stores.insert(0, Store(p.tokens[-1], (ZERO,), constant(0, torch.int32)))
    p.steps.append(BoundsCheck(tuple(stores), (), {("check", event.origin): None}, p.position))
    _note_failure(p, (), lambda _: ~holds)


def anchor_assertions(p: LoopProgram, results: Sequence[Ref], updated: Sequence[int]) -> list[Ref]:
    """Make something visible depend on the assertions that have a kernel to themselves. Returns the new results.

    A runtime drops a launch that no output needs. So each such kernel writes a token, which is always 0. A last kernel
    reads the tokens, and stores to a result, or to one of the `updated` storages, only where a token is not 0. That
    store never happens, but the runtime cannot know it, and so keeps the assertions.
    """
    results = list(results)
    if not p.tokens:
        return results
    for at, ref in enumerate([*results, *(whole(p.storages, storage) for storage in updated)]):
        if 0 in ref.sizes:
            continue
        storage = p.storages[ref.storage]
        if at < len(results) and (storage.kind in ("input", "constant") or storage.dtype != ref.dtype):
            results[at] = new_tensor(p.storages, ref.dtype, ref.sizes)
            p.assign(results[at], p.view(ref).at)
            ref = results[at]
        _write_if_a_token_is_set(p, ref)
        return results
    raise TraceError(
        "The model has an assertion, but no result that could wait for it: each is empty.",
        "Return one more tensor, or take the assertion out.",
    )


def _write_if_a_token_is_set(p: LoopProgram, ref: Ref) -> None:
    view = p.view(ref)
    is_set = functools.reduce(Value.__or__, (load(token, [ZERO]).ne(0) for token in p.tokens))
    mask = all_of([is_set, *(inside(ZERO, size) for size in view.sizes)])
    p.update(view, (), lambda _: ([ZERO] * view.rank, constant(0, ref.dtype), mask))


def _without_broadcast(ref: Ref) -> Ref:
    """`ref` with a size of 1 on each broadcast axis, so that each index is checked once."""
    axes = zip(ref.sizes, ref.strides, strict=True)
    return replace(ref, sizes=tuple(1 if stride == 0 and at_most(1, size) else size for size, stride in axes))


def _elements(ref: Ref) -> Ref:
    """`ref` without its axes of size 1."""
    axes = [axis for axis, size in enumerate(ref.sizes) if size != 1]
    return replace(ref, sizes=tuple(ref.sizes[a] for a in axes), strides=tuple(ref.strides[a] for a in axes))


def _check(p: LoopProgram, event: Operation, use: IndexUse, distinct: Ref) -> Ref | None:
    """Add the check of one tensor of indices. Returns the copy of them that the check writes, if it must write one."""
    ref = _elements(distinct)
    axes = loops(ref.sizes)
    at = tuple(map(of, axes))
    index = p.view(ref).at(at)
    operator = event.op.overloadpacket.__name__.strip("_").removesuffix("_only").removesuffix("_forward")
    text = f"{operator} at {event.origin}, on an axis of size {p.target.expr(use.size)}"
    number = p.check_number(text)
    stores = [report(index.to(torch.int64), _is_invalid(index, use), number)]
    copy = None
    if p.position in p.copying_checks:
        copy = new_tensor(p.storages, ref.dtype, ref.sizes)
        p.current[copy.storage] = TensorBuffer(ref.dtype, tuple(map(plain, ref.sizes)), keeps_order=True)
        stores.insert(0, Store(p.current[copy.storage], at, index))
    p.steps.append(BoundsCheck(tuple(stores), axes, {("check", event.origin): None}, p.position))
    _note_failure(p, ref.sizes, lambda at: _is_invalid(p.view(ref).at(at), use))
    return copy


def _note_failure(p: LoopProgram, sizes: Sequence[Size], fails: Element) -> None:
    """Add a check to `p.failed`. That is computed only if a write to the state or to an input follows."""
    p.operator = "check"
    earlier = p.failed
    found = p.fold(Fold.MAX, [], sizes, lambda _, at: fails(at).to(torch.int32))
    if earlier is None:
        p.failed = found
    else:
        p.failed = p.define([], lambda _: found.at([]).apply(Op.MAXIMUM, earlier.at([])))


def _is_invalid(index: Value, use: IndexUse) -> Value:
    index = index.to(torch.int64)
    invalid = (index < scalar(plain(use.least), torch.int64)) | (index >= scalar(plain(use.size), torch.int64))
    if use.ignored is not None:
        invalid &= index.ne(use.ignored)
    return invalid


def report(index: Value, invalid: Value, number: int) -> Store:
    """The store that reports the int64 `index` as a failure of check `number`, wherever it is `invalid`."""
    clamped = index.apply(Op.MAXIMUM, -FAULT_INDEX_LIMIT).apply(Op.MINIMUM, FAULT_INDEX_LIMIT)
    return Store(FAULT_WORD, (), clamped * (1 << FAULT_CHECK_BITS) + (1 + number), invalid)
