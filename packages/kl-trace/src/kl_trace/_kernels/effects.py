"""Finds which pointer parameters a kernel may write through, from its Triton IR.

An operator that takes a pointer, and that is not known only to read or to pass it on, counts as a write.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kl_trace._compat.triton_api import make_backend, mlir
from kl_trace._kernels.archs import Arch

_READS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather", "tt.print"}
_READS |= {"ttg.async_copy_global_to_local", "ttng.async_tma_copy_global_to_local", "ttng.async_tma_gather"}  # Gluon's.
_FORWARDS = {
    *("tt.addptr", "tt.splat", "tt.unsplat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.bitcast"),
    *("tt.join", "tt.split", "tt.cat", "tt.make_tensor_ptr", "tt.advance", "tt.make_tensor_descriptor", "arith.select"),
    "ttg.convert_layout",
}


@dataclass(frozen=True)
class Effects:
    """What a kernel does with its pointers.

    The entry function has `pointer_count` pointer and descriptor parameters, and `written` has positions among those.
    `loads_pointers` says whether it also uses addresses that it loads from memory or gets as integers.
    """

    written: frozenset[int]
    pointer_count: int
    loads_pointers: bool


def _is_pointer(value: Any) -> bool:
    kind = str(value.get_type())
    return "!tt.ptr" in kind or "!tt.tensordesc" in kind


class _Flow:
    """Follows pointers through the operations of a kernel's IR."""

    def __init__(self) -> None:
        self.sources: dict[int, set[int]] = collections.defaultdict(set)
        self.pointers: set[int] = set()
        self.written: list[int] = []
        self.loaded: set[int] = set()
        self.made_from_integers: list[int] = []
        self.escaped: set[int] = set()
        self.arguments: dict[int, list[int]] = {}
        self.exits: dict[int, list[int]] = {}

    def _id(self, value: Any) -> int:
        if _is_pointer(value):
            self.pointers.add(value.id())
        return int(value.id())

    def _link(self, targets: Iterable[int], sources: Iterable[int]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self.sources[target].add(source)

    def visit(self, op: Any) -> None:
        """Note where the results of `op` come from. MLIR's walk visits an operator after those inside it."""
        name = op.get_name()
        operands = [self._id(op.get_operand(i)) for i in range(op.get_num_operands())]
        results = [self._id(op.get_result(i)) for i in range(op.get_num_results())]
        regions = [op.get_region(i).id() for i in range(op.get_num_regions())]
        if (block := op.get_block()) is not None and block.get_parent().id() not in self.arguments:
            found = [self._id(block.get_argument(i)) for i in range(block.get_num_arguments())]
            self.arguments[block.get_parent().id()] = found
        if name == "scf.yield":
            self.exits[block.get_parent().id()] = operands
        elif name == "scf.condition":
            self.exits[block.get_parent().id()] = operands[1:]  # The first is the condition itself.
        elif name == "scf.for":
            carried = self.arguments[regions[0]][1:]
            self._link(carried, operands[3:])
            self._link(carried, self.exits[regions[0]])
            self._link(results, carried)
        elif name == "scf.while":
            self._link(self.arguments[regions[0]], operands)
            self._link(self.arguments[regions[0]], self.exits[regions[1]])
            self._link(self.arguments[regions[1]], self.exits[regions[0]])
            self._link(results, self.exits[regions[0]])
        elif name == "scf.if":
            if results:
                for region in regions:
                    self._link(results, self.exits[region])
        elif name in _READS:
            self.loaded.update(results)
        else:
            for result in results:
                self.sources[result].update(operands)
            if name == "tt.ptr_to_int":
                self.escaped.update(results)
            if name == "tt.int_to_ptr":
                self.made_from_integers += results
            if name not in _FORWARDS:
                self.written += operands

    def origins(self, values: Iterable[int], *, only_pointers: bool) -> set[int]:
        """`values`, and all values that they may come from."""
        found: set[int] = set()
        queue = list(values)
        while queue:
            value = queue.pop()
            if value not in found and (value in self.pointers or not only_pointers):
                found.add(value)
                queue += self.sources[value]
        return found


def analyse(ttir_path: str, arch: Arch) -> Effects:
    """The effects of the kernel whose Triton IR is in this file."""
    context = mlir.context()
    mlir.load_dialects(context)
    make_backend(arch.target).load_dialects(context)
    module = mlir.parse_mlir_module(ttir_path, context)
    module.context = context
    flow = _Flow()
    module.walk(flow.visit)
    entry = module.get_function(module.get_entry_func_name())
    parameters = [entry.args(i) for i in range(entry.get_num_args())]
    pointers = [parameter.id() for parameter in parameters if _is_pointer(parameter)]
    written = flow.origins(flow.written, only_pointers=True)
    # An address that owes nothing to a parameter's address came from memory or from the host.
    foreign = any(not flow.origins([p], only_pointers=False) & flow.escaped for p in flow.made_from_integers)
    positions = frozenset(at for at, pointer in enumerate(pointers) if pointer in written)
    return Effects(positions, len(pointers), foreign or bool(flow.loaded & flow.pointers))
