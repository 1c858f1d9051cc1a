"""Checks the weights that a user gives, and computes the tensors of `weights.bin` that they change."""

from __future__ import annotations

import collections
import difflib
import functools
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kl_core._arrays.views import dense_strides
from kl_core._errors import BundleError, InputError, UsageError
from kl_core._run.state import first_value
from kl_core._spec.domain import format_shape
from kl_core._spec.weight_program import Derivation, Region, WeightProgram, digest_of
from kl_core._store.bundle import WEIGHT_PROGRAM, WEIGHTS, Bundle
from kl_core._store.new_weights import NewBytes, require_known_files
from kl_core._weights.adapters import Adapters
from kl_core._weights.given import Array, GivenWeight, given_weights
from kl_core._weights.replay import bytes_in, run_recipe, view_in

_MAX_THREADS = 16
_PIECE_BYTES = 16 << 20
_GLANCE_BYTES = 4096
_COMPILE = "Compile the model with these weights."


def read_program(bundle: Bundle) -> WeightProgram:
    """The bundle's weight program. It refuses a bundle that cannot take new weights."""
    if bundle.shared is not None:
        raise UsageError("This is one graph of a bundle.", "Load the weights into the whole model.")
    if WEIGHT_PROGRAM not in bundle.manifest.files:
        raise BundleError(
            f"{bundle.manifest.name!r} was compiled by an earlier release, which did not record where its weights "
            "came from.",
            "Compile it again. From then on it takes new weights.",
        )
    require_known_files(bundle.manifest)
    file = bundle.file(WEIGHT_PROGRAM)
    return WeightProgram.from_json(file.read_bytes(), str(file))


