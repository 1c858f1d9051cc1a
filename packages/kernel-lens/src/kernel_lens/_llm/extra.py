"""Says what to install when the extra `llm` is missing."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING

from kl_core import UsageError

if TYPE_CHECKING:
    from kl_llm import LLM


def require_extra(*modules: str) -> None:
    """Raise, with the command that installs them, unless these modules can be imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(f"Language models need the package {module}.", "From a checkout: pip install '.[llm]'")


def load_llm(name_or_path: str | os.PathLike[str], backend: str | None) -> LLM:
    """Open a compiled language model."""
    require_extra("kl_llm")
    from kl_llm import load

    return load(name_or_path, backend)


def serve_llm(arguments: list[str]) -> None:
    """Run the command `serve` with these arguments."""
    require_extra("kl_llm")
    from kl_llm import serve_command

    serve_command(arguments, "kernel-lens serve")
