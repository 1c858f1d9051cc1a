"""Remembers the layouts of an operator's fake results, so that the same call in a later layer or trace is a lookup.

PyTorch has such a cache too. But with dynamic sizes it is slow to use, it starts empty in each trace, and it does not
repeat the guards that a call has added.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from kl_core import KernelLensError
from kl_trace._compat.torch_api import (
    OWN_NAMESPACE,
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    on_meta_tensors,
    schema_of,
    storage_id,
)
from kl_trace._ir.tape import leaves, map_leaves
from kl_trace._sizes.shape_env import SizeEnv
from kl_trace._sizes.symbols import SYMBOLIC, Size, size_of

aten = torch.ops.aten

_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_META = torch.device("meta")


class _NoKey(Exception):
    """Raised for an argument of which a key cannot say all that an operator may use."""


@dataclass(frozen=True)
class _Layout:
    """One tensor that an operator gives.

    It lies in a new storage of so many `elements`. If that is None, it lies in the storage of the first operand.
    """

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    elements: Size | None


class RememberingFakeMode(FakeTensorMode):
    """A fake mode that works out each distinct call once, for all traces that share the symbols of `env`."""

    def __init__(self, env: SizeEnv) -> None:
        super().__init__(shape_env=env, allow_non_fake_inputs=True)
        self.cache_enabled = False
        self._env = env

    def dispatch(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.select.int:
            _check_selection(*args)
        layouts = None
        if _follows_from_layouts(func):
            try:
                key = func, self._key(args), self._key(tuple(kwargs.items()))
            except _NoKey:
                pass
            else:
                layouts = self._env.remembered(key, lambda: self._work_out(func, types, args, kwargs))
        if layouts is None:
            return super().dispatch(func, types, args, kwargs)
        if func is aten.copy_.default:
            return args[0]
        return map_leaves(layouts, _Layout, lambda layout: self._tensor(layout, args))

    def _key(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if kind is FakeTensor:
            if value.fake_mode is not self or value.constant is not None or not _is_plain(value):
                raise _NoKey
            numbers = (*value.shape, *value.stride(), value.storage_offset(), value.untyped_storage().nbytes())
            return value.dtype, value.fake_device, *map(size_of, numbers)
        if kind in SYMBOLIC:
            return kind, size_of(value)
        if issubclass(kind, (list, tuple)):
            return tuple(map(self._key, value))
        raise _NoKey

    def _work_out(self, func: OpOverload, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What `func` gives, with a `_Layout` for each tensor. None if those would not describe it.

        A tensor keeps some answers about its layout, such as whether it is contiguous. The operator gets new views
        of its operands, so that it asks every question itself, and so has all the guards that its results need.
        """
        args, kwargs = map_leaves((args, kwargs), FakeTensor, self._new_view)
        returned = super().dispatch(func, types, args, kwargs)
        results = [item for item in leaves(returned, object) if item is not None]
        if not all(type(item) is FakeTensor and item.constant is None and _is_plain(item) for item in results):
            return None
        is_view = func.is_view or func is aten.copy_.default
        storages = list(map(storage_id, results))
        if is_view:
            if set(storages) != {storage_id(args[0])} or any(item.dtype != args[0].dtype for item in results):
                return None
        elif len(set(storages).difference(map(storage_id, leaves((args, kwargs), FakeTensor)))) < len(results):
            return None
        try:
            return map_leaves(returned, FakeTensor, functools.partial(self._layout, is_view=is_view))
        except KernelLensError:  # A size has no form that another trace could evaluate.
            return None

    def _layout(self, tensor: FakeTensor, *, is_view: bool) -> _Layout:
        elements = None
        if not is_view:
            elements = size_of(sympy.sympify(size_of(tensor.untyped_storage().nbytes())) / tensor.dtype.itemsize)
        sizes = tuple(map(size_of, tensor.shape))
        strides = tuple(map(size_of, tensor.stride()))
        offset = size_of(tensor.storage_offset())
        for size in (*sizes, *strides, offset, elements):
            self._env.symbolic(size)
        return _Layout(tensor.dtype, tensor.fake_device, sizes, strides, offset, elements)

    def _new_view(self, tensor: FakeTensor) -> FakeTensor:
        with on_meta_tensors(self), self._env.without_demands():
            view = aten.as_strided.default(tensor, tensor.shape, tensor.stride(), tensor.storage_offset())
        return FakeTensor(self, view, tensor.fake_device)

    def _tensor(self, layout: _Layout, args: Any) -> FakeTensor:
        symbolic = self._env.symbolic
        sizes = list(map(symbolic, layout.sizes))
        strides = list(map(symbolic, layout.strides))
        with on_meta_tensors(self), self._env.without_demands():
            if layout.elements is None:
                memory = args[0]
            else:
                memory = aten.empty.memory_format([symbolic(layout.elements)], dtype=layout.dtype, device=_META)
            view = aten.as_strided.default(memory, sizes, strides, symbolic(layout.offset))
        return FakeTensor(self, view, layout.device)


@functools.cache
def _follows_from_layouts(func: OpOverload) -> bool:
    """Whether an operator's fake kernel is known to read only its arguments' layouts, and to change none."""
    if not isinstance(func, OpOverload) or func.namespace not in ("aten", "prims", OWN_NAMESPACE):
        return False
    schema = schema_of(func)
    gives_tensors = bool(schema.returns) and all("Tensor" in str(result.type) for result in schema.returns)
    return gives_tensors and (func is aten.copy_.default or not schema.is_mutable)


def _check_selection(tensor: torch.Tensor, dim: int, index: int) -> None:
    """Guard that `select` stays inside its axis. The fake kernel of PyTorch 2.11 does not."""
    if tensor.dim() and (index >= tensor.size(dim) or index < -tensor.size(dim)):
        raise IndexError(f"select(): index {index} out of range for tensor of size {list(tensor.shape)} at axis {dim}")


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a dtype, sizes and strides say all there is to say of a tensor."""
    return tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
