"""The ways in which a caller changes what PyTorch's operators do: subclasses and modes. Both need torch imported."""

from __future__ import annotations

import functools
import sys
from typing import Any

# Python adds these to each class, or they only say how a tensor is made, copied and shown.
_NO_ARITHMETIC = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__slots__", "__annotations__", "__firstlineno__"),
    *("__static_attributes__", "__new__", "__init__", "__deepcopy__", "__reduce_ex__", "__setstate__"),
    *("__repr__", "__str__", "__format__"),
}


@functools.lru_cache(256)
def overridden_by(kind: type) -> str | None:
    """The name of something that this subclass of `torch.Tensor` does in its own way, or None."""
    torch = sys.modules["torch"]
    for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]:
        for name, value in vars(base).items():
            is_switched_off = value is torch._C._disabled_torch_function_impl  # As in nn.Parameter.
            if name not in _NO_ARITHMETIC and hasattr(torch.Tensor, name) and not is_switched_off:
                return name
    return None


def active_mode() -> Any:
    """A mode that this thread is under, or None. That of `with torch.device(...)` changes no operator."""
    torch = sys.modules["torch"]
    if not (torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()):
        return None
    modes = [
        *torch.overrides._get_current_function_mode_stack(),
        *torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
    ]
    return next((mode for mode in modes if type(mode).__name__ != "DeviceContext"), None)
