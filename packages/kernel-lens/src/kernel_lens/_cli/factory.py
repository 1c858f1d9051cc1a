"""Gets a module and its example from the user's function."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernel_lens._compile import compile
from kl_core import KernelLensError, UsageError

_FORM = "Write it as module:function or path/to/file.py:function."
_RETURNS = "Return (module, inputs), or a dict of arguments for kernel_lens.compile with model and inputs."


def call_factory(spec: str) -> dict[str, Any]:
    """The arguments for `compile` that the function `spec` gives."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UsageError(f"{spec!r} names no function.", _FORM)
    try:
        function = _import(source)
        for part in name.split("."):
            function = getattr(function, part, None)
        if not callable(function):
            raise UsageError(f"{source} has no function {name!r}.", _FORM)
        made = function()
    except KernelLensError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_machinery(frame.filename)]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise UsageError(
            f"{spec} failed{place} with {type(error).__name__}: {error}",
            "Check that it can be imported from this folder, and called with no arguments.",
        ) from error
    if isinstance(made, (tuple, list)) and len(made) == 2:
        return {"model": made[0], "inputs": made[1]}
    if not isinstance(made, Mapping) or not {"model", "inputs"} <= made.keys():
        raise UsageError(f"{spec} returned {type(made).__name__}, with no model and inputs in it.", _RETURNS)
    if unknown := [key for key in made if key not in inspect.signature(compile).parameters]:
        raise UsageError(f"{spec} returned the key {unknown[0]!r}, which compile does not take.", _RETURNS)
    return dict(made)


def _is_machinery(file: str) -> bool:
    return file in (__file__, importlib.__file__) or file.startswith("<frozen")


def _import(source: str) -> Any:
    """Import a module, or a file.

    A file's folder is put on the path, so that it can import its neighbours, and its kernels can be found again later.
    """
    if not source.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    file = Path(source).resolve()
    if not file.is_file():
        raise UsageError(f"There is no file {source}.", _FORM)
    sys.path.insert(0, str(file.parent))
    module = importlib.import_module(file.stem)
    if Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise UsageError(f"Another module is already named {file.stem!r}.", f"Rename {source}.")
    return module
