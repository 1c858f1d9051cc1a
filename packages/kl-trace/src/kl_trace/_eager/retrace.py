"""Traces a module again and runs the tape in PyTorch. That tells a fault of the trace from one of the optimiser."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from kl_core import Manifest, Signature
from kl_trace._capture.tracer import Failed, Tracer
from kl_trace._compat.patches import WORLD
from kl_trace._compat.torch_api import without_function_modes
from kl_trace._example.example import Example
from kl_trace._example.layout import dense_copy
from kl_trace._interpreter.tape import run_tape
from kl_trace._ir.tape import Tape
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.compiler import Compiler, triton_settings
from kl_trace._kernels.source import digest
from kl_trace._sizes.declare import Axis, Declaration

_PIECE = 1 << 20


def weights_digest(tape: Tape) -> str:
    """Equal for tapes of modules with the same weights. It reads each once, where it lies."""
    states, sums = tape.states(), []
    for index, storage in enumerate(tape.storages):
        if storage.data is not None and index not in states and storage.data.numel():
            data = storage.data.reshape(-1).view(torch.uint8)
            words = data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
            # Summing the running sums makes each word's place count.
            sums += torch.stack([piece.cumsum(0, dtype=torch.int64).sum() for piece in words.split(_PIECE)]).tolist()
    return digest(repr(sums))


class Retraced(torch.nn.Module):
    """Runs what the tracer records of `module` at `sizes`. It is `identical` if the bundle has the same weights."""

    def __init__(self, module: torch.nn.Module, manifest: Manifest, arguments: Any, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.module, self._signature, self._sizes = module, manifest.signature, sizes
        example = Example(module, *arguments)
        compiler = Compiler(choose_archs(manifest.archs, example.device))
        self._tracer = Tracer(example, _declaration(manifest.signature), compiler, generates=True)
        with WORLD, triton_settings(), torch.no_grad():
            try:
                self._path = self._tracer.trace(sizes, {})
            except Failed as failure:
                raise failure.error from None
        self.identical = weights_digest(self._path.tape) == manifest.producer.get("weights")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._signature.flatten(args, kwargs)
        with without_function_modes():
            dense = list(map(dense_copy, inputs, self._tracer.declaration.orders))
            results = run_tape(self._path.tape, dense, self._sizes, self._tracer.symbols.expr)
            for index in self._signature.written_inputs:
                inputs[index].copy_(dense[index])
        return self._path.returns.build(results, inputs)


def _declaration(signature: Signature) -> Declaration:
    def axis(dim: Any) -> int | Axis:
        if not dim.symbols:
            return int(dim.integer({}))
        (name,) = dim.symbols
        return Axis(name, dim.integer({name: 1}) - dim.integer({name: 0}), dim.integer({name: 0}))

    shapes = tuple(tuple(map(axis, tensor.shape)) for tensor in signature.inputs)
    orders = tuple(tensor.order for tensor in signature.inputs)
    return Declaration(shapes, signature.domain.symbols, signature.example, frozenset(), orders)
