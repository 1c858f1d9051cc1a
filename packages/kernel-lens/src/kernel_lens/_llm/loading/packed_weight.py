"""A weight that stays as small as a quantised checkpoint stores it, and is widened where it is used."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parametrize


class UnknownLayout(Exception):
    """A checkpoint's tensors are in a form that cannot be read. The text continues "its layer <name> ..."."""


@dataclass(frozen=True)
class Packing:
    """How codes lie in int32 words: the code at place `i` of a word starts at the bit `bits * order[i]`.

    A word's codes are neighbours along `axis`, which is -1 for the inputs of a layer and -2 for its outputs.
    """

    bits: int
    axis: int
    order: tuple[int, ...]

    @staticmethod
    def in_order(bits: int, axis: int) -> Packing:
        return Packing(bits, axis, tuple(range(32 // bits)))

    def shifts(self) -> Tensor:
        shifts = torch.tensor(self.order, dtype=torch.int32) * self.bits
        return shifts if self.axis == -1 else shifts[:, None]

    def unpack(self, words: Tensor, shifts: Tensor) -> Tensor:
        codes: Tensor = (words.unsqueeze(self.axis) >> shifts) & (2**self.bits - 1)
        return codes.flatten(self.axis - 1, self.axis)


@dataclass(frozen=True)
class StoredMatrix:
    """The matrix `(codes - zeros) * scales`, with a row for each output. Experts' matrices have one more axis in front.

    - `codes`: int8 or float8 values, or words with several codes each if there is a `packing`.
    - `scales`: a row for each output, and a column for each group of `group_size` inputs.
    - `zeros`: the same as `scales`, in its type.
    - `groups`: each input's group, as one row. It is None if the groups follow each other.
    """

    codes: Tensor
    packing: Packing | None
    scales: Tensor
    zeros: Tensor
    group_size: int
    groups: Tensor | None = None


def stacked(experts: Sequence[StoredMatrix]) -> StoredMatrix:
    """The matrices of all experts, along a new first axis."""
    groups = [expert.groups for expert in experts if expert.groups is not None]
    if groups and len(groups) < len(experts):
        raise UnknownLayout("has experts whose inputs are in activation order, and others whose inputs are not")
    return dataclasses.replace(_joined(experts, torch.stack), groups=torch.stack(groups) if groups else None)


def side_by_side(parts: Sequence[StoredMatrix]) -> StoredMatrix:
    """One matrix with the outputs of all `parts`, as for the gate and the up projection of an expert."""
    groups = [None if part.groups is None else part.groups.tolist() for part in parts]
    if any(other != groups[0] for other in groups):
        raise UnknownLayout("has projections that group the same inputs in different ways")
    return _joined(parts, lambda tensors: torch.cat(tensors, -2))


def _joined(parts: Sequence[StoredMatrix], join: Callable[[list[Tensor]], Tensor]) -> StoredMatrix:
    if len({(part.packing, part.codes.dtype, part.scales.dtype, part.group_size) for part in parts}) > 1:
        raise UnknownLayout("has experts that are quantised in different ways")
    return dataclasses.replace(
        parts[0],
        codes=join([part.codes for part in parts]),
        scales=join([part.scales for part in parts]),
        zeros=join([part.zeros for part in parts]),
    )


class PackedWeight(torch.nn.Module):
    """A parametrisation that computes a weight from its stored form. A compiled matmul does that block by block."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    shifts: Tensor
    groups: Tensor | None

    def __init__(self, stored: StoredMatrix) -> None:
        super().__init__()
        self.packing = stored.packing
        self.group_size = stored.group_size
        # In a symmetric scheme all zero points are one number, so no kernel needs to load them.
        least, most = stored.zeros.aminmax()
        self.common_zero = float(least)
        self.register_buffer("codes", stored.codes.contiguous())
        self.register_buffer("scales", stored.scales.contiguous())
        self.register_buffer("zeros", None if least == most else stored.zeros.contiguous())
        self.register_buffer("groups", stored.groups)
        if stored.packing is not None:
            self.register_buffer("shifts", stored.packing.shifts())

    def forward(self, empty: Tensor) -> Tensor:
        """The weight, in the type of `empty`, which is all that remains of the module's parameter."""
        codes = self.codes if self.packing is None else self.packing.unpack(self.codes, self.shifts)
        values = codes.to(self.scales.dtype)
        if self.zeros is not None:
            values = values - self._for_each_input(self.zeros, values)
        elif self.common_zero:
            values = values - self.common_zero
        return (values * self._for_each_input(self.scales, values)).to(empty.dtype)

    def _for_each_input(self, table: Tensor, values: Tensor) -> Tensor:
        if self.groups is not None:
            return table.gather(-1, self.groups.expand(values.shape))
        if table.shape[-1] == 1:
            return table
        return table.repeat_interleave(self.group_size, -1)[..., : values.shape[-1]]


def keep_packed(module: torch.nn.Module, name: str, stored: StoredMatrix) -> None:
    """Drop the module's parameter `name`. Code that reads it, in any way, gets the weight that `stored` stands for."""
    empty = torch.nn.Parameter(getattr(module, name).new_empty(0), requires_grad=False)
    setattr(module, name, empty)
    parametrize.register_parametrization(module, name, PackedWeight(stored), unsafe=True)
    module.train(module.training)  # The new submodules start in training mode.
