"""Checks that a tape is well formed, so that a pass which breaks one is named at once.

The passes rely on these rules:

- Each storage number exists. A storage has `data` if and only if it is a constant.
- A reference has one stride for each size. If it and its storage have fixed sizes, it lies inside that storage,
  unless the model itself has made a view that does not.
- A computed storage is written before it is read.
- An operator changes none of its arguments, takes no real tensor, and puts each output into a storage of its own.
- Launches have distinct ids. A launch's pointers and `written` positions lead to storages that it has.
- `shared` lists constants, and `handed` lists inputs.

Some things look wrong and are allowed. An `empty` storage may be read before any write, as `torch.empty` may. A tensor
with no elements lies anywhere, and needs no writer. A reference may have another dtype than its storage, as a pair of
int32 that stands for an int64 has, so extents are compared in bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from kl_trace._compat.torch_api import schema_of
from kl_trace._ir.tape import KernelLaunch, Operation, Ref, Storage, Tape, Write, leaves, pointers_of, writes


class MalformedTape(AssertionError):
    """A fault in kernel-lens itself. It is no `KernelLensError`, so that nothing takes it for a refusal and goes on."""


WorksInPlace = Callable[[Operation], bool]
"""Tells which operators may have an existing tensor as their output, as scatters may after `scatter_in_place`."""


def verify_tape(tape: Tape, step: str, works_in_place: WorksInPlace | None = None) -> None:
    """Raise `MalformedTape` at the first rule that `tape` breaks. It takes one walk over the tape.

    `step` names what made the tape, for the message.
    """
    _Verifier(tape, step, works_in_place).run()


def _lies_outside(ref: Ref, storage: Storage) -> bool:
    """Whether an element of `ref` lies outside `storage`. It is False where a size is dynamic."""
    if 0 in ref.sizes or not ref.is_static or not all(isinstance(size, int) for size in storage.shape):
        return False
    steps = [(size - 1) * stride for size, stride in zip(ref.sizes, ref.strides, strict=False)]
    first = ref.offset + sum(step for step in steps if step < 0)
    last = ref.offset + sum(step for step in steps if step > 0)
    return bool(first < 0 or (last + 1) * ref.dtype.itemsize > math.prod(storage.shape) * storage.dtype.itemsize)


class _Verifier:
    """Walks a tape in order, and keeps track of the storages that have been written."""

    def __init__(self, tape: Tape, step: str, works_in_place: WorksInPlace | None) -> None:
        self._tape = tape
        self._step = step
        self._works_in_place = works_in_place
        self._written: set[int] = set()
        self._launch_ids: set[int] = set()
        self._place = "the list of storages"

    def run(self) -> None:
        self._check_storages()
        for position, event in enumerate(self._tape.events):
            self._place = f"event {position} (from {event.origin})"
            if isinstance(event, Operation):
                self._check_operation(event)
            elif isinstance(event, Write):
                self._check_read(event.source)
                self._check_ref(event.target)
            else:
                self._check_launch(event)
            self._written.update(writes(event))
        self._place = "the results"
        for ref in self._tape.results:
            self._check_read(ref)

    def _fault(self, problem: str) -> MalformedTape:
        return MalformedTape(
            f"The tape after {self._step} is malformed. In {self._place}, {problem}. "
            "This is a fault in kernel-lens. KERNEL_LENS_PRINT_TAPE=1 prints the tape after each pass."
        )

    def _check_storages(self) -> None:
        for number, storage in enumerate(self._tape.storages):
            if storage.kind == "constant" and storage.data is None:
                raise self._fault(f"the constant %{number} has no data")
            if storage.kind != "constant" and storage.data is not None:
                raise self._fault(f"%{number} has data, but its kind is {storage.kind!r}")
        for number in self._tape.shared:
            self._check_exists(number)
            if self._tape.storages[number].kind != "constant":
                raise self._fault(f"the shared state %{number} is no constant")
        for number in self._tape.handed:
            self._check_exists(number)
            if self._tape.storages[number].kind != "input":
                raise self._fault(f"%{number} is handed to the stage, but is no input")

    def _check_operation(self, event: Operation) -> None:
        if schema_of(event.op).is_mutable:
            raise self._fault(f"{event.op} changes an argument")
        operands = leaves((event.args, event.kwargs), (Ref, torch.Tensor))
        for operand in operands:
            if isinstance(operand, torch.Tensor):
                raise self._fault(f"{event.op} takes a real tensor in place of a reference")
            self._check_read(operand)
        outputs = [ref for ref in event.outputs if ref is not None]
        for ref in outputs:
            self._check_ref(ref)
        works_in_place = self._works_in_place
        if works_in_place is not None and works_in_place(event):
            return
        taken = {operand.storage for operand in operands}
        for ref in outputs:
            outlasts_run = self._tape.storages[ref.storage].kind in ("input", "constant")
            if outlasts_run or ref.storage in self._written or ref.storage in taken:
                raise self._fault(f"the output %{ref.storage} of {event.op} is not a new storage")
            taken.add(ref.storage)

    def _check_launch(self, launch: KernelLaunch) -> None:
        if launch.id in self._launch_ids:
            raise self._fault(f"the id {launch.id} belongs to an earlier launch too")
        self._launch_ids.add(launch.id)
        positions = range(len(launch.storages))
        for position in launch.written:
            if position not in positions:
                raise self._fault(f"the launch writes its storage number {position}, but has only {len(positions)}")
        for pointer in pointers_of(launch.call):
            if pointer.buffer is not None and pointer.buffer not in positions:
                raise self._fault(f"a pointer leads to storage number {pointer.buffer} of only {len(positions)}")
        for position, number in enumerate(launch.storages):
            self._check_exists(number)
            if position not in launch.written:  # A generated launch may be the first to write a computed storage.
                self._check_has_contents(number)

    def _check_read(self, ref: Ref) -> None:
        self._check_ref(ref)
        if 0 not in ref.sizes:
            self._check_has_contents(ref.storage)

    def _check_has_contents(self, number: int) -> None:
        storage = self._tape.storages[number]
        if storage.kind == "computed" and number not in self._written and 0 not in storage.shape:
            raise self._fault(f"%{number} is read before anything has written it")

    def _check_exists(self, number: int) -> None:
        if not 0 <= number < len(self._tape.storages):
            raise self._fault(f"the storage %{number} does not exist")

    def _check_ref(self, ref: Ref) -> None:
        self._check_exists(ref.storage)
        if len(ref.sizes) != len(ref.strides):
            raise self._fault(f"{ref} does not have one stride for each size")
        storage = self._tape.storages[ref.storage]
        if _lies_outside(ref, storage):
            raise self._fault(f"{ref} reaches outside its storage, which is {storage.dtype} {list(storage.shape)}")
