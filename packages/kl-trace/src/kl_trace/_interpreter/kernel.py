"""Runs a launch in Triton's interpreter, from the bytes that the plugin packed for the driver."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kl_core import RunError, holding_ctrl_c
from kl_trace._compat import interpreter, sanitizer
from kl_trace._compat.patches import WORLD
from kl_trace._compat.triton_api import JITCallable, JITFunction, mangle_type
from kl_trace._ir.dependencies import content_key, dependencies
from kl_trace._kernels.recipe import find_function, make_tuple, read_constant
from kl_trace._kernels.source import generated_source

TENSOR_MAP = struct.Struct("<Qi5Q5Q5I")
"""What the reference driver puts in a tensor map: address, rank, then shape, byte strides and box, innermost first."""


class InterpretedKernel:
    """The kernel behind one cubin. It refuses a launch that breaks what that cubin assumes."""

    def __init__(self, recipe: str) -> None:
        parsed = json.loads(recipe)
        self._kernel = find_function(parsed["kernel"])
        self._arguments = parsed["arguments"]
        # All functions are rewritten at once, so that they keep their present globals and helpers, as the cubin does.
        with WORLD:
            for function in dependencies(self._kernel)[1]:
                if isinstance(function, JITFunction):
                    self._interpreted(function)

    @functools.cached_property
    def _rewritten(self) -> dict[Any, Callable[..., Any]]:
        """The interpreted form of each function. It is made on first use, since a subclass has its own `__init__`."""
        return {}

    def _interpreted(self, function: JITCallable) -> Callable[..., Any]:
        if function.fn not in self._rewritten:
            self._rewritten[function.fn] = interpreter.rewrite(function.fn, content_key(function))
        return self._rewritten[function.fn]

    def launch(self, grid: Sequence[int], params: int, buffers: Sequence[range] | None = None) -> None:
        """Run each program of `grid`. `params` is the address of the array of pointers that `cuLaunchKernelEx` takes.

        Given the addresses of the launch's `buffers`, it checks each access and integer of a generated kernel.
        """
        if self._kernel.is_gluon():
            raise RunError(
                f"{self._kernel.__name__!r} is a Gluon kernel, which Triton's interpreter cannot run.",
                "Run it on a GPU, with the onnx or the tensorrt backend.",
            )
        # Ctrl-C may end a program, but not the patching and unpatching of Triton around it.
        with holding_ctrl_c() as ctrl_c, interpreter.interpreting(self._interpreted), contextlib.ExitStack() as stack:
            places = ctypes.cast(params, ctypes.POINTER(ctypes.c_uint64))
            arguments = {name: self._argument(name, entry, places) for name, entry in self._arguments.items()}
            if buffers is not None and generated_source(self._kernel):
                stack.enter_context(sanitizer.sanitizing())
                for argument in arguments.values():
                    sanitizer.confine(argument, buffers)
            try:
                program = functools.partial(self._interpreted(self._kernel), **arguments)
                for _ in interpreter.programs(grid):
                    ctrl_c.letting_through(program)
            except sanitizer.Violation as violation:
                raise RunError(
                    f"In the generated kernel {self._kernel.__name__!r}, {violation}.",
                    "This is a fault in kernel-lens. Please report it with the model.",
                ) from None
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
            is_constexpr = self._kernel.params[self._kernel.arg_names.index(name)].is_constexpr
            if type(value) is int and value == 1 and not is_constexpr:  # Triton has specialised an integer of 1.
                return interpreter.scalar(value, "i32")
            return value
        if "block_shape" in entry:
            return self._descriptor(name, entry, places)
        tensor = interpreter.load(places[entry["param"]], entry["type"])
        self._require(not entry["aligned"] or interpreter.integer_of(tensor) % 16 == 0, name, "divisibility by 16")
        return tensor

    def _descriptor(self, name: str, entry: dict[str, Any], places: Any) -> Any:
        """Rebuild a tensor descriptor from its parameters: first an address or a tensor map, last shape and strides."""
        first = entry["param"]
        rank = len(entry["block_shape"])
        tail = first + entry["count"] - 2 * rank
        shape = [interpreter.load(places[tail + axis], "i32") for axis in range(rank)]
        strides = [interpreter.load(places[tail + rank + axis], "i64") for axis in range(rank)]
        element = getattr(torch, entry["element"])
        address = ctypes.c_uint64.from_address(places[first]).value
        if entry["mapped"]:
            _, _, *encoded = TENSOR_MAP.unpack(ctypes.string_at(places[first], TENSOR_MAP.size))
            sizes = [interpreter.integer_of(size) for size in reversed(shape)]
            steps = [interpreter.integer_of(stride) * element.itemsize for stride in reversed(strides[:-1])]
            self._require(encoded[:rank] == sizes and encoded[5 : 4 + rank] == steps, name, "the tensor map")
        self._require(address % 16 == 0, name, "alignment")
        base = interpreter.scalar(address, mangle_type(torch.empty(0, dtype=element)))
        return interpreter.descriptor(base, shape, strides[:-1], entry["block_shape"], entry["padding"])
