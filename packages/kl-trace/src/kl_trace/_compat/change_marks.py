"""The private marks by which Python and PyTorch show that a dict or a tensor has changed. Reading them is cheap."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import re
import sys
import sysconfig
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kl_trace._compat.versions import TORCH

with TORCH.required():
    from torch._C._dynamo.guards import dict_version

    version_of = operator.attrgetter("_version")
    """How often autograd has seen a tensor changed in place. A write through `tensor.data` does not count."""
    storage_address = torch._C._storage_address  # type: ignore[attr-defined]
    is_unwritten = torch._C._is_cow_tensor  # type: ignore[attr-defined]
    """Whether nothing has asked to write to a tensor's storage since `mark_unwritten`."""
    dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
    is_any_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
    _lazy_clone = torch._lazy_clone
    _has_storage = torch._C._has_storage
    _operator_names = torch._C._dispatch_get_all_op_names
    _without_dynamo: Callable[[Any], Any] = torch._disable_dynamo  # type: ignore[attr-defined]
    _BACKEND_SELECT = torch._C.DispatchKey.BackendSelect
    GLOBAL_HOOKS = (torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks)

BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {
    *("training", "_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
}
"""The attributes that every module has, and that a call for inference does not depend on."""

# Up to Python 3.12, each change gives a dict a new `ma_version_tag`. It follows the object's header and its length.
_HAS_TAGS = sys.version_info < (3, 13) and not sysconfig.get_config_var("Py_TRACE_REFS")
_WORD = ctypes.sizeof(ctypes.c_uint64)
_TAG_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
# The operators that change the tensors in their first argument, such as `aten::_foreach_add_.Scalar`.
_WRITES_A_LIST = re.compile(r"aten::(?P<packet>_(foreach|fused)_\w+_)(\.(?P<overload>\w+))?")


def mark_unwritten(tensor: torch.Tensor) -> bool:
    """Make the tensor's storage copy-on-write, with no other owner. Returns False if it takes no such mark.

    The first access for writing then clears that mark, and copies nothing. The memory stays where it is.

    Memory that PyTorch does not own takes no mark. PyTorch 2.16 marks a GPU's memory only on the stream that allocated
    it, and never that of a private pool or of another allocator.
    """
    streams: list[contextlib.AbstractContextManager[Any]] = [contextlib.nullcontext()]
    if tensor.is_cuda:
        streams.insert(0, torch.cuda.stream(torch.cuda.default_stream(tensor.device)))
    for stream in streams:
        with stream, contextlib.suppress(RuntimeError):
            _lazy_clone(tensor.detach())
        if is_unwritten(tensor):
            return True
    return False


def report_list_writes(report: Callable[[list[torch.UntypedStorage]], None]) -> object:
    """Call `report` with the storages that each `_foreach` or `_fused` operator changes, while the result is alive.

    On a GPU, these operators write through pointers that they take for reading, so the storages keep their marks. The
    fused optimisers do not count their writes in the tensors' versions either.
    """

    def kernel_for(overload: Any) -> Any:
        def kernel(keys: Any, tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
            report([tensor.untyped_storage() for tensor in tensors if _has_storage(tensor)])
            return overload.redispatch(keys.remove(_BACKEND_SELECT), tensors, *args, **kwargs)

        return _without_dynamo(kernel)

    # Every call passes this key, in inference mode too, and PyTorch has no kernel of its own there for these operators.
    library = torch.library.Library("aten", "IMPL", _BACKEND_SELECT.name)
    for name in filter(None, map(_WRITES_A_LIST.fullmatch, _operator_names())):
        overload = getattr(getattr(torch.ops.aten, name["packet"]), name["overload"] or "default")
        library.impl(overload, kernel_for(overload), with_keyset=True)
    return library


def dict_versions(dicts: Sequence[dict[Any, Any]]) -> Callable[[], object]:
    """A function whose result changes whenever one of these dicts does. The caller keeps them alive."""
    if not _HAS_TAGS or not dicts:
        return lambda: list(map(dict_version, dicts))
    # One gather reads thousands of tags in a few microseconds, where a call for each would take twenty times as long.
    addresses = np.array([id(table) + _TAG_OFFSET for table in dicts], np.int64)
    first = int(addresses.min())
    places = (addresses - first) // _WORD
    memory: Any = (ctypes.c_uint64 * (int(places.max()) + 1)).from_address(first)
    words = np.frombuffer(memory, np.uint64)
    take = functools.partial(words.take, places, mode="clip")
    return lambda: take().tobytes()
