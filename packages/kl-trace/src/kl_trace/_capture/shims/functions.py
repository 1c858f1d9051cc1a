"""What must be caught above the dispatcher: addresses, custom operators, attention and devices."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kl_core import TraceError, overridden_by
from kl_trace._capture.questions.addresses import Address, StorageHandle
from kl_trace._capture.questions.identity import Identity
from kl_trace._capture.questions.layout import LayoutQuestions
from kl_trace._capture.recorder import Recorder, keeping_sizes_symbolic
from kl_trace._capture.shims.compiler_output import reinterpreted
from kl_trace._capture.shims.no_gpu import kept_on_cpu, pretended_answer
from kl_trace._capture.shims.numpy_sizes import SizeArray
from kl_trace._capture.shims.size_arguments import holds_sizes, select_by_sizes, tensor_of_sizes, with_numbers
from kl_trace._capture.shims.text import MAKE_TEXT, text_of_tensor
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.subclasses import subclasses_have_a_say, without_subclasses
from kl_trace._compat.torch_api import FakeTensor, python_kernel, real_tensors
from kl_trace._example.origin import asker_behind, refusal, trace_only
from kl_trace._ir.operators import function_form
from kl_trace._ir.tape import leaves, map_leaves
from kl_trace._sizes.shape_env import SizeEnv

__all__ = ["Address", "Functions"]

_ABOUT_SHARING = ("is_set_to", "untyped_storage", "storage", "_base")
_ON_HOST = ("tolist", "numpy", "__array__")
_ABOUT_TRACING = re.compile(r"FakeTensor|fake tensor|\b[Mm]eta\b|Sym(Int|Float|Bool)|symbolic|_subclasses|torch\.fx")


class Functions(TorchFunctionMode):
    """The function mode of a trace, which sees PyTorch's functions before they become operators.

    With `pretend`, tensors are on the CPU and the model's code is told that they are on a GPU.
    """

    def __init__(
        self,
        recorder: Recorder,
        identity: Identity,
        layouts: LayoutQuestions,
        on_call: Callable[[], None],
        *,
        pretend: bool,
    ) -> None:
        super().__init__()
        self._recorder = recorder
        self._on_call = on_call
        self._pretend = pretend
        self._identity = identity
        self._layouts = layouts
        self._storages: dict[int, StorageHandle] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        subclasses = [kind for kind in types if kind is not FakeTensor and issubclass(kind, torch.Tensor)]
        name = getattr(func, "__name__", "")
        for kind in filter(overridden_by, subclasses if subclasses_have_a_say() else ()):
            if name == "scaled_dot_product_attention":  # It is patched, so the subclass would not recognise it.
                raise refusal(f"gives attention a {kind.__name__}", "Pass as_subclass(torch.Tensor).")
            return NotImplemented  # The subclass goes first, and the trace sees what that calls.
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        else:
            self._on_call()
        try:
            if name in MAKE_TEXT:
                return text_of_tensor(self._recorder, sys._getframe(1), func, *args, **kwargs or {})
            if (answer := self._about_memory(sys._getframe(1), name, args, kwargs or {})) is not NotImplemented:
                return answer
            with without_subclasses() if subclasses else contextlib.nullcontext():
                result = self._call(func, name, args, kwargs or {})
            self._layouts.follow(name.partition(".")[0], args, kwargs or {}, result)
            return result
        except Exception as error:
            # Other errors, such as that of a view which the strides do not allow, are eager's too.
            if isinstance(error, TraceError) or _ABOUT_TRACING.search(f"{type(error)} {error}"):
                trace_only(error)
            raise

    def _about_memory(self, caller: FrameType, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The answer to a question of the model's own about where a tensor lies, or `NotImplemented`."""
        name = name.partition(".")[0].removeprefix("sym_")
        if name not in self._layouts.answers and name not in _ABOUT_SHARING:
            return NotImplemented
        if (asker := asker_behind(caller)) is None:
            return NotImplemented
        tensor = args[0]
        if name in self._layouts.answers:
            return self._layouts.answers[name](asker, *args, **kwargs) if type(tensor) is FakeTensor else NotImplemented
        if name == "is_set_to":
            first, second = self._recorder.ref(tensor), self._recorder.ref(other := (*args, *kwargs.values())[1])
            self._identity.compare("separate", (tensor, other))
            return first.storage == second.storage and bool(_geometry(tensor) == _geometry(other))
        self._identity.label("separate", tensor)
        if name == "_base":
            return NotImplemented
        start = self._address(tensor, 0)
        return self._storages.setdefault(start.storage, StorageHandle(start))

    def _address(self, tensor: torch.Tensor, offset: Any) -> Address:
        return Address(self._recorder.ref(tensor).storage, offset, tensor, self._identity, self._layouts)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        stem = name.partition(".")[0]  # An exported program calls overloads, such as `one_hot.default`.
        if self._pretend:
            if (answer := pretended_answer(name, args)) is not NotImplemented:
                return answer
            args, kwargs = kept_on_cpu(name, args, kwargs)
        if name == "data_ptr":
            return self._address(args[0], args[0].storage_offset() * args[0].element_size())
        if name == "tolist" and not recorder.reads.is_known(args[0]):  # A buffer that the model changes.
            return recorder.listed(func, args[0])
        if name in _ON_HOST:
            value = recorder.value_of(args[0], name)
            with real_tensors():
                return func(value.cpu(), *args[1:], **kwargs)
        if leaves((args, kwargs), SizeArray):  # PyTorch would take it for a list, whose numbers have no dtype.
            args, kwargs = map_leaves((args, kwargs), SizeArray, np.array)
        if name in ("tensor", "as_tensor") and args:
            map_leaves(args[0], Address, int)
        if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
            if recorder.ref(args[0]) == recorder.ref(args[1]):  # compressed-tensors assigns a weight to itself.
                return None
            raise refusal("assigns to a tensor's .data", "Use copy_().")
        if (body := python_kernel(func, args, kwargs)) is not None:
            with self, recorder.env.inside(None):
                return body(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            args = (args[0], with_numbers(args[1]), *args[2:])
        elif stem == "one_hot":
            args = _with_class_count(*args, **kwargs)
            kwargs = {}
        elif name == "_assert_scalar.default" and recorder.env.follows_from_bounds(args[0]):
            return None  # An exported program asserts the bounds of each size that depends on the data.
        args = tuple(map(_decided, args))
        kwargs = {key: _decided(value) for key, value in kwargs.items()}
        with recorder.env.inside(name), keeping_sizes_symbolic():
            if name in ("__getitem__", "__setitem__"):
                args = (*select_by_sizes(*args[:2]), *args[2:])
            elif name in ("tensor", "as_tensor") and len(args) == 1 and holds_sizes(args[0]):
                return tensor_of_sizes(args[0], kwargs.get("dtype"), kwargs.get("device"))
            elif name == "new_tensor" and len(args) == 2 and holds_sizes(args[1]):
                return tensor_of_sizes(
                    args[1], kwargs.get("dtype") or args[0].dtype, kwargs.get("device") or args[0].device
                )
            if name in ("_reinterpret_tensor", "_reinterpret_tensor.default"):  # Its schema would fix the sizes.
                return reinterpreted(*args, *kwargs.values())
            if (form := function_form(stem)) is not None:
                return form(func, *args, **kwargs)
            return func(*args, **kwargs)


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _decided(argument: Any) -> Any:
    """A flag that follows a size is a branch. Inside an operator, the answer would be as if no size were 0 or 1."""
    return bool(argument) if isinstance(argument, torch.SymBool) else argument


def _with_class_count(tensor: torch.Tensor, num_classes: Any = -1) -> tuple[torch.Tensor, Any]:
    is_open = tensor.dtype == torch.int64 and isinstance(num_classes, int) and num_classes == -1
    return tensor, tensor.max().relu().item() + 1 if is_open else num_classes


def patch_attention(patches: Patches, env: SizeEnv) -> None:
    """Catch the calls of `scaled_dot_product_attention` that never reach `Functions`.

    Those come from PyTorch's own layers, or have a test on a size as a flag.
    """
    form = function_form("scaled_dot_product_attention")
    assert form is not None

    def patched(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves((args, kwargs), torch.SymBool, bool)
        return form(original, *args, **kwargs) if env.operators else original(*args, **kwargs)

    patches.wrap(targets.ATTENTION, patched)
