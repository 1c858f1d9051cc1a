"""What `compile` is told about a method. It is here so that naming one imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Method:
    """An example call of one method of a module. The fields are what `compile` takes for `forward`."""

    inputs: Any = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
