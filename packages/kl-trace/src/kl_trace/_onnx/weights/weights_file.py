"""`weights.bin`, which all graphs of a bundle read, and the program that makes its tensors from the module's."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kl_core import (
    WEIGHT_PROGRAM,
    WEIGHTS,
    Derivation,
    Instruction,
    Region,
    WeightProgram,
    WeightRecipe,
    adapter_settings,
    encode_literal,
    tensor_bytes,
)
from kl_trace._onnx.weights.following import following
from kl_trace._onnx.weights.provenance import Provenance, runs_of

_PAGE_BYTES = 4096
_SMALL_ALIGNMENT = 64
_WORD_BYTES = 4  # A backend may read a tensor as whole words.


class WeightsFile:
    """Appends tensors to a bundle's `weights.bin`.

    A tensor that comes from the `module`'s weights is stored once for each way to compute it. Two biases that are both
    zero now are stored twice, since new weights may make them differ. Other tensors never change, so equal ones are
    stored once if several graphs share the file (`shared`).
    """

    def __init__(self, folder: Path, module: torch.nn.Module, *, shared: bool) -> None:
        self._file = folder / WEIGHTS
        self._shared = shared
        self.provenance = Provenance(module)
        self._adapters = {
            name: adapter_settings(config.to_dict())
            for part in module.modules()
            for name, config in vars(part).get("peft_config", {}).items()
        }
        self._offsets: dict[Hashable, int] = {}
        self._derived: dict[int, Region] = {}
        self._file.write_bytes(b"")

    def following(self) -> contextlib.AbstractContextManager[None]:
        """A context manager that records work on weights. All such work must be done inside it."""
        return following(self.provenance)

    def add(self, tensor: torch.Tensor) -> int:
        """Store a tensor in row-major order, and give its offset in the file."""
        if self.provenance.is_derived(tensor):
            if (key := self.provenance.identity(tensor)) not in self._offsets:
                self._offsets[key] = self._append(tensor_bytes(tensor))
                self._derived[self._offsets[key]] = self.provenance.source_of(tensor)
            return self._offsets[key]
        data = tensor_bytes(tensor)
        if not self._shared:
            return self._append(data)
        if (key := hashlib.sha256(data.data).digest()) not in self._offsets:
            self._offsets[key] = self._append(data)
        return self._offsets[key]

    def _append(self, data: np.ndarray[Any, Any]) -> int:
        with self._file.open("ab") as file:
            file.write(bytes(-file.tell() % (_PAGE_BYTES if data.size >= _PAGE_BYTES else _SMALL_ALIGNMENT)))
            offset = file.tell()
            file.write(data.data)
            file.write(bytes(-data.size % _WORD_BYTES))
        return offset

    def write_program(self) -> None:
        """Write the bundle's weight program, once all graphs have added their tensors."""
        provenance = self.provenance
        recipes = _Recipes(provenance)
        stored = tuple((offset, recipes.derivation(region)) for offset, region in self._derived.items())
        conditions = tuple((digest, recipes.derivation(region)) for region, digest in provenance.conditions.items())
        whole = {}
        for offset, region in self._derived.items():
            contents = provenance.table[region.block]
            if contents.instruction.operator == "weight" and runs_of(region) == (0, ((contents.nbytes, 1),)):
                whole[contents.instruction.position] = offset
        weights, blocks = provenance.named.described(whole, recipes.uses)
        literals = tuple(encode_literal(provenance.literals[number]) for number in recipes.literals)
        program = WeightProgram(weights, blocks, tuple(recipes.found), literals, stored, conditions, self._adapters)
        self._file.with_name(WEIGHT_PROGRAM).write_text(program.to_json())


class _Recipes:
    """Cuts recipes out of the table of `provenance`.

    `literals` has the new number of each literal that they use. `uses` has what each reads of the module's blocks.
    """

    def __init__(self, provenance: Provenance) -> None:
        self._table = provenance.table
        self._numbers: dict[str, int] = {}
        self.found: list[WeightRecipe] = []
        self.literals: dict[int, int] = {}
        self.uses: list[list[Region]] = []

    def derivation(self, result: Region) -> Derivation:
        places = {entry: place for place, entry in enumerate(self._in_order(result.block))}
        blocks: list[int] = []
        self.uses.append([])

        def moved(item: Any) -> Any:
            if not isinstance(item, Region):
                return item
            if (source := self._table[item.block].instruction).operator == "weight":
                self.uses[-1].append(replace(item, block=source.position))
            return replace(item, block=places[item.block])

        instructions = []
        for place, entry in enumerate(places):
            made = self._table[entry].instruction
            if made.operator == "weight":
                instructions.append(Instruction("weight", position=len(blocks)))
                blocks.append(made.position)
            elif made.operator == "literal":
                position = self.literals.setdefault(made.position, len(self.literals))
                instructions.append(Instruction("literal", position=position))
            else:
                assert made.result is not None
                arguments = {name: moved(item) for name, item in made.arguments.items()}
                lists = {name: tuple(map(moved, items)) for name, items in made.lists.items()}
                filled = replace(made.result, block=place)
                instructions.append(replace(made, result=filled, arguments=arguments, lists=lists))
        recipe = WeightRecipe(tuple(instructions), moved(result))
        if (key := repr(recipe)) not in self._numbers:
            self._numbers[key] = len(self.found)
            self.found.append(recipe)
        return Derivation(self._numbers[key], tuple(blocks))

    def _in_order(self, last: int) -> list[int]:
        """The entries that `last` is computed from, each after its operands. Equal layers give the same order."""
        done: dict[int, None] = {}
        waiting = [last]
        while waiting:
            operands = self._table[waiting[-1]].instruction.operands
            if missing := [operand.block for operand in operands if operand.block not in done]:
                waiting += reversed(missing)
            else:
                done[waiting.pop()] = None
        return list(done)
