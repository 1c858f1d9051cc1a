"""The tensors of a module's `state_dict`, and the blocks of memory that they lie in."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Mapping, Sequence

import torch

from kl_core import NamedWeight, Region, WeightBlock, digest_of, plain_tensors, tensor_bytes
from kl_trace._example.layout import is_dense, reach

# The type of each width whose elements numpy copies bit by bit.
_BITS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The tensor's storage, or None if it has no elements in plain memory, as a meta or sparse tensor has none."""
    with contextlib.suppress(RuntimeError, ValueError, NotImplementedError):
        if tensor.layout == torch.strided and not tensor.is_meta and tensor.numel():
            return tensor.untyped_storage()
    return None


class NamedWeights:
    """A module's named tensors. Block number i is `storages[i]`, which tied weights and views have in common."""

    def __init__(self, module: torch.nn.Module) -> None:
        listed = plain_tensors(module.state_dict(keep_vars=True))
        self._tensors = {
            name: tensor
            for name, tensor in listed
            if torch.is_tensor(tensor) and not torch.nn.parameter.is_lazy(tensor)
        }
        self._blocks: dict[torch.UntypedStorage, int] = {}
        self._names: dict[int, list[str]] = collections.defaultdict(list)
        for name, tensor in self._tensors.items():
            if (storage := _storage_of(tensor)) is not None:
                self._names[self._blocks.setdefault(storage, len(self._blocks))].append(name)
        self.storages = list(self._blocks)
        self._why_fixed: dict[int, str] = {}
        self._states: dict[int, int] = {}
        held = plain_tensors({**dict(module.named_parameters()), **dict(module.named_buffers())})
        own = {_storage_of(tensor) for _, tensor in held}
        self.fix((block for storage, block in self._blocks.items() if storage not in own), "state_dict() computes it")
        for block, names in self._names.items():
            if any(self._tensors[name].is_conj() or self._tensors[name].is_neg() for name in names):
                self.fix([block], "it is a conjugated or negated view")

    def fix(self, blocks: Iterable[int], reason: str) -> None:
        """Note that these blocks cannot be replaced. `reason` ends the sentence that says so."""
        for block in blocks:
            self._why_fixed.setdefault(block, reason)

    def note_states(self, states: Iterable[torch.Tensor]) -> None:
        """Note which blocks are the model's `states`."""
        for index, state in enumerate(states):
            if (block := self._blocks.get(state.untyped_storage())) is not None:
                self._states[block] = index

    def described(
        self, stored_at: Mapping[int, int], uses: Iterable[Sequence[Region]]
    ) -> tuple[dict[str, NamedWeight], tuple[WeightBlock, ...]]:
        """The weights and the blocks of the program.

        `stored_at` has the offset of each block that is stored whole. `uses` has what each recipe reads of the blocks.
        """
        for used in uses:
            if not all(region.block in stored_at or self._is_named(region) for region in used):
                self.fix((region.block for region in used), "it is stored or folded with memory that has no name")
        weights = {}
        for name, tensor in self._tensors.items():
            region = None
            digest = None
            if (storage := _storage_of(tensor)) is not None:
                block = self._blocks[storage]
                offset = int(tensor.storage_offset())
                region = Region(block, _BITS[tensor.itemsize], tuple(tensor.shape), tensor.stride(), offset)
                if block in self._why_fixed and block not in self._states:
                    digest = digest_of(tensor_bytes(tensor))
            weights[name] = NamedWeight(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), region, digest)
        blocks = tuple(
            WeightBlock(storage.nbytes(), stored_at.get(block), self._states.get(block), self._why_fixed.get(block))
            for block, storage in enumerate(self.storages)
        )
        return weights, blocks

    def _is_named(self, region: Region) -> bool:
        """Whether each byte from the region's first to its last belongs to a named tensor of its block."""
        itemsize = getattr(torch, region.dtype).itemsize
        end = region.offset * itemsize
        tensors = filter(is_dense, (self._tensors[name] for name in self._names[region.block]))
        for start, size in sorted((int(one.storage_offset()) * one.itemsize, one.nbytes) for one in tensors):
            if start <= end:
                end = max(end, start + size)
        return 0 in region.shape or end >= (region.offset + reach(region.shape, region.strides)) * itemsize
