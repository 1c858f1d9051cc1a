"""Triton's interpreter, with what it lacks or gets wrong patched: narrow floats, libdevice and loop variables."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import importlib
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from kl_trace._compat.patches import WORLD, Patches, PatchTarget
from kl_trace._compat.triton_api import JITFunction, mangle_type, tl
from kl_trace._compat.versions import TRITON

with TRITON.required():
    from triton.language.extra import libdevice
    from triton.language.extra.cuda import libdevice as cuda_libdevice
    from triton.runtime.interpreter import (
        FunctionRewriter,
        ReduceScanOpInterface,
        _get_np_dtype,
        _patch_lang,
        interpreter_builder,
        interpreter_semantic,
    )
    from triton.runtime.interpreter import TensorHandle as Handle

# The narrow floats. The interpreter stores them as integers, and would do integer arithmetic on them.
_NARROW = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
# Stands in for a kernel in `_patch_lang`, which patches the modules that it finds among a kernel's globals.
_ANCHOR = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
_LIBDEVICES = (libdevice, cuda_libdevice)
_SAME_IN_TORCH = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot "
    "lgamma log log10 log1p log2 nextafter pow rsqrt sin sinh sqrt tan tanh trunc"
)
_MATH: dict[str, Any] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH.split()},
    **{f"fast_{name}f": getattr(torch, name) for name in ("cos", "divide", "exp", "log", "log2", "pow", "sin")},
    "erfcx": torch.special.erfcx,
    "rint": torch.round,
}

PICK_BITS_PTX = "{ .reg .b32 turned; shf.r.wrap.b32 turned, $1, $1, $2; lop3.b32 $0, turned, $3, $4, 0x6a; }"
"""The one piece of assembly in generated kernels. It unpacks two int16 at once, where Triton would take each alone.

The two are rotated to the right as one word. So a block must have one shift, and the mask must drop the bits
that come from the other.
"""


@contextlib.contextmanager
def interpreting(rewritten: Callable[[JITFunction], Callable[..., Any]]) -> Iterator[None]:
    """Make `triton.language` compute with numpy, and a kernel's helpers run in their `rewritten` form.

    Enter it inside `holding_ctrl_c`, or an interrupt may leave Triton patched.
    """
    builder = interpreter_builder
    _finish_imports()
    with WORLD, Patches() as patches, np.errstate(all="ignore"):
        patches.callback(_patch_lang(_ANCHOR).restore)
        patches.wrap(PatchTarget(JITFunction, "__call__"), lambda _, function, *a, **k: rewritten(function)(*a, **k))
        patches.set(PatchTarget(builder, "create_fma"), _fma)
        patches.wrap(PatchTarget(tl, "inline_asm_elementwise"), _assembly)
        _patch_narrow_floats(patches, builder)
        # The interpreter would repeat each integer operation in 64 bits, for an assertion that only debug mode makes.
        patches.set(PatchTarget(builder, "options"), dataclasses.replace(builder.options, sanitize_overflow=False))
        for module, name in itertools.product(_LIBDEVICES, _MATH):
            patches.set(PatchTarget(module, name), functools.partial(_math, name))
        for name in ("gdc_wait", "gdc_launch_dependents"):  # Launches here never overlap.
            patches.set(PatchTarget(tl.extra.cuda, name), lambda: None)
        patches.wrap(PatchTarget(tl, "range"), lambda original, *a, **k: map(_Counter, original(*a, **k)))
        patches.set(PatchTarget(tl.tensor, "__index__"), integer_of)  # For numpy 2.4.
        yield


def programs(grid: Sequence[int]) -> Iterator[None]:
    """Make each program of `grid` the current one in turn."""
    interpreter_builder.set_grid_dim(*grid)
    for index in itertools.product(*map(range, grid)):
        interpreter_builder.set_grid_idx(*index)
        yield


def descriptor(base: Any, shape: list[Any], strides: list[Any], block_shape: Sequence[int], padding: str) -> Any:
    """A tensor descriptor, from scalars of the interpreter. `strides` leaves out the last, which is 1."""
    return interpreter_semantic.make_tensor_descriptor(
        base=base,
        shape=shape,
        strides=[*strides, tl.constexpr(1)],
        block_shape=[tl.constexpr(size) for size in block_shape],
        padding_option=padding,
    )


def integer_of(tensor: Any) -> int:
    """The value of a scalar of the interpreter."""
    return int(tensor.handle.data.item())


@functools.cache
def _finish_imports() -> None:
    """Import now what Triton imports on first use: its code generator and Gluon.

    Those modules keep the functions that `triton.language` holds when they are imported. So they must not be imported
    while the interpreter's functions are patched into it.
    """
    importlib.import_module("triton.compiler.code_generator")
    importlib.import_module("triton.experimental.gluon.language")
    mangle_type(torch.empty(0))


def scalar(value: Any, kind: str) -> Any:
    """A scalar of the interpreter. `kind` is Triton's name of its type, such as "i32" or "*fp16"."""
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(Handle(np.array([value], _get_np_dtype(dtype)), dtype), dtype)


def load(address: int, kind: str) -> Any:
    """The scalar that lies at `address`."""
    stored = _get_np_dtype(tl.str_to_ty(kind, None))
    return scalar(np.frombuffer(ctypes.string_at(address, stored.itemsize), stored)[0], kind)


class _Counter(int):
    """A loop's variable. The interpreter gives a plain int, where compiled code has a tensor that can be cast."""

    def to(self, dtype: Any) -> Any:
        return interpreter_semantic.to_tensor(int(self)).to(dtype)


def _counting(*bounds: Any) -> Iterator[_Counter]:
    return map(_Counter, range(*bounds))