class Refit:
    """Checks the weights of one `load_weights` call, and works out which bytes of `weights.bin` they change.

    A block is one storage of the PyTorch module, which tied weights and views share. A stored tensor is an entry of
    `weights.bin`, which a recipe computes from blocks. `earlier` has the stored tensors that earlier calls changed.
    """

    def __init__(self, program: WeightProgram, bundle: Bundle, earlier: NewBytes, weights: Any, prefix: str) -> None:
        if not isinstance(prefix, str):
            raise UsageError(f"prefix={prefix!r:.60} is not valid.", 'Give a text, such as "model.".')
        self._program = program
        self._bundle = bundle
        self._earlier = earlier
        # The names of the tensors in each block, with their places in it.
        self._parts: dict[int, dict[str, Region]] = collections.defaultdict(dict)
        for name, weight in program.weights.items():
            if weight.region is not None:
                self._parts[weight.region.block][name] = weight.region
        given = {prefix + name: one for name, one in given_weights(weights).items()}
        self._given = {self._checked(name, one): one for name, one in given.items()}
        if renamed := self._given.keys() - given.keys():
            self._adapters.require_replacement(renamed, weights)

    def changes(self) -> dict[int, Array]:
        """The new bytes of each stored tensor that changes, by its offset. They share no memory with the user's."""
        program = self._program
        touched = {block for block, parts in self._parts.items() if not self._given.keys().isdisjoint(parts)}
        kept = {block for block in touched if not self._is_replaceable(block)}
        replaced = touched - kept
        stored = {offset: made for offset, made in program.stored if replaced.intersection(made.blocks)}
        conditions = [(digest, made) for digest, made in program.conditions if replaced.intersection(made.blocks)]
        needed: dict[int, Derivation] = {}
        for made in (*stored.values(), *(made for _, made in conditions)):
            needed |= dict.fromkeys(made.blocks, made)
        for block, made in needed.items():
            self._require_source(block, made)
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
            list(pool.map(self._require_unchanged, sorted(kept)))
            blocks = dict(zip(needed, pool.map(self._contents, needed), strict=True))
            list(pool.map(lambda condition: self._require_condition(condition, blocks), conditions))
            found = pool.map(lambda offset: self._if_changed(offset, stored[offset], blocks), stored)
            changed = {offset: data for offset, data in zip(stored, found, strict=True) if data is not None}
            self._require_backends_agree({offset: stored[offset] for offset in changed})
            # A recipe of one instruction only takes an input, so its result may still be the user's own memory.
            borrowed = [offset for offset in changed if len(program.recipes[stored[offset].recipe].instructions) == 1]
            return changed | _copies({offset: changed[offset] for offset in borrowed}, pool)

    def _checked(self, name: str, given: GivenWeight) -> str:
        """The model's name for a given tensor, once its type and its shape are found to fit."""
        weights = self._program.weights
        if name not in weights:
            if len(self._adapters.weights_saved_as(name)) != 1:
                raise self._unknown(name)
            (name,) = self._adapters.weights_saved_as(name)
        expected = weights[name]
        if (given.dtype, given.shape) != (expected.dtype, expected.shape):
            remedy = f"Convert it to {expected.dtype}."
            if given.shape != expected.shape:
                remedy = "Check that these weights are for this model. Other shapes need a new compile."
            raise InputError(
                f"The weight {name!r}: expected {expected.dtype} {format_shape(expected.shape)}, "
                f"got {given.dtype} {format_shape(given.shape)}.",
                remedy,
            )
        return name

    @functools.cached_property
    def _adapters(self) -> Adapters:
        return Adapters(self._program.weights, self._program.adapters)

    def _unknown(self, name: str) -> InputError:
        known = list(self._program.weights)
        remedy = "Use the names of the state_dict of the module that was compiled."
        if parts := [other for other in known if other.startswith(f"{name}.")]:
            remedy = f"The model has it quantised, as {_listed(parts)}. Quantise the new one in the same way."
        elif several := self._adapters.weights_saved_as(name):
            remedy = f"Name its adapter: {_listed(several)}."
        elif longer := [other for other in known if other.endswith(f".{name}")]:
            remedy = (
                f"If you mean {longer[0]!r}, put {longer[0].removesuffix(name)!r} at the start of prefix= (--prefix)."
            )
        elif shorter := max((other for other in known if name.endswith(f".{other}")), key=len, default=None):
            remedy = f"If you mean {shorter!r}, remove {name.removesuffix(shorter)!r:.200} from the start of each name."
        elif close := difflib.get_close_matches(name[:200], known, 1):
            remedy += f" The nearest is {close[0]!r}."
        return InputError(f"{self._bundle.manifest.name!r} has no weight {name!r:.300}.", remedy)

    def _is_replaceable(self, block: int) -> bool:
        return self._program.blocks[block].state is None and self._program.blocks[block].why_fixed is None

    def _given_in(self, block: int) -> dict[str, Region]:
        return {name: region for name, region in self._parts[block].items() if name in self._given}

    def _missing_in(self, block: int) -> list[str]:
        """The names in a block that were not given. One of several names for a tied weight is enough."""
        covered = set(self._given_in(block).values())
        return [name for name, region in self._parts[block].items() if region not in covered]

    def _names_behind(self, made: Derivation) -> str:
        """For a message, the given names from which a tensor is computed."""
        return _listed(name for block in made.blocks for name in self._given_in(block))

    def _require_source(self, block: int, made: Derivation) -> None:
        """Raise if `made` needs a part of this block that was not given, and that the bundle does not store."""
        if self._program.blocks[block].stored_at is None and (missing := self._missing_in(block)):
            others = [name for other in made.blocks for name in self._missing_in(other)]
            raise InputError(
                f"The model stores a tensor that is computed from {self._names_behind(made)} and from "
                f"{_listed(missing)}, which was not given.",
                f"Pass {_listed(others)} too, or the whole state_dict.",
            )

    def _require_unchanged(self, block: int) -> None:
        """Raise if a state or a fixed weight is given with another value than the one that was compiled."""
        described = self._program.blocks[block]
        for name, region in self._given_in(block).items():
            data = self._given[name].read()
            if described.state is not None:
                if not _are_equal(data, bytes_in(first_value(self._bundle, described.state), region)):
                    raise InputError(
                        f"{name!r} is state, which the model changes as it runs, and is not given as it was compiled.",
                        "Leave it out, and set it with set_state.",
                    )
            elif digest_of(data) != self._program.weights[name].digest:
                raise InputError(
                    f"The weight {name!r} cannot change, since {described.why_fixed}.",
                    "Leave it out, or compile the model with these weights.",
                )

    def _contents(self, block: int) -> Array:
        """The new bytes of one of the module's blocks."""
        described = self._program.blocks[block]
        parts: dict[Region, tuple[str, Array]] = {}
        for name, region in self._given_in(block).items():
            data = self._given[name].read()
            first, tied = parts.setdefault(region, (name, data))
            if not _are_equal(data, tied):
                raise InputError(
                    f"{first!r} and {name!r} are one tensor in the compiled model, and were given different values.",
                    "Pass one of them. If they are no longer tied, compile the model again.",
                )
        for region, (_, data) in parts.items():
            if len(parts) == 1 and data.size == described.nbytes and _is_row_major(region):
                return data
        if described.stored_at is None:
            contents = np.zeros(described.nbytes, np.uint8)
        else:
            contents = np.array(self._present(described.stored_at, described.nbytes))
        for region, (_, data) in parts.items():
            target = view_in(contents, region)
            target[...] = data.view(target.dtype).reshape(region.shape)
        return contents

    def _computed(self, made: Derivation, blocks: Mapping[int, Array]) -> Array:
        recipe = self._program.recipes[made.recipe]
        try:
            return run_recipe(recipe, [blocks[block] for block in made.blocks], self._program.literals)
        except IndexError as error:
            raise InputError(
                f"Precomputing from {self._names_behind(made)} meets an index out of range: {error}.",
                "Pass weights with which the module runs.",
            ) from None

    def _require_condition(self, condition: tuple[str, Derivation], blocks: Mapping[int, Array]) -> None:
        """Raise if the new weights change a value that the compiler has read, such as a table's largest index."""
        digest, made = condition
        if digest_of(self._computed(made, blocks)) != digest:
            raise InputError(
                f"The new values of {self._names_behind(made)} lack a property that the compiled code relies on, such "
                "as their range, their order or being finite.",
                _COMPILE,
            )

    def _if_changed(self, offset: int, made: Derivation, blocks: Mapping[int, Array]) -> Array | None:
        data = self._computed(made, blocks)
        return None if _are_equal(data, self._present(offset, data.size)) else data

    def _present(self, offset: int, size: int) -> Array:
        """The bytes that the model now has for a stored tensor."""
        return self._earlier[offset] if offset in self._earlier else self._file[offset : offset + size]

    @functools.cached_property
    def _file(self) -> Array:
        return np.memmap(self._bundle.file(WEIGHTS), np.uint8, "r")

    def _require_backends_agree(self, changed: Mapping[int, Derivation]) -> None:
        for graph in self._bundle.manifest.graphs:
            for backend, record in graph.backends.items():
                if record.weights is not None and (fixed := changed.keys() & record.weights.fixed):
                    raise InputError(
                        f"The backend {backend!r} has built the values of {self._names_behind(changed[min(fixed)])} "
                        "into its graph.",
                        f"{_COMPILE} Without that backend, they can be replaced.",
                    )


