"""Runs a bundle's graph on host memory. `HostRunner` adds the checks, the state and the nesting of results."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from kl_core import (
    DTYPES,
    GRAPH,
    ONNX_DOMAIN,
    Bundle,
    KernelArguments,
    KernelLensError,
    KernelSpec,
    Param,
    RunError,
    Shape,
    kernel_file,
    shape_at,
)
from kl_trace import InterpretedKernel

Array = np.ndarray[Any, Any]


def launch(bundle: Bundle, spec: KernelSpec, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """One custom node: read the sizes, make the buffers, choose the variant, pack its parameters."""
    given = [None if buffer.reads is None else inputs[buffer.reads] for buffer in spec.buffers]
    shapes = [() if array is None else array.shape for array in given]
    sizes = {source.symbol: source.read(shapes) for source in spec.sources}
    # Copies are dense and aligned, and leave the node's inputs as they are.
    buffers = [
        np.zeros(shape_at(buffer.shape, sizes), DTYPES[buffer.dtype].numpy()) if array is None else array.copy()
        for buffer, array in zip(spec.buffers, given, strict=True)
    ]
    variant = spec.select(bundle.manifest.archs[0], sizes)
    if variant is None:
        raise RunError(f"Kernel {spec.name!r} has no variant for {sizes}.", "Compile with them as the example.")
    arguments = KernelArguments([pack(param, param.value.evaluate(sizes), buffers) for param in variant.params])
    kernel = InterpretedKernel(bundle.file(kernel_file(variant.binary.digest, "json")).read_text())
    kernel.launch(shape_at(variant.grid, sizes), arguments.address)
    return tuple(buffers[spec.buffers.index(buffer)] for buffer in spec.outputs)


def pack(param: Param, value: int | float, buffers: Sequence[Array]) -> bytes:
    if param.kind == "pointer":
        return struct.pack("<Q", 0 if param.buffer is None else buffers[param.buffer].ctypes.data + value)
    if param.type == "bf16":
        return struct.pack("<f", value)[2:]
    return struct.pack({"fp16": "<e", "fp32": "<f", "fp64": "<d"}.get(param.type, "<q"), value)


def operator_for(bundle: Bundle, spec: KernelSpec) -> type[OpRun]:
    """The evaluator finds an operator by its class's name."""
    members = {"op_domain": ONNX_DOMAIN, "_run": lambda _, *inputs: launch(bundle, spec, inputs)}
    return type(spec.op_type, (OpRun,), members)


class GraphExecutor:
    alignment = 1
    aliases = False
    not_capturable: str | None = None

    def __init__(self, bundle: Bundle) -> None:
        self.signature = bundle.manifest.signature
        operators = [operator_for(bundle, spec) for spec in bundle.manifest.kernels]
        model = onnx.load(bundle.file(GRAPH), load_external_data=False)
        onnx.load_external_data_for_model(model, str(bundle.path))  # All graphs of a model share the weights there.
        self.evaluator = ReferenceEvaluator(model, new_ops=operators)

    def prepare(self, shapes: Sequence[Shape]) -> Step:
        return Step(self, shapes)

    def close(self) -> None:
        """It holds only Python objects."""


@dataclass
class Step:
    executor: GraphExecutor
    shapes: Sequence[Shape]

    def enqueue(self, addresses: Sequence[int]) -> None:
        inputs, outputs = self.executor.signature.graph_inputs, self.executor.signature.graph_outputs
        arrays = {
            tensor.name: view(address, shape, tensor.dtype)
            for tensor, address, shape in zip((*inputs, *outputs), addresses, self.shapes, strict=True)
        }
        try:
            results = self.executor.evaluator.run(None, {tensor.name: arrays[tensor.name] for tensor in inputs})
        except KernelLensError:
            raise
        except Exception as error:
            raise RunError(f"ONNX's evaluator failed: {error!r}.", 'Use backends="reference".') from error
        for tensor, result in zip(outputs, results, strict=True):
            arrays[tensor.name][...] = result

    def close(self) -> None:
        """It holds only Python objects."""


def view(address: int, shape: Shape, dtype: str) -> Array:
    size = DTYPES[dtype].itemsize * int(np.prod(shape))
    memory = memoryview((ctypes.c_char * size).from_address(address))
    return np.frombuffer(memory, DTYPES[dtype].numpy()).reshape(shape)
