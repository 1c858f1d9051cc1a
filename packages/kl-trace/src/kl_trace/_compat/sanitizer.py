"""Has Triton's interpreter check a generated kernel's accesses and integers.

A GPU reads past a buffer, wraps an integer that overflows, and divides a negative integer wrongly, all in silence. The
interpreter does the first two just as silently, and gets the division right, which hides the fault. Here each of the
three is a `Violation`.

A lane that a mask hides may compute anything. So a bad integer only marks its lane, and the mark follows the lane
through the arithmetic. The violation is an access or a stored value that depends on a marked lane.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kl_trace._compat.patches import Patches, PatchTarget
from kl_trace._compat.triton_api import tl
from kl_trace._compat.versions import TRITON

with TRITON.required():
    from triton.runtime.interpreter import TensorDescHandle, interpreter_builder, interpreter_semantic
    from triton.runtime.interpreter import TensorHandle as Handle

Lanes = np.ndarray[Any, Any]

# The keys in a value's `attr`: its marked lanes, and the addresses of the buffer that a pointer came from.
_MARKED = "kernel_lens.marked"
_BUFFER = "kernel_lens.buffer"
_ELEMENTWISE = ("binary_op", "ternary_op", "unary_op", "cast_impl", "create_bitcast", "create_idiv", "create_addptr")
_RESHAPING = ("create_broadcast", "create_expand_dims", "create_splat", "create_trans")
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}


class Violation(Exception):
    """A bad access or a bad integer in a generated kernel. The message says which."""


def confine(argument: Any, buffers: Sequence[range]) -> None:
    """Let a pointer or a tensor descriptor reach only the one of `buffers` that it points into."""
    handle = getattr(argument, "handle", None)
    handle = getattr(handle, "base", handle)
    if isinstance(handle, Handle) and handle.dtype.is_ptr():
        address = int(handle.data.item())
        found = (buffer for buffer in buffers if address in buffer or address == buffer.start)
        # Only the fault word lies in no buffer. It is one int64.
        handle.attr[_BUFFER] = max(found, key=len, default=range(address, address + 8))


@contextlib.contextmanager
def sanitizing() -> Iterator[None]:
    """Inside `interpreting`, raise a `Violation` for what a generated kernel must never do."""
    builder = interpreter_builder
    with Patches() as patches:
        for name in _ELEMENTWISE:
            patches.wrap(PatchTarget(builder, name), _elementwise)
        for name in _RESHAPING:
            patches.wrap(PatchTarget(builder, name), _reshaping)
        for name, exact in _ARITHMETIC.items():
            patches.wrap(PatchTarget(type(interpreter_semantic), name), functools.partial(_arithmetic, exact))
        for name in ("create_sdiv", "create_srem"):
            patches.wrap(PatchTarget(builder, name), _signed_division)
        patches.wrap(PatchTarget(builder, "create_and"), _conjunction)
        patches.wrap(PatchTarget(builder, "create_select"), _selection)
        patches.wrap(PatchTarget(builder, "create_masked_load"), _load)
        patches.wrap(PatchTarget(builder, "create_masked_store"), _store)
        patches.wrap(PatchTarget(builder, "create_atomic_rmw"), _atomic)
        patches.wrap(PatchTarget(TensorDescHandle, "materialize_pointers"), _descriptor_pointers)
        for name in ("sum", "max", "min"):
            patches.wrap(PatchTarget(tl, name), _reduction)
        yield


def _marked(handle: Any) -> Any:
    return getattr(handle, "attr", {}).get(_MARKED, np.False_)  # The mask of a TMA block is a bare array.


def _mark(handle: Any, lanes: Any) -> None:
    handle.attr.pop(_MARKED, None)
    if np.any(lanes):
        handle.attr[_MARKED] = np.broadcast_to(lanes, handle.data.shape)


def _elementwise(original: Callable[..., Any], *args: Any) -> Any:
    result = original(*args)
    for operand in args:
        if isinstance(operand, Handle) and operand.attr:
            if _MARKED in operand.attr:
                _mark(result, _marked(result) | _marked(operand))
            if _BUFFER in operand.attr and result.dtype.is_ptr():
                result.attr[_BUFFER] = operand.attr[_BUFFER]
    return result


def _reshaping(original: Callable[..., Any], *args: Any) -> Any:
    result = original(*args)
    operand = next(arg for arg in args if isinstance(arg, Handle))
    if _MARKED in operand.attr:
        lanes = Handle(_marked(operand), tl.int1)
        _mark(result, original(*(lanes if arg is operand else arg for arg in args)).data)
    if _BUFFER in operand.attr:
        result.attr[_BUFFER] = operand.attr[_BUFFER]
    return result


def _arithmetic(
    exact: Callable[..., Lanes],
    original: Callable[..., Any],
    semantic: Any,
    left: Any,
    right: Any,
    sanitize_overflow: bool,
) -> Any:
    """Do the arithmetic, and mark the lanes that wrap at 32 bits.

    Where the model's own integers may wrap, the kernel says `sanitize_overflow=False`.
    """
    result = original(semantic, left, right, sanitize_overflow)
    if sanitize_overflow and result.handle.data.dtype == np.int32:
        numbers = (operand.handle.data if isinstance(operand, tl.tensor) else operand for operand in (left, right))
        wrapped = exact(*numbers, dtype=np.int64) != result.handle.data
        _mark(result.handle, _marked(result.handle) | wrapped)
    return result


def _signed_division(original: Callable[..., Any], dividend: Any, divisor: Any) -> Any:
    result = original(dividend, divisor)
    _mark(result, _marked(result) | (dividend.data < 0))
    return result


def _conjunction(original: Callable[..., Any], left: Any, right: Any) -> Any:
    """Compute `left & right`. In a lane where one operand is false and unmarked, the other's mark does not count."""
    result = original(left, right)
    if _MARKED in result.attr and result.data.dtype == np.bool_:
        _mark(result, _marked(result) & (left.data | _marked(left)) & (right.data | _marked(right)))
    return result