def _listed(names: Iterable[str]) -> str:
    first = list(dict.fromkeys(names))
    return ", ".join(map(repr, first[:4])) + (", ..." if len(first) > 4 else "")


def _is_row_major(region: Region) -> bool:
    axes = zip(region.shape, region.strides, dense_strides(region.shape, 1), strict=True)
    return region.offset == 0 and all(size == 1 or stride == dense for size, stride, dense in axes)


def _pieces(size: int) -> list[slice]:
    return [slice(start, start + _PIECE_BYTES) for start in range(0, size, _PIECE_BYTES)]


def _are_equal(first: Array, second: Array) -> bool:
    """Whether two runs of bytes of one length are equal. The start is compared first, as most differ there."""
    if first.ctypes.data == second.ctypes.data:
        return True
    return all(np.array_equal(first[piece], second[piece]) for piece in (slice(_GLANCE_BYTES), *_pieces(first.size)))


def _copies(tensors: NewBytes, pool: ThreadPoolExecutor) -> dict[int, Array]:
    """Copy each tensor. The first write to new memory is slow, so several threads share the work."""
    copies = {offset: np.empty(data.size, np.uint8) for offset, data in tensors.items()}
    pieces = [(copies[offset][piece], data[piece]) for offset, data in tensors.items() for piece in _pieces(data.size)]
    list(pool.map(lambda pair: np.copyto(*pair), pieces))
    return copies
