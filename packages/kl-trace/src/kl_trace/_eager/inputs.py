"""Makes inputs for a bundle at any sizes of its range."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kl_core import DTYPES, InputError, Manifest, Signature, TensorInfo, Tree, UsageError, shape_at
from kl_trace._example.containers import container_of
from kl_trace._example.example import dtype_name, resize
from kl_trace._example.layout import can_update, dense_copy, order_of, replicas

_INT64_MAX = 2**63 - 1


def integer_ranges(signature: Signature, tensors: Sequence[torch.Tensor]) -> dict[str, tuple[int, int, bool]]:
    """For each input of integers: its lowest value, its highest, and whether it is an ascending vector.

    The manifest keeps these as `integers`, so that generated inputs can stay in the example's range.
    """
    found = {}
    for info, tensor in zip(signature.inputs, tensors, strict=True):
        if not DTYPES[info.dtype].is_float and tensor.numel():
            values = tensor.detach().cpu().numpy()
            low, high = int(values.min()), int(values.max())
            ascending = values.ndim == 1 and low < high and bool((values[:-1] <= values[1:]).all())
            found[info.name] = (low, high, ascending)
    return found


def _nest(tree: Tree, like: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """As `tree.build`, but an object keeps its class from `like`, since the module may call its methods."""
    container = container_of(like)
    if container is None or not tree.children:
        return tree.build(tensors)
    given = container.items
    keys = tree.keys if tree.keys and given.keys() == set(tree.keys) else list(given)
    items = {key: _nest(child, given[key], tensors) for key, child in zip(keys, tree.children, strict=True)}
    if container.class_name and container.kind == tree.kind:
        return container.rebuild([items[key] for key in given])
    return tree.holding(list(items.values()))


def _stretched(offsets: torch.Tensor, count: int, end: int) -> torch.Tensor:
    """`count` offsets from 0 to `end`, spaced like the given ones. No sequence is empty, if `end` allows that."""
    given = offsets.cpu().numpy()
    shares = np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(given)), given / given[-1])
    least = 1 if end >= count - 1 else 0
    spare = end - least * (count - 1)
    return torch.from_numpy(np.rint(shares * spare).astype(np.int64) + least * np.arange(count))


class Inputs:
    """Makes a bundle's inputs at any sizes, by repeating or cutting the `given` arguments.

    With no arguments it generates inputs: floats are normally distributed, and integers keep to the example's range.

    `sizes` are those of the given arguments, or else the example's.
    """

    def __init__(
        self, manifest: Manifest, device: torch.device, given: Any = None, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.signature = signature = manifest.signature
        self.device = device
        self.sizes = signature.example
        self._integers = manifest.integers
        self._like: tuple[Any, Any] = None, None
        self._given: list[torch.Tensor] | None = None
        if given is not None or kwargs:
            self._like = signature.arrange(() if given is None else given, kwargs)
            self._given = tensors = signature.flatten(*self._like)
            for info, tensor in zip(signature.inputs, tensors, strict=True):
                if not isinstance(tensor, torch.Tensor):
                    raise InputError(
                        f"Input {info.label!r}: expected a torch tensor, got {type(tensor).__name__}.",
                        "Convert it with torch.as_tensor, since the module runs on it too.",
                    )
            self.sizes = signature.solve([dtype_name(t.dtype) for t in tensors], [tuple(t.shape) for t in tensors])
            self._integers = integer_ranges(signature, tensors)

    def at(self, sizes: Mapping[str, int]) -> list[torch.Tensor]:
        """New input tensors at `sizes`, with the same values each time. Raises `UsageError` if no values are safe.

        At the given arguments' own sizes, the tensors have their layout too. At other sizes they are dense, with their
        axes in the memory order of the given arguments, or else of the example.
        """
        if self._given is not None and sizes == self.sizes:
            on_device = all(tensor.device == self.device for tensor in self._given)
            if on_device and can_update(self._given, self.signature.written_inputs):
                return replicas(self._given)
        generator = torch.Generator(self.device).manual_seed(0)
        made = []
        for at, info in enumerate(self.signature.inputs):
            given = None if self._given is None else self._given[at]
            tensor = self._values(info, given, sizes, generator)
            order = info.order if given is None else order_of(given)
            made.append(dense_copy(tensor.to(getattr(torch, info.dtype)), order))
        return made

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The tensors, nested for a call."""
        args, kwargs = self._like
        return _nest(self.signature.args, args, tensors), _nest(self.signature.kwargs, kwargs, tensors)

    def _values(
        self, info: TensorInfo, given: torch.Tensor | None, sizes: Mapping[str, int], generator: torch.Generator
    ) -> torch.Tensor:
        """The values of one input at `sizes`, in any type and layout."""
        shape = shape_at(info.shape, sizes)
        low, high, ascending = self._integers.get(info.name, (0, 0, False))
        end = None
        if ascending and low == 0:
            end = self._end_of_offsets(info, high, sizes)
        ceiling = self._ceiling(info, low, high, sizes) if end is None else end

        if given is not None:
            if end is not None:
                return _stretched(given, shape[0], end).to(self.device)
            tensor = resize(given, shape).to(self.device)
            if sizes != self.sizes and (ceiling < high or ascending):
                tensor = tensor.long().clamp(max=ceiling)
                if ascending:
                    tensor = tensor.sort().values
            return tensor
        if getattr(torch, info.dtype).is_floating_point:
            return torch.randn(shape, generator=generator, device=self.device)
        if ascending:
            return low + torch.arange(shape[0], device=self.device) * (ceiling - low) // max(shape[0] - 1, 1)
        start = min(low, ceiling, _INT64_MAX - 1)
        stop = min(ceiling + 1, _INT64_MAX)
        return torch.randint(start, stop, shape, generator=generator, device=self.device)

    def _end_of_offsets(self, info: TensorInfo, high: int, sizes: Mapping[str, int]) -> int | None:
        """The value that a vector of offsets must end with at `sizes`, or None if the vector is no such thing.

        A vector that ascends from 0 to the length of an axis may cut that axis into sequences, as `cu_seqlens` does.
        Kernels count on its ending where the axis ends: if 10 tokens become 16, [0, 3, 10] must end with 16.
        """
        if (high + 1,) == shape_at(info.shape, self.sizes):  # 0, 1, 2 and so on are more often positions.
            return None
        if info.dtype == "bool":
            return None
        ends: set[int] = set()
        for other in self.signature.inputs:
            if other is not info:
                ends.update(new for old, new in self._lengths(other, sizes) if old == high)
        if changed_ends := ends - {high}:
            return min(changed_ends)
        if ends and shape_at(info.shape, sizes) != shape_at(info.shape, self.sizes):
            return high  # The same axis is cut into another number of sequences.
        return None

    def _lengths(self, info: TensorInfo, sizes: Mapping[str, int]) -> Iterator[tuple[int, int]]:
        """The length of each axis, and of the leading axes taken as one: in the given tensor, and at `sizes`."""
        before, now = shape_at(info.shape, self.sizes), shape_at(info.shape, sizes)
        for axis in range(len(now)):
            yield before[axis], now[axis]
            yield math.prod(before[: axis + 1]), math.prod(now[: axis + 1])

    def _ceiling(self, info: TensorInfo, low: int, high: int, sizes: Mapping[str, int]) -> int:
        """The highest value that an input of integers may hold at `sizes`.

        Integers that fit an axis of the example may index it, so they shrink with it. They stay at or above `low`,
        unless they all equal the length of that axis, as the lengths of sequences with no padding do.

        Nothing checks an index in a kernel, and on a GPU one that PyTorch refuses ends the CUDA context.
        """
        if info.dtype == "bool":
            return max(high, low)
        ceiling = high
        floor = low
        for other in self.signature.inputs:
            for old, new in self._lengths(other, sizes):
                if new < old and high <= old:
                    # Values below the old length may be indices. One that equals it is a length, or an end.
                    highest = new - 1 if high < old else new
                    ceiling = min(ceiling, highest)
            before, now = shape_at(other.shape, self.sizes), shape_at(other.shape, sizes)
            for axis in range(len(now)):
                shrinks = now[axis] < before[axis]
                if shrinks and low == high == before[axis]:
                    floor = min(floor, now[axis])
                elif shrinks and high <= before[axis] and low > now[axis]:
                    raise UsageError(
                        f"{info.label!r} holds {low}..{high}, which may point past axis {axis} of {other.label!r}.",
                        "Pass inputs of these sizes.",
                    )
        return max(ceiling, floor)
