"""NVIDIA Triton Inference Server: its model repositories, and the models that its Python backend runs.

The `model.py` of an export derives from `ServedModel` or `ServedLanguageModel`. Those two need the backend's own
module, so they are imported only when they are asked for.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kl_core.triton_server._language_model import ServedLanguageModel
    from kl_core.triton_server._served_model import ServedModel

__all__ = ["ServedLanguageModel", "ServedModel"]

_MODULES = {"ServedLanguageModel": "_language_model", "ServedModel": "_served_model"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
