"""The private marks by which Python and PyTorch show that a dict or a tensor has changed. Reading them is cheap."""

from __future__ import annotations

import ctypes
import functools
import operator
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
    GLOBAL_HOOKS = (torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks)

BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {
    *("training", "_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
}
"""The attributes that every module has, and that a call for inference does not depend on."""

# Up to Python 3.12, each change gives a dict a new `ma_version_tag`. It follows the object's header and its length.
_HAS_TAGS = sys.version_info < (3, 13) and not sysconfig.get_config_var("Py_TRACE_REFS")
_WORD = ctypes.sizeof(ctypes.c_uint64)
_TAG_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)


def mark_unwritten(tensor: torch.Tensor) -> bool:
    """Make the tensor's storage copy-on-write, with no other owner. Returns False for memory that PyTorch does not own.

    The first access for writing then clears that mark, and copies nothing. The memory stays where it is.
    """
    try:
        _lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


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
