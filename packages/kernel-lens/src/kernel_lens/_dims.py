"""What `torch.export.Dim` cannot say about a dynamic size."""

from __future__ import annotations

import copy
from typing import Any

from kl_core import UsageError


def may_be_empty(dim: Any) -> Any:
    """A copy of the `torch.export.Dim` `dim` whose range starts at 0. Other sizes start at 1."""
    if not hasattr(dim, "__name__") or hasattr(dim, "root") or getattr(dim, "min", None) != 0:
        raise UsageError(
            f"may_be_empty takes a named Dim whose min is 0, and got {dim!r}.",
            "Pass one such as torch.export.Dim('n', max=64), and derive other sizes from the result.",
        )
    marked = copy.copy(dim)
    marked.may_be_empty = True
    return marked
