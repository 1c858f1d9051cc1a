"""Runs a launch in Triton's interpreter, from the bytes that the plugin packed for the driver.

This is the one module that knows the interpreter's private parts.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import importlib
import inspect
import itertools
import json
import struct
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import JITFunction
from triton.runtime import interpreter as triton_interpreter
from triton.runtime.jit import mangle_type

from kl_core import RunError
from kl_trace._compat.patches import WORLD, Patches
from kl_trace._ir.dependencies import content_key, dependencies
from kl_trace._kernels.recipe import find_function, make_tuple, read_constant

TENSOR_MAP = struct.Struct("<Qi5Q5Q5I")
"""What the reference driver puts in a tensor map: address, rank, then shape, byte strides and box, innermost first."""

# The interpreter keeps these as integers, and would do integer arithmetic on them.
_NARROW = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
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

Handle: Any = triton_interpreter.TensorHandle


class InterpretedKernel:
    """The kernel behind one cubin. It refuses a launch that breaks what that cubin assumes."""

    def __init__(self, recipe: str) -> None:
        parsed = json.loads(recipe)
        self._kernel, self._arguments = find_function(parsed["kernel"]), parsed["arguments"]
        # Like the cubin, it keeps the globals and the helpers that the kernel has now.
        with WORLD:
            for function in dependencies(self._kernel)[1]:
                if isinstance(function, JITFunction):
                    self._interpreted(function)

    @functools.cached_property
    def _rewritten(self) -> dict[Any, Callable[..., Any]]:
        return {}

    def _interpreted(self, function: Any) -> Callable[..., Any]:
        if function.fn not in self._rewritten:
            self._rewritten[function.fn] = _rewrite(function.fn, content_key(function))
        return self._rewritten[function.fn]

    def launch(self, grid: Sequence[int], params: int) -> None:
        """`params` is the address of the array of pointers that `cuLaunchKernelEx` takes."""
        builder = triton_interpreter.interpreter_builder
        _finish_imports()
        with WORLD, Patches() as patches, np.errstate(all="ignore"):
            patches.callback(triton_interpreter._patch_lang(_ANCHOR).restore)
            patches.wrap(JITFunction, "__call__", lambda _, function, *a, **k: self._interpreted(function)(*a, **k))
            _patch_narrow_floats(patches, builder)
            # It would repeat each integer operation in 64 bits, for an assertion that only debug mode makes.
            patches.set(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
            for module, name in itertools.product(_LIBDEVICES, _MATH):
                patches.set(module, name, functools.partial(_math, name))
            for name in ("gdc_wait", "gdc_launch_dependents"):  # Launches here never overlap.
                patches.set(tl.extra.cuda, name, lambda: None)
            patches.wrap(tl, "range", lambda original, *a, **k: map(_Counter, original(*a, **k)))
            patches.set(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))  # For numpy 2.4.
            places = ctypes.cast(params, ctypes.POINTER(ctypes.c_uint64))
            arguments = {name: self._argument(name, entry, places) for name, entry in self._arguments.items()}
            builder.set_grid_dim(*grid)
            for index in itertools.product(*map(range, grid)):
                builder.set_grid_idx(*index)
                try:
                    self._interpreted(self._kernel)(**arguments)
                except Exception as error:
                    raise RunError(
                        f"Triton's interpreter failed in kernel {self._kernel.__name__!r}: {error!r}.",
                        "It lacks inline assembly and the rarer libdevice calls. Run such a kernel on a GPU.",
                    ) from error

    def _require(self, holds: bool, name: str, what: str) -> None:
        if not holds:
            raise RunError(
                f"Kernel {self._kernel.__name__!r} was launched with a cubin that assumes {what} of {name}, wrongly.",
                "This is a fault in kernel-lens. Please report it with the model.",
            )

    def _argument(self, name: str, entry: dict[str, Any], places: Any) -> Any:
        if "tuple" in entry:
            return make_tuple(entry, [self._argument(name, item, places) for item in entry["tuple"]])
        if "param" not in entry:
            value = read_constant(entry)
            declared = self._kernel.params[self._kernel.arg_names.index(name)].is_constexpr
            return _scalar(value, "i32") if type(value) is int and value == 1 and not declared else value
        if "block_shape" in entry:
            return self._descriptor(name, entry, places)
        tensor = _load(places[entry["param"]], entry["type"])
        self._require(not entry["aligned"] or int(tensor.handle.data[0]) % 16 == 0, name, "divisibility by 16")
        return tensor

    def _descriptor(self, name: str, entry: dict[str, Any], places: Any) -> Any:
        first, rank = entry["param"], len(entry["block_shape"])
        tail = first + entry["count"] - 2 * rank
        shape = [_load(places[tail + axis], "i32") for axis in range(rank)]
        strides = [_load(places[tail + rank + axis], "i64") for axis in range(rank)]
        element = getattr(torch, entry["element"])
        address = ctypes.c_uint64.from_address(places[first]).value
        if entry["mapped"]:
            _, _, *encoded = TENSOR_MAP.unpack(ctypes.string_at(places[first], TENSOR_MAP.size))
            sizes = [int(size.handle.data[0]) for size in reversed(shape)]
            steps = [int(stride.handle.data[0]) * element.itemsize for stride in reversed(strides[:-1])]
            self._require(encoded[:rank] == sizes and encoded[5 : 4 + rank] == steps, name, "the tensor map")
        self._require(address % 16 == 0, name, "alignment")
        return triton_interpreter.interpreter_semantic.make_tensor_descriptor(
            base=_scalar(address, mangle_type(torch.empty(0, dtype=element))),
            shape=shape,
            strides=[*strides[:-1], tl.constexpr(1)],
            block_shape=[tl.constexpr(size) for size in entry["block_shape"]],
            padding_option=entry["padding"],
        )


@functools.cache
def _finish_imports() -> None:
    """Triton imports its code generator and Gluon on first use, and they keep what `triton.language` holds then.

    That must not happen while the interpreter's functions are in it.
    """
    importlib.import_module("triton.compiler.code_generator")
    importlib.import_module("triton.experimental.gluon.language")
    mangle_type(torch.empty(0))


def _scalar(value: Any, kind: str) -> Any:
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(Handle(np.array([value], triton_interpreter._get_np_dtype(dtype)), dtype), dtype)


def _load(address: int, kind: str) -> Any:
    stored = triton_interpreter._get_np_dtype(tl.str_to_ty(kind, None))
    return _scalar(np.frombuffer(ctypes.string_at(address, stored.itemsize), stored)[0], kind)


class _Counter(int):
    """A loop's variable. The interpreter gives a plain int, where compiled code has a tensor that can be cast."""

    def to(self, dtype: Any) -> Any:
        return triton_interpreter.interpreter_semantic.to_tensor(int(self)).to(dtype)


