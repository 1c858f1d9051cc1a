"""Traces a module again and runs the tape in PyTorch. That tells a fault of the trace from one of the optimiser."""

from __future__ import annotations

import functools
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
from kl_trace._ir.operators import Goal
from kl_trace._ir.tape import Tape
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.compiler import Compiler, triton_settings
from kl_trace._kernels.source import digest
from kl_trace._onnx.aten import can_lower
from kl_trace._passes.decompose import Rehearsal
from kl_trace._sizes.declare import Axis, Declaration

_PIECE = 1 << 20


def weights_digest(tape: Tape) -> str:
    """A digest of a tape's weights, without its states. It reads each weight once, on the device that has it."""
    states = tape.states()
    sums = []
    for index, storage in enumerate(tape.storages):
        if storage.data is not None and index not in states and storage.data.numel():
            data = storage.data.reshape(-1).view(torch.uint8)
            is_whole_words = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
            words = data.view(torch.int32) if is_whole_words else data
            # Summing the running sums makes each word's place count.
            sums += torch.stack([piece.cumsum(0, dtype=torch.int64).sum() for piece in words.split(_PIECE)]).tolist()
    return digest(repr(sums))


class Retraced(torch.nn.Module):
    """A module that runs a new trace of `module` at `sizes` in PyTorch.

    `identical` says whether that trace has the same weights as the bundle.
    """

    def __init__(self, module: torch.nn.Module, manifest: Manifest, arguments: Any, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.module = module
        self._signature = manifest.signature
        self._sizes = sizes
        example = Example(module, *arguments)
        compiler = Compiler(choose_archs(manifest.archs, example.device))
        goal = Goal(generates=True, oldest_arch=min(arch.number for arch in compiler.archs), runtime_has=can_lower)
        self._tracer = Tracer(example, _declaration(manifest.signature), compiler, functools.partial(Rehearsal, goal))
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
    """The declaration of dynamic sizes that gives this signature."""

    def axis(dim: Any) -> int | Axis:
        if not dim.symbols:
            return int(dim.integer({}))
        (name,) = dim.symbols
        offset = dim.integer({name: 0})
        scale = dim.integer({name: 1}) - offset
        return Axis(name, scale, offset)

    shapes = tuple(tuple(map(axis, tensor.shape)) for tensor in signature.inputs)
    orders = tuple(tensor.order for tensor in signature.inputs)
    return Declaration(shapes, signature.domain.symbols, signature.example, frozenset(), orders)
