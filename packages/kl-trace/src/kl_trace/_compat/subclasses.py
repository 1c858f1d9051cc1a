"""The private names by which PyTorch lets subclasses and modes change its functions."""

from __future__ import annotations

from typing import Any

import torch

from kl_trace._compat.torch_api import FakeTensor
from kl_trace._compat.versions import TORCH

with TORCH.required():
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    without_subclasses = torch._C.DisableTorchFunctionSubclass
    subclasses_have_a_say = torch._C._is_torch_function_enabled
    _PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def is_wrapper(kind: type) -> bool:
    """Whether this class says, by PyTorch's protocol, that it only holds other tensors, as torchao's weights do.

    Its `__torch_dispatch__` can be traced. That of another class may hand a fake tensor to a real kernel.
    """
    return has_own_dispatch(kind) and hasattr(kind, "__tensor_flatten__")


def has_own_dispatch(kind: type) -> bool:
    """Whether tensors of this class decide themselves what operators do."""
    return kind is not FakeTensor and getattr(kind, "__torch_dispatch__", _PLAIN_DISPATCH) is not _PLAIN_DISPATCH


def active_modes() -> list[Any]:
    """This thread's function modes and dispatch modes, except the mode that only sets the default device."""
    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    return [mode for mode in modes if not isinstance(mode, DeviceContext)]
