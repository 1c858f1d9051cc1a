"""Follows `module.to(dtype)` inside `forward`, as in diffusers' layerwise casting of float8 weights.

PyTorch would assign to each parameter's `.data`. Here the module holds the wider tensor for a while, and gets its own
back when it is cast to the first type again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kl_trace._capture.recorder import Recorder
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import tensor_tables
from kl_trace._example.origin import refusal
from kl_trace._ir.tape import Operation, reads, writes


def patch_module_casts(patches: Patches, recorder: Recorder) -> None:
    """Let the model widen its weights, and narrow them again."""
    originals: dict[int, torch.Tensor] = {}  # By the storage of the wider tensor.

    def converted(tensor: torch.Tensor, new: torch.Tensor, *, is_buffer: bool) -> torch.Tensor:
        if new is tensor:
            return tensor
        storage = recorder.ref(tensor).storage
        is_cast = _is_plain_cast(recorder, storage, new) and new.stride() == tensor.stride()
        if is_cast and storage in originals and new.dtype == originals[storage].dtype:
            if sum(storage in writes(event) for event in recorder.tape.events) == 1:
                return originals[storage]
        elif is_cast and tensor.is_floating_point() and new.is_floating_point() and new.itemsize > tensor.itemsize:
            originals[recorder.ref(new).storage] = tensor
            return new
        if is_buffer:  # PyTorch only assigns to the attribute too.
            return new
        raise refusal(
            "converts a module's weights in a way that changes them",
            "Convert the module before compiling. In forward it may only be widened, and cast back.",
        )

    def apply(_: Any, module: torch.nn.Module, convert: Callable[..., Any], recurse: bool = True) -> torch.nn.Module:
        for part in module.modules() if recurse else [module]:
            for table, is_buffer in zip(tensor_tables(part), (False, True), strict=True):
                for name, tensor in table.items():
                    if tensor is not None:
                        table[name] = converted(tensor, convert(tensor), is_buffer=is_buffer)
        return module

    patches.wrap(targets.CONVERT_MODULE, apply)


def _is_plain_cast(recorder: Recorder, source: int, new: torch.Tensor) -> bool:
    """Whether the last event has made `new` from the storage `source`, by changing only its type."""
    event = recorder.tape.events[-1] if recorder.tape.events else None
    if not isinstance(event, Operation) or event.op is not torch.ops.aten._to_copy.default:
        return False
    return list(reads(event)) == [source] and event.outputs == (recorder.ref(new),)
