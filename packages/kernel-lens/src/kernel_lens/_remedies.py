"""Adds to a refusal the setting of `transformers` that avoids it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from kl_core import TraceError

_GROUPED = 'Call model.set_experts_implementation("grouped_mm"), which routes tokens on the GPU.'


@contextlib.contextmanager
def naming_settings(model: Any) -> Iterator[None]:
    """Add to a refusal the setting of `transformers` that avoids it, if there is one."""
    try:
        yield
    except TraceError as error:
        if any(type(part).__name__ in error.cause for part in _looping_experts(model)):
            error.args = error.cause, error.remedy = error.cause, f"{_GROUPED} Otherwise: {error.remedy}"
        raise


def _looping_experts(model: Any) -> Iterator[Any]:
    owner = getattr(model, "__self__", model)
    for part in owner.modules() if hasattr(owner, "modules") else ():
        is_eager = getattr(getattr(part, "config", None), "_experts_implementation", None) == "eager"
        if is_eager and hasattr(part, "_apply_gate"):
            yield part
