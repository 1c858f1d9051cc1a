"""Knows how the tensors that compiling makes come from those of the module's `state_dict`."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch

from kl_core import Instruction, Region, digest_of, tensor_bytes
from kl_trace._compat.torch_api import real_tensors
from kl_trace._interpreter.memory import bytes_of
from kl_trace._ir.tape import Tape
from kl_trace._onnx.weights.named_weights import NamedWeights

_MAX_LITERAL_BYTES = 8 << 20


class NoRecipe(Exception):
    """Raised for work on weights that a host could not repeat. The text says why, as the end of a sentence."""


@dataclass(frozen=True)
class Contents:
    """What a storage holds at one time: the result of `instruction`, which is computed from the blocks `roots`."""

    instruction: Instruction
    nbytes: int
    roots: frozenset[int]


def region_of(tensor: torch.Tensor, block: int) -> Region:
    """Where `tensor` lies in its storage."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Region(block, dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def runs_of(region: Region) -> tuple[int, tuple[tuple[int, int], ...]]:
    """Where a tensor's bytes lie: the offset of the first, and a count and a step in bytes for each axis.

    The innermost axis comes first. Axes that continue one another are merged, so that a reshape changes nothing.
    For example, a contiguous float32 tensor of shape (2, 3) gives `(0, ((24, 1),))`.
    """
    itemsize = getattr(torch, region.dtype).itemsize
    runs = [(itemsize, 1)]
    for size, stride in reversed(list(zip(region.shape, region.strides, strict=True))):
        count, step = runs[-1]
        if stride * itemsize == count * step:
            runs[-1] = (count * size, step)
        elif size != 1:
            runs.append((size, stride * itemsize))
    return region.offset * itemsize, tuple(runs)


class Provenance:
    """A table of all contents that storages have had, in which equal work on equal operands is one entry.

    A `Region` here names an entry of that table as its block. `conditions` has the values that the compiler has read,
    each with its digest.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.named = NamedWeights(module)
        self.table: list[Contents] = []
        self.literals: list[bytes] = []
        self.conditions: dict[Region, str] = {}
        self._entries: dict[Hashable, int] = {}
        self._present: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        for block, storage in enumerate(self.named.storages):
            self._present[storage] = len(self.table)
            self.table.append(Contents(Instruction("weight", position=block), storage.nbytes(), frozenset({block})))

    def entry(self, tensor: torch.Tensor) -> int | None:
        """The entry for the present contents of the tensor's storage, if they are known."""
        return self._present.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None

    def roots(self, tensors: Iterable[torch.Tensor]) -> frozenset[int]:
        """The module's blocks that these tensors come from."""
        entries = (self.entry(tensor) for tensor in tensors)
        return frozenset().union(*(self.table[entry].roots for entry in entries if entry is not None))

    def is_derived(self, tensor: torch.Tensor) -> bool:
        """Whether new weights may change this tensor."""
        return bool(self.roots([tensor])) and tensor.numel() > 0

    def assign(self, tensor: torch.Tensor, entry: int | None) -> None:
        """Note what the tensor's storage holds from now on. None means that it comes from no replaceable weight."""
        if entry is not None:
            self._present[tensor.untyped_storage()] = entry
        elif tensor.layout == torch.strided:
            self._present.pop(tensor.untyped_storage(), None)

    def note_made(self, tensors: Iterable[torch.Tensor]) -> None:
        """Note that the making of these tensors was followed, whether or not they have an entry."""
        self._seen.update(tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)

    def require_followed(self, tape: Tape) -> None:
        """Mark all weights as irreplaceable if a pass has added a constant whose making was not followed.

        Such a constant may have been computed from any weight, and would go stale when that weight changed.
        """
        constants = [(one.data, one.device) for one in tape.storages if one.data is not None and one.data.numel()]
        traced = {data.untyped_storage() for data, device in constants if device is not None}
        for data, _ in constants:
            storage = data.untyped_storage()
            if not (storage in traced or storage in self._seen or storage in self._present):
                self.named.fix(range(len(self.named.storages)), "the compiler lost track of its work on the weights")

    def operand(self, tensor: torch.Tensor) -> Region:
        """The tensor as an instruction's operand. If its storage has no entry, its values become a literal."""
        if (entry := self.entry(tensor)) is not None:
            return region_of(tensor, entry)
        is_broadcast = tensor.untyped_storage().nbytes() < tensor.nbytes
        if min(tensor.untyped_storage().nbytes(), tensor.nbytes) > _MAX_LITERAL_BYTES:
            raise NoRecipe(f"it is folded with a tensor of over {_MAX_LITERAL_BYTES >> 20} MiB that has no name")
        with real_tensors():
            data = tensor_bytes(bytes_of(tensor) if is_broadcast else tensor).tobytes()
        if data not in self._entries:
            self._entries[data] = len(self.table)
            self.table.append(Contents(Instruction("literal", position=len(self.literals)), len(data), frozenset()))
            self.literals.append(data)
        region = region_of(tensor, self._entries[data])
        return region if is_broadcast else row_major(region)

    def add(self, instruction: Instruction, nbytes: int) -> int:
        """The entry for the block that this instruction makes. A plain copy keeps the entry of its source."""
        source = instruction.arguments.get("x")
        result = instruction.result
        if instruction.operator == "copy" and isinstance(source, Region) and result is not None:
            is_alike = (source.dtype, source.shape, runs_of(source)) == (result.dtype, result.shape, runs_of(result))
            if is_alike and self.table[source.block].nbytes == nbytes:
                return source.block
        key = repr(instruction)  # Unlike equality, this tells 1 from 1.0 and 0.0 from -0.0.
        if key not in self._entries:
            roots = frozenset().union(*(self.table[operand.block].roots for operand in instruction.operands))
            self._entries[key] = len(self.table)
            self.table.append(Contents(instruction, nbytes, roots))
        return self._entries[key]

    def source_of(self, tensor: torch.Tensor) -> Region:
        """A region with the bytes of a derived tensor. For a whole contiguous copy, it is the copy's source."""
        region = self.operand(tensor)
        while True:
            contents = self.table[region.block]
            made = contents.instruction
            source = made.arguments.get("x")
            if made.operator != "copy" or not isinstance(source, Region) or made.result is None:
                return region
            is_whole = runs_of(region) == runs_of(made.result) == (0, ((contents.nbytes, 1),))
            if not is_whole or (source.dtype, source.shape) != (made.result.dtype, made.result.shape):
                return region
            region = source

    def identity(self, tensor: torch.Tensor) -> Hashable:
        """A key that derived tensors share only if they have the same bytes, whatever the weights."""
        region = self.source_of(tensor)
        return region.block, runs_of(region)

    def note_read(self, tensor: torch.Tensor) -> None:
        """The compiler has read this tensor on the host, so new weights must give it the same value."""
        if self.is_derived(tensor):
            with real_tensors():
                self.conditions[self.source_of(tensor)] = digest_of(tensor_bytes(tensor))


def row_major(region: Region) -> Region:
    """A region of that type and shape, which is all of its block in row-major order."""
    strides = tuple(math.prod(region.shape[axis + 1 :]) for axis in range(len(region.shape)))
    return dataclasses.replace(region, strides=strides, offset=0)