def _selection(original: Callable[..., Any], test: Any, yes: Any, no: Any) -> Any:
    result = original(test, yes, no)
    if _MARKED in result.attr:
        _mark(result, _marked(test) | np.where(test.data, _marked(yes), _marked(no)))
    return result


def _reduction(original: Callable[..., Any], block: Any, axis: int | None = None, **options: Any) -> Any:
    result = original(block, axis, **options)
    if _MARKED in block.handle.attr:
        _mark(result.handle, _marked(block.handle).any(axis, keepdims=options.get("keep_dims", False)))
    return result


def _descriptor_pointers(original: Callable[..., Any], descriptor: Any, offsets: Any) -> Any:
    pointers, mask = original(descriptor, offsets)
    pointers.attr[_BUFFER] = descriptor.base.attr[_BUFFER]
    return pointers, mask


def _check(access: str, pointers: Any, mask: Any, stored: Any = None) -> None:
    """Raise a `Violation` if an access depends on a marked lane, or leaves the buffer that its pointers came from."""
    doubtful = _marked(pointers) if stored is None else _marked(pointers) | _marked(stored)
    if np.any(_marked(mask) | (doubtful & np.asarray(mask.data))):
        raise Violation(f"a {access} depends on an integer that overflowed 32 bits, or on a division of a negative one")
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if not addresses.size:
        return
    buffer = pointers.attr.get(_BUFFER)
    if buffer is None:
        raise Violation(f"a {access} goes through a pointer that comes from none of its buffers")
    itemsize = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    for address in (int(addresses.min()), int(addresses.max())):
        if address not in buffer or address + itemsize - 1 not in buffer:
            element = (address - buffer.start) // itemsize
            raise Violation(f"a {access} reaches element {element} of a buffer of {len(buffer) // itemsize}")


def _load(original: Callable[..., Any], pointers: Any, mask: Any, *args: Any, **options: Any) -> Any:
    _check("load", pointers, mask)
    return original(pointers, mask, *args, **options)


def _store(original: Callable[..., Any], pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
    _check("store", pointers, mask, value)
    return original(pointers, value, mask, *args)


def _atomic(original: Callable[..., Any], op: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
    _check("store", pointers, mask, value)
    return original(op, pointers, value, mask, *args)
