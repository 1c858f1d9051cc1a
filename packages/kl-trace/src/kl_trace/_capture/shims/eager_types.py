"""Tells the model's code the types that its tensors and sizes have in eager PyTorch."""

from __future__ import annotations

import dis
import functools
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import torch

from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import FakeTensor
from kl_trace._example.origin import is_users, is_utility

IN_EAGER: dict[type, type] = {FakeTensor: torch.Tensor, torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_NUMPY_TYPE = "_numpy_type"
_thread = threading.local()


def eager_type(value: Any) -> type:
    """The type that `value` has in eager."""
    kind = type(value)
    if kind not in IN_EAGER:
        return kind
    found: type = vars(value).get(_NUMPY_TYPE, IN_EAGER[kind])
    return found


def as_numpy_scalar(number: Any, kind: type) -> Any:
    """A copy of a symbolic number, which stands for a numpy scalar of this `kind`, as `np.prod(x.shape)` does."""
    scalar = type(number)(number.node)
    vars(scalar)[_NUMPY_TYPE] = kind
    return scalar


class _LikeType(type):
    """The metaclass that makes `EagerType` act as the builtin `type` does."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not EagerType:
            return super().__call__(*args, **kwargs)
        if len(args) != 1:
            name, bases, body = args
            return type(name, bases, {"__module__": sys._getframe(1).f_globals.get("__name__"), **body}, **kwargs)
        kind = type(args[0])
        if kind is type:
            return EagerType
        if getattr(_thread, "traces", False):
            return eager_type(args[0])
        return kind

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is EagerType else super().__instancecheck__(value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type) if cls is EagerType else super().__subclasscheck__(kind)

    def __getitem__(cls, item: Any) -> Any:
        return types.GenericAlias(type, item)


class EagerType(type, metaclass=_LikeType):
    """Stands for the builtin `type` among the globals of the model's code."""


class EagerTypes:
    """Makes `isinstance(n, int)` and `type(x)` answer as in eager, in the model's code.

    For `isinstance` it patches `__class__`. For `type`, it puts `EagerType` among the globals of the code that `serve`
    is given.
    """

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._shown = 0
        patches.callback(setattr, _thread, "traces", getattr(_thread, "traces", False))
        _thread.traces = True
        for traced in IN_EAGER:
            patches.set_class_property(traced, _class_of)

    def serve(self, code: Sequence[tuple[types.CodeType, dict[str, Any]]]) -> None:
        """Replace `type` in the globals of each function in `code` that uses it. `code` only grows between calls."""
        for function, namespace in code[self._shown :]:
            if "type" not in namespace and _uses_builtin_type(function):
                namespace["type"] = EagerType
                self._patches.callback(namespace.pop, "type", None)
        self._shown = len(code)


def _class_of(value: Any) -> type:
    caller = sys._getframe(1)
    while caller.f_back is not None and (caller.f_code.co_name == "__instancecheck__" or is_utility(caller)):
        caller = caller.f_back  # `numbers.Integral`, `singledispatch` and `np.isscalar` ask for their caller.
    return eager_type(value) if is_users(caller) and getattr(_thread, "traces", False) else type(value)


@functools.lru_cache(8192)
def _uses_builtin_type(code: types.CodeType) -> bool:
    if any(isinstance(inner, types.CodeType) and _uses_builtin_type(inner) for inner in code.co_consts):
        return True
    if "type" not in code.co_names:
        return False
    return any(step.opname == "LOAD_GLOBAL" and step.argval == "type" for step in dis.get_instructions(code))
