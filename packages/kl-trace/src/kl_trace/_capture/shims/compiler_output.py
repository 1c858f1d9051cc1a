"""Turns the launches and helpers that `torch.export` or Inductor wrote into ordinary calls, which a trace sees."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat import targets
from kl_trace._compat.native_functions import names_of
from kl_trace._compat.patches import Patches
from kl_trace._example.origin import refusal


def reinterpreted(tensor: Tensor, sizes: Sequence[Any], strides: Sequence[Any], offset: Any = 0) -> Tensor:
    """Inductor's `_reinterpret_tensor`: a view of the same storage, `offset` elements further on."""
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)


def _assert_layout(tensor: Tensor, sizes: Sequence[Any], strides: Sequence[Any], name: str = "") -> None:
    for size, stride, wanted, step in zip(tensor.shape, tensor.stride(), sizes, strides, strict=True):
        assert size == wanted and (stride == step or size <= 1), f"{name} expects sizes {sizes} and strides {strides}"


def _empty_on(device: str) -> Callable[..., Tensor]:
    return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=device)


# Replacements for Inductor's helpers, which are native code that no dispatch mode sees. The last two may do nothing,
# since the alignment of a launch's pointers is checked anyway.
_HELPERS: dict[str, Callable[..., Any]] = {
    "empty_strided_cuda": _empty_on("cuda"),
    "empty_strided_cpu": _empty_on("cpu"),
    "reinterpret_tensor": reinterpreted,
    "assert_size_stride": _assert_layout,
    "assert_alignment": lambda *_: None,
    "copy_if_misaligned": lambda tensor: tensor,
}
_OURS = {native: _HELPERS[name] for name, native in targets.INDUCTOR_HELPERS.items()}


def follow_compiler_output(patches: Patches, model: torch.nn.Module) -> None:
    """Make the launches and helpers in exported or generated code ordinary calls.

    This rebinds globals. `patches` must outlast all traces of `model`, or they would take that for a change of state.
    """
    for target, direct in targets.EXPORTED_LAUNCHES.items():
        patches.wrap(target, lambda _, __, direct=direct, **arguments: direct(**arguments))
    # Generated code is often run with `exec`, and so is in no imported module.
    scopes = [_owner_of(getattr(part.forward, "__globals__", {})) for part in model.modules()]
    for target, native in names_of(_OURS, scopes):
        patches.wrap(target, lambda _, *args, ours=_OURS[native]: ours(*args))


def refuse_tuned_launchers(patches: Patches) -> None:
    """Refuse a launch through Inductor's own autotuner.

    Such a launcher holds a cubin whose argument types Inductor chose, and Triton's binder would choose others.
    """

    def refuse(*_: Any, **__: Any) -> None:
        raise refusal(
            "launches a kernel through Inductor's own autotuner",
            "Compile the module that this code was generated from, or launch it as kernel[grid](...).",
        )

    for target in targets.inductor_tuner_runs():
        patches.wrap(target, refuse)


class _Scope:
    """Shows a dict of globals as attributes."""


def _owner_of(namespace: dict[str, Any]) -> Any:
    owner = _Scope()
    owner.__dict__ = namespace
    return owner