@functools.lru_cache(1024)
def rewrite(function: Any, content: str) -> Callable[..., Any]:
    """The form of a kernel's function that runs inside `interpreting`.

    Triton's rewriter adds names to a function's globals, so it gets a copy of them. `content` is there only for the
    cache's key: it changes when that copy is stale.
    """
    scope = {"range": _counting, **function.__globals__}
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    scope.update(zip(function.__code__.co_freevars, captured, strict=True))
    for name, value in scope.items():
        if inspect.isfunction(value) and value.__module__.endswith(".libdevice") and value.__name__ in _MATH:
            scope[name] = functools.partial(_math, value.__name__)
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    return FunctionRewriter(copy).rewrite_ast()  # type: ignore[no-any-return]


def _math(name: str, *operands: Any) -> Any:
    """A libdevice function, which the interpreter itself lacks."""
    tensors = [interpreter_semantic.to_tensor(operand) for operand in operands]
    if len(tensors) == 2:
        tensors = interpreter_semantic.broadcast_impl_value(*tensors)
    first = tensors[0]
    result = _MATH[name](*(torch.from_numpy(np.array(tensor.handle.data)) for tensor in tensors))
    return tl.tensor(Handle(result.numpy().astype(first.handle.data.dtype), first.handle.dtype), first.type)


def _fma(x: Any, y: Any, z: Any) -> Any:
    """A multiply-add that does not round the product of two float32 numbers, as on a GPU.

    The interpreter's own multiply-add rounds the product.
    """
    return Handle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _assembly(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `PICK_BITS_PTX`. The other half of each word is taken to be the inverse, so that a wrong mask shows."""
    if not args or getattr(args[0], "value", args[0]) != PICK_BITS_PTX:
        return original(*args, **kwargs)
    word, shift, mask, flips = args[2]
    own = word.to(tl.uint16).to(tl.uint64)
    pair = own | (own ^ 0xFFFF) << 16
    turned = (pair | pair << 32) >> (shift & 31).to(tl.uint64)
    return (turned & 0xFFFF).to(tl.int16) & mask ^ flips


def _widen(handle: Any) -> Any:
    """A narrow float as float32. Any other operand is returned as it is."""
    if not isinstance(handle, Handle):
        return handle
    narrow = _NARROW.get(getattr(handle.dtype.scalar, "name", ""))
    if narrow is None:
        return handle
    return Handle(handle.data.view(narrow).astype(np.float32), tl.float32)


def _narrow(handle: Any, dtype: Any) -> Any:
    """Round floats to `dtype`, if that is a narrow float. Otherwise `handle` is returned as it is."""
    narrow = _NARROW.get(getattr(dtype, "name", ""))
    if narrow is None or handle.data.dtype.kind != "f":
        return handle
    data = handle.data
    if dtype.primitive_bitwidth == 8:  # The GPU's conversion saturates.
        data = data.clip(float(ml_dtypes.finfo(narrow).min), float(ml_dtypes.finfo(narrow).max))
    return Handle(np.asarray(data).astype(narrow).view(_get_np_dtype(dtype)), dtype)


def _patch_narrow_floats(patches: Patches, builder: Any) -> None:
    """Have the interpreter compute on narrow floats in float32, and round each result."""

    def arithmetic(original: Any, *args: Any) -> Any:
        last = [arg for arg in args if isinstance(arg, Handle)][-1]
        result = original(*map(_widen, args))
        if result.data.dtype == np.bool_:  # The interpreter labels a comparison's result with its operands' type.
            return Handle(result.data, tl.int1)
        return _narrow(result, last.dtype.scalar)

    def convert(original: Any, source: Any, target: Any, *rounding: Any) -> Any:
        if getattr(target.scalar, "name", "") in _NARROW and "RTZ" not in str(rounding):
            return _narrow(Handle(_widen(source).data.astype(np.float32), tl.float32), target.scalar)
        wide = _widen(source)
        return original(source, target, *rounding) if wide is source else plain_cast(wide, target)

    def reduce(original: Any, reducer: Any, given: Any) -> Any:
        inputs = given if isinstance(given, (tuple, tl.tuple)) else (given,)
        if not any(tensor.dtype.name in _NARROW for tensor in inputs):
            return original(reducer, given)
        results = original(reducer, tuple(t.to(tl.float32) if t.dtype.name in _NARROW else t for t in inputs))
        if isinstance(results, tl.tensor):
            return results.to(inputs[0].dtype)
        return tuple(result.to(tensor.dtype) for result, tensor in zip(results, inputs, strict=True))

    def atomic(original: Any, op: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> Any:
        if values.dtype.scalar.name not in _NARROW or "ADD" not in str(op):
            return original(op, pointers, values, mask, *order)
        before = Handle(np.zeros_like(values.data), values.dtype)
        for at in zip(*np.nonzero(mask.data), strict=True):
            cell = ctypes.c_uint16.from_address(int(pointers.data[at]))
            before.data[at] = cell.value
            total = Handle(np.array([_widen(before).data[at] + _widen(values).data[at]]), tl.float32)
            cell.value = int(_narrow(total, values.dtype.scalar).data[0])
        return before

    patches.wrap(PatchTarget(builder, "create_atomic_rmw"), atomic)
    plain_cast = builder.cast_impl
    for name in ("binary_op", "unary_op", "ternary_op", "create_dot", "create_fma"):
        patches.wrap(PatchTarget(builder, name), arithmetic)
    for name in ("cast_impl", "create_fp_to_fp"):
        patches.wrap(PatchTarget(builder, name), convert)
    patches.set(
        PatchTarget(builder, "get_bf16"),
        lambda value: _narrow(Handle(np.array([value], np.float32), tl.float32), tl.bfloat16),
    )
    patches.wrap(PatchTarget(ReduceScanOpInterface, "apply"), reduce)
