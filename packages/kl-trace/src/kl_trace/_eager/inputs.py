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
    """The manifest's `integers`."""
    found = {}
    for info, tensor in zip(signature.inputs, tensors, strict=True):
        if not DTYPES[info.dtype].is_float and tensor.numel():
            values = tensor.detach().cpu().numpy()
            low, high = int(values.min()), int(values.max())
            found[info.name] = (low, high, values.ndim == 1 and low < high and bool((values[:-1] <= values[1:]).all()))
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
    """Repeats or cuts the `given` arguments. With none, floats are normal and integers keep to the example's range.

    `sizes` are those of the given arguments, or else the example's.
    """

    def __init__(
        self, manifest: Manifest, device: torch.device, given: Any = None, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.signature = signature = manifest.signature
        self.device, self._integers, self.sizes = device, manifest.integers, signature.example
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
        """New tensors, the same each time. A `UsageError` says that there are no safe ones.

        At their own sizes, they lie as the given ones do. Else they are dense, in the order of those or the example's.
        """
        if self._given is not None and sizes == self.sizes:
            here = all(tensor.device == self.device for tensor in self._given)
            if here and can_update(self._given, self.signature.written_inputs):
                return replicas(self._given)
        generator, made = torch.Generator(self.device).manual_seed(0), []
        for at, info in enumerate(self.signature.inputs):
            shape, dtype = shape_at(info.shape, sizes), getattr(torch, info.dtype)
            low, high, ascending = self._integers.get(info.name, (0, 0, False))
            end = self._end_of_offsets(info, high, sizes) if ascending and low == 0 else None
            ceiling = self._ceiling(info, low, high, sizes) if end is None else end
            if self._given is not None and end is not None:
                tensor = _stretched(self._given[at], shape[0], end).to(self.device)
            elif self._given is not None:
                tensor = resize(self._given[at], shape).to(self.device)
                if sizes != self.sizes and (ceiling < high or ascending):
                    tensor = tensor.long().clamp(max=ceiling)
                    tensor = tensor.sort().values if ascending else tensor
            elif dtype.is_floating_point:
                tensor = torch.randn(shape, generator=generator, device=self.device)
            elif ascending:
                tensor = low + torch.arange(shape[0], device=self.device) * (ceiling - low) // max(shape[0] - 1, 1)
            else:
                ends = min(low, _INT64_MAX - 1), min(ceiling + 1, _INT64_MAX)
                tensor = torch.randint(*ends, shape, generator=generator, device=self.device)
            made.append(dense_copy(tensor.to(dtype), info.order if self._given is None else order_of(self._given[at])))
        return made

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The tensors, nested for a call."""
        args, kwargs = self._like
        return _nest(self.signature.args, args, tensors), _nest(self.signature.kwargs, kwargs, tensors)

    def _end_of_offsets(self, info: TensorInfo, high: int, sizes: Mapping[str, int]) -> int | None:
        """A vector that ascends from 0 to the length of an axis may cut that axis into sequences, as `cu_seqlens` does.

        Kernels count on its ending where the axis ends, so this gives the new length. It is None for other vectors.
        """
        if (high + 1,) == shape_at(info.shape, self.sizes):  # 0, 1, 2 and so on are more often positions.
            return None
        others = (other for other in self.signature.inputs if other is not info and info.dtype != "bool")
        ends = {new for other in others for old, new in self._lengths(other, sizes) if old == high}
        is_unchanged = ends <= {high} and shape_at(info.shape, sizes) == shape_at(info.shape, self.sizes)
        return None if is_unchanged else min(ends - {high} or ends, default=None)

    def _lengths(self, info: TensorInfo, sizes: Mapping[str, int]) -> Iterator[tuple[int, int]]:
        """The length of each axis, and of the leading axes taken as one: in the given tensor, and at `sizes`."""
        before, now = shape_at(info.shape, self.sizes), shape_at(info.shape, sizes)
        for axis in range(len(now)):
            yield before[axis], now[axis]
            yield math.prod(before[: axis + 1]), math.prod(now[: axis + 1])

    def _ceiling(self, info: TensorInfo, low: int, high: int, sizes: Mapping[str, int]) -> int:
        """Integers that fit an axis of the example may index it, so they shrink with it.

        Nothing checks an index in a kernel, and on a GPU one that PyTorch refuses ends the CUDA context.
        """
        ceiling = high
        for other in self.signature.inputs if info.dtype != "bool" else ():
            for old, new in self._lengths(other, sizes):
                if new < old >= high:
                    ceiling = min(ceiling, new - (high < old))
            before, now = shape_at(other.shape, self.sizes), shape_at(other.shape, sizes)
            for axis in range(len(now)):
                if low > now[axis] < before[axis] >= high:
                    raise UsageError(
                        f"{info.label!r} holds {low}..{high}, which may point past axis {axis} of {other.label!r}.",
                        "Pass inputs of these sizes.",
                    )
        return max(ceiling, low)
