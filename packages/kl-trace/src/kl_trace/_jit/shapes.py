"""Chooses the dynamic axes of a compile from the shapes that have been seen."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from kl_trace._example.containers import container_of
from kl_trace._example.example import Example


class SeenShapes:
    """The shapes of the calls that led to a compile. Calls belong together if their tensors have the same labels."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, dict[str, list[set[int]]]] = {}

    def note(self, example: Example) -> tuple[dict[str, Any] | None, int]:
        """Record a call's shapes. Returns the `dynamic_shapes` to compile it with, and the largest dynamic size so far.

        An axis becomes dynamic once it has had two sizes: after `(2, 8)` and `(3, 8)`, axis 0 is dynamic and axis 1 is
        not. While no axis is dynamic, `dynamic_shapes` is None.
        """
        tensors = dict(zip(example.labels, example.tensors, strict=True))
        form = frozenset((label, tensor.ndim) for label, tensor in tensors.items())
        seen = self._sizes.setdefault(form, {label: [set() for _ in one.shape] for label, one in tensors.items()})
        axes: dict[int, dict[int, Any]] = {}
        largest = 0
        for label, tensor in tensors.items():
            for axis, sizes in enumerate(seen[label]):
                sizes.add(tensor.shape[axis])
                if len(sizes) > 1:
                    axes.setdefault(id(tensor), {})[axis] = torch.export.Dim.AUTO
                    largest = max(largest, *sizes)

        def entry_for(value: Any) -> Any:
            if (container := container_of(value)) is None:
                return axes.get(id(value))
            entries = {key: entry_for(item) for key, item in container.items.items()}
            return list(entries.values()) if container.kind in ("tuple", "list") else entries

        if not axes:
            return None, largest
        return {name: entry_for(value) for name, value in example.bound.items()}, largest
