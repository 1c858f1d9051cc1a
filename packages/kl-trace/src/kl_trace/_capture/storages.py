"""Keeps the storages of a trace's tensors on its tape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import sympy
import torch

from kl_trace._compat.subclasses import has_own_dispatch
from kl_trace._compat.torch_api import FakeTensor, FakeTensorMode, Max, real_tensors, storage_id, without_function_modes
from kl_trace._example.example import dtype_name
from kl_trace._example.origin import refusal
from kl_trace._ir.tape import Ref, Storage, StorageKind, Tape
from kl_trace._sizes.shape_env import SizeEnv, dense_order
from kl_trace._sizes.symbols import Size, size_of

REWRITE = "Express it with other operators, or move it into a Triton kernel."


class Storages:
    """Gives each storage that a trace meets its number on the tape. `names` label constants, by `storage_id`."""

    def __init__(self, tape: Tape, env: SizeEnv, fake_mode: FakeTensorMode, names: Mapping[int, str]) -> None:
        self.tape = tape
        self.env = env
        self._fake_mode = fake_mode
        self._names = names
        # Holding a storage keeps its id from going to another.
        self._numbers: dict[int, tuple[int, torch.UntypedStorage]] = {}
        self._twins: dict[int, torch.Tensor] = {}

    def __contains__(self, fake: torch.Tensor) -> bool:
        return storage_id(fake) in self._numbers

    def ref(self, tensor: torch.Tensor) -> Ref:
        """Where the tape has `tensor`. The reference to a complex one has a further axis, for the two parts."""
        with without_function_modes():
            fake = self.fake(tensor)
            if fake.is_complex():
                if fake.is_conj():
                    raise refusal("keeps or changes a conjugated view", "Call resolve_conj() on it.")
                with real_tensors(), self._fake_mode:
                    fake = torch.view_as_real(fake)
            known = self._numbers.get(storage_id(fake))
            if known is None:
                raise refusal("uses a tensor that an earlier trace left in a cache", "Keep that cache on the module.")
            offset, *strides = unclamped([fake.storage_offset(), *fake.stride()], self.tape.storages[known[0]].shape)
            return Ref(known[0], fake.dtype, tuple(map(size_of, fake.shape)), tuple(strides), offset)

    def adopt(self, fake: torch.Tensor, kind: StorageKind, label: str = "", data: torch.Tensor | None = None) -> Ref:
        """Put the new storage of `fake` on the tape."""
        if fake.dtype != torch.float8_e8m0fnu:  # Generated kernels take that type, as bytes.
            dtype_name(fake.dtype)
        memory = fake.untyped_storage()
        if storage_id(fake) in self._numbers:
            raise refusal(f"calls {self.env.operators[-1]}, which returns an undeclared view", REWRITE)
        sizes = [size_of(size) for size in fake.shape]
        strides = unclamped(fake.stride(), sizes)
        order = list(range(len(sizes))) if 0 in sizes else dense_order(sizes, strides)
        if order is None or size_of(fake.storage_offset()) != 0:
            shape = (size_of(memory.nbytes() // fake.element_size()),)
        else:
            shape = tuple(sizes[axis] for axis in order)
        self._numbers[storage_id(fake)] = (len(self.tape.storages), memory)
        self.tape.storages.append(Storage(kind, fake.dtype, shape, label, data, fake.device))
        return self.ref(fake)

    def fake(self, tensor: torch.Tensor, *, literal: bool = False) -> torch.Tensor:
        """`tensor` as a fake one. A real tensor is a weight or a global, whose storage gets one fake twin."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if has_own_dispatch(type(tensor)):
            raise refusal(f"uses a {type(tensor).__name__}, which has its own operators", "Store plain tensors.")
        if tensor.layout != torch.strided:
            raise refusal(f"uses a tensor with the layout {tensor.layout}", "Store the result of its to_dense().")
        if tensor.is_quantized:
            raise refusal(
                "uses a quantised tensor, such as torch.quantize_per_tensor gives",
                "Store its int_repr() and its scale as plain tensors, or quantise the model with torchao.",
            )
        if tensor.is_meta:
            raise refusal("uses a tensor on the meta device", "Load the model's weights first.")
        with real_tensors():
            if tensor.is_complex():
                pairs = self.fake(torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor), literal=literal)
                with self._fake_mode:
                    return torch.view_as_complex(pairs).conj() if tensor.is_conj() else torch.view_as_complex(pairs)
            if tensor.is_neg():
                raise refusal("uses the imaginary part of a conjugated view", "Call resolve_neg() on it.")
            key = storage_id(tensor)
            if key not in self._twins:
                data = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
                order = dense_order(tensor.shape, tensor.stride())
                if order is not None and tensor.numel() == data.numel():
                    data = data.view([tensor.shape[axis] for axis in order])
                with self._fake_mode:
                    self._twins[key] = twin = torch.empty(data.shape, dtype=data.dtype, device=data.device)
                self.adopt(twin, "constant", "" if literal else self._names.get(key, "constant"), data)
            twin = self._twins[key]
            with self._fake_mode:
                typed = twin if twin.dtype == tensor.dtype else twin.view(-1).view(tensor.dtype)
                return typed.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def unclamped(steps: Sequence[int | torch.SymInt], shape: Sequence[Size]) -> list[Size]:
    """Strides or offsets, with `max(1, size)` written as `size`.

    PyTorch counts each size of `shape` as at least 1 in a stride. That only shows where the storage is empty. It may
    have done so before it merged axes, or before it kept a size from falling below 0.
    """
    found = [size_of(step) for step in steps]
    if all(isinstance(step, int) for step in found):
        return found
    known = {*shape, *(factor for size in shape for factor in sympy.Mul.make_args(size))}
    for at, step in enumerate(found):
        for clamp in () if isinstance(step, int) else step.atoms(Max):
            if len(clamp.args) != 2 or clamp.args[0] != 1:
                continue
            if sizes := [size for size in (clamp.args[1], Max(0, clamp.args[1])) if size in known]:
                found[at] = size_of(sympy.sympify(found[at]).xreplace({clamp: sizes[0]}))
    return found