def _counting(*bounds: Any) -> Iterator[_Counter]:
    return map(_Counter, range(*bounds))


@functools.lru_cache(1024)
def _rewrite(function: Any, content: str) -> Callable[..., Any]:
    """The rewriter adds names to a function's globals, so it gets a copy. `content` tells when that is stale."""
    scope = {"range": _counting, **function.__globals__}
    scope.update(zip(function.__code__.co_freevars, (c.cell_contents for c in function.__closure__ or ()), strict=True))
    for name, value in scope.items():
        if inspect.isfunction(value) and value.__module__.endswith(".libdevice") and value.__name__ in _MATH:
            scope[name] = functools.partial(_math, value.__name__)
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    return triton_interpreter.FunctionRewriter(copy).rewrite_ast()  # type: ignore[no-any-return]


def _math(name: str, *operands: Any) -> Any:
    """A libdevice function, which the interpreter itself lacks."""
    tensors = [triton_interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
    if len(tensors) == 2:
        tensors = triton_interpreter.interpreter_semantic.broadcast_impl_value(*tensors)
    first = tensors[0]
    result = _MATH[name](*(torch.from_numpy(np.array(tensor.handle.data)) for tensor in tensors))
    return tl.tensor(Handle(result.numpy().astype(first.handle.data.dtype), first.handle.dtype), first.type)


def _widen(handle: Any) -> Any:
    narrow = _NARROW.get(getattr(handle.dtype.scalar, "name", "")) if isinstance(handle, Handle) else None
    return handle if narrow is None else Handle(handle.data.view(narrow).astype(np.float32), tl.float32)


def _narrow(handle: Any, dtype: Any) -> Any:
    narrow = _NARROW.get(getattr(dtype, "name", ""))
    if narrow is None or handle.data.dtype.kind != "f":
        return handle
    data = handle.data
    if dtype.primitive_bitwidth == 8:  # The GPU's conversion saturates.
        data = data.clip(float(ml_dtypes.finfo(narrow).min), float(ml_dtypes.finfo(narrow).max))
    return Handle(np.asarray(data).astype(narrow).view(triton_interpreter._get_np_dtype(dtype)), dtype)


def _patch_narrow_floats(patches: Patches, builder: Any) -> None:
    def arithmetic(original: Any, *args: Any) -> Any:
        last = [arg for arg in args if isinstance(arg, Handle)][-1]
        result = original(*map(_widen, args))
        # It labels the result of a test with its operands' type.
        return Handle(result.data, tl.int1) if result.data.dtype == np.bool_ else _narrow(result, last.dtype.scalar)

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

    patches.wrap(builder, "create_atomic_rmw", atomic)
    plain_cast = builder.cast_impl
    for name in ("binary_op", "unary_op", "ternary_op", "create_dot", "create_fma"):
        patches.wrap(builder, name, arithmetic)
    for name in ("cast_impl", "create_fp_to_fp"):
        patches.wrap(builder, name, convert)
    patches.set(
        builder, "get_bf16", lambda value: _narrow(Handle(np.array([value], np.float32), tl.float32), tl.bfloat16)
    )
    patches.wrap(triton_interpreter.ReduceScanOpInterface, "apply", reduce)
