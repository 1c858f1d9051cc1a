"""Runs the model for real, and leaves it as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kl_trace._capture.checked_values import CheckedValues
from kl_trace._capture.python_state.frozen import frozen_module
from kl_trace._capture.python_state.snapshot import Snapshot
from kl_trace._compat.subclasses import is_wrapper
from kl_trace._example.example import Example
from kl_trace._kernels.compiler import triton_settings


@contextlib.contextmanager
def preserved(module: torch.nn.Module, tensors: Sequence[torch.Tensor] | None = None) -> Iterator[Snapshot]:
    """Let the module run for inference, and afterwards put back its attributes and the contents of `tensors`.

    By default, `tensors` are all that the module can reach, except its parameters.
    """
    with (
        torch.inference_mode(False),
        frozen_module(module) as snapshot,
        _in_their_own_memory(snapshot.held()),
        triton_settings(),
    ):
        if tensors is None:
            tensors = all_but_parameters([tensor for _, tensor in snapshot.tensors])
        storages = [tensor.untyped_storage() for tensor in filter(_has_a_storage, tensors)]
        saved = [(storage, _contents(storage)) for storage in storages]
        try:
            yield snapshot
        finally:
            for storage, contents in saved:
                if contents is None:
                    storage.fill_(0)  # type: ignore[attr-defined]
                else:
                    storage.copy_(contents)


@contextlib.contextmanager
def _in_their_own_memory(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Keep each tensor's memory alive inside the block, and point the tensor at it again afterwards.

    The compiler knows a weight by its storage, and the check may run the bundle on that very memory.
    A run moves a parameter when it calls `module.to(dtype)` or `flatten_parameters()`, or assigns to `.data`.
    """
    saved = [(tensor, tensor.data) for tensor in filter(_has_a_storage, tensors)]
    try:
        yield
    finally:
        for tensor, data in saved:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data


def _has_a_storage(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in one storage of its own. Those of sparse, lazy and torchao's tensors do not."""
    if is_wrapper(type(tensor)) or torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout == torch.strided


def all_but_parameters(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that are no parameter, and that no quantised parameter holds."""
    parameters = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
    held = [value for tensor in parameters if is_wrapper(type(tensor)) for value in vars(tensor).values()]
    skipped = set(map(id, (*parameters, *held)))
    return [tensor for tensor in tensors if id(tensor) not in skipped]


def _contents(storage: torch.UntypedStorage) -> Any:
    """A copy of a storage on the host, or None if it is on the GPU and all zeros.

    An empty cache can have gigabytes, which would be slow to copy.
    """
    if not storage.is_cuda:
        return storage.clone()
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return storage.cpu() if as_bytes.any() else None


def run_at(example: Example, shapes: Sequence[Sequence[int]]) -> None:
    """Call the example's module on new inputs of these `shapes`.

    If the inputs are made up, a value that an operator does not take raises an error, on a GPU too.
    """
    args, kwargs = example.arguments(example.resized(shapes))
    is_made_up = example.is_made_up or list(map(tuple, shapes)) != [tensor.shape for tensor in example.tensors]
    checking = CheckedValues() if is_made_up else contextlib.nullcontext()  # type: ignore[no-untyped-call]
    with checking, torch.random.fork_rng([example.device] if example.device.type == "cuda" else []):
        example.call(args, kwargs)
