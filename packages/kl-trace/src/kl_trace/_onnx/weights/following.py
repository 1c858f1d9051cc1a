"""Follows the operators that the passes and the lowering run on real weights, so that a host can run them again.

No pass needs code of its own for that. Whatever it computes is written down, and whatever it reads on the host, as in
`int(table.max())`, becomes a condition on new weights. A pass that only explores does so under `real_tensors()`, and
then reads what its code relies on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kl_core import Argument, Instruction, Region, can_replay, digest_of
from kl_trace._compat.torch_api import (
    OWN_NAMESPACE,
    OpOverload,
    TorchDispatchMode,
    as_loop,
    decomposition_table,
    is_composite,
    schema_of,
)
from kl_trace._example.layout import is_dense
from kl_trace._interpreter.memory import bytes_of
from kl_trace._ir.tape import leaves, named_arguments
from kl_trace._onnx.weights.provenance import NoRecipe, Provenance, region_of, row_major

aten = torch.ops.aten

# An instruction leaves these arguments out, since the type and layout of its result already show their effect.
_OF_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_SAME_AS = {"clone": "copy", "_to_copy": "copy", "lift_fresh_copy": "copy", "_unsafe_index": "index"}
# These take only a shape from their operands. Each fills its result with this value, or with the argument of this name.
_FILLS: dict[str, Any] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
}
_READS = {"tolist", "numpy", "__array__", "__dlpack__"}
# A constant of up to this many bytes takes less room as a literal than the work that makes it.
_SMALL_BYTES = 1024


@contextlib.contextmanager
def following(provenance: Provenance) -> Iterator[None]:
    """Follow this thread's work on weights."""
    if not provenance.named.storages:
        yield
        return
    with _Reads(provenance), _Operators(provenance):
        yield


class _Reads(TorchFunctionMode):
    """Notes the reads on the host that bypass the dispatcher, such as `tensor.tolist()`."""

    def __init__(self, provenance: Provenance) -> None:
        super().__init__()
        self._provenance = provenance

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS:
            self._provenance.note_read(args[0])
        return func(*args, **(kwargs or {}))


class _Operators(TorchDispatchMode):
    """Runs each operator, and enters its results in the provenance table.

    A view needs no entry, since a `Region` can describe any view of a storage.
    """

    def __init__(self, provenance: Provenance) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._provenance = provenance
        self._taken_apart: set[OpOverload] = set()  # An operator's parts may include that operator again.

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func is aten.lift_fresh.default:  # A tensor of Python's numbers.
            self._provenance.note_made(args)
        if func.is_view or func.overloadpacket is aten.set_ or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        provenance = self._provenance
        operands = leaves((args, kwargs), torch.Tensor)
        roots = provenance.roots(operands)
        if schema_of(func).is_mutable:
            return self._in_place(func, args, kwargs, roots)
        result = func(*args, **kwargs)
        outputs = leaves(result, torch.Tensor)
        if any(provenance.entry(output) is not None for output in outputs):  # A view, though its schema says otherwise.
            return result
        provenance.note_made(outputs)
        try:
            if roots and not outputs:
                self._read(func, args, result)
            elif roots or self._is_worth_recording(func, operands, outputs):
                self._record(func, args, kwargs, outputs)
        except NoRecipe as reason:
            if roots and not self._record_in_parts(func, args, kwargs, outputs):
                provenance.named.fix(roots, str(reason))
        return result

    def _is_worth_recording(
        self, func: OpOverload, operands: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> bool:
        """Whether work that involves no weight goes into the table. Otherwise a recipe that needs it gets a literal.

        Only fills and integer arithmetic do, which numpy repeats to the bit.
        """
        if len(outputs) != 1 or outputs[0].layout != torch.strided or outputs[0].nbytes <= _SMALL_BYTES:
            return False
        if func.overloadpacket.__name__ in _FILLS:
            return True
        if any(tensor.is_floating_point() for tensor in (*operands, *outputs)):
            return False
        return all(self._provenance.entry(tensor) is not None or tensor.nbytes <= _SMALL_BYTES for tensor in operands)

    def _read(self, func: OpOverload, args: Any, result: Any) -> None:
        """Record an operator that returns a Python value, such as `item`, as a condition on new weights."""
        provenance = self._provenance
        if func is aten._local_scalar_dense.default:
            provenance.note_read(args[0])
        elif func is aten.equal.default:
            first, second = map(provenance.operand, args)
            if first != second:
                truth = Region(0, "bool", (), ())
                entry = provenance.add(Instruction("equal", truth, {"x": first, "other": second}), 1)
                provenance.conditions[replace(truth, block=entry)] = digest_of(np.array([result]))
        else:
            raise _no_form(func)

    def _record(self, func: OpOverload, args: Any, kwargs: Any, outputs: Sequence[torch.Tensor]) -> None:
        if func.namespace != "aten" or not all(map(_fills_its_storage, outputs)):
            raise _no_form(func)
        name = func.overloadpacket.__name__
        named = named_arguments(func, args, kwargs)
        for position, output in enumerate(outputs):
            instruction = self._instruction(func, name, named, region_of(output, 0))
            entry = self._provenance.add(replace(instruction, position=position), output.nbytes)
            self._provenance.assign(output, entry)

    def _record_in_parts(self, func: OpOverload, args: Any, kwargs: Any, outputs: Sequence[torch.Tensor]) -> bool:
        """Record an operator as the simpler ones that it stands for. Returns whether it has such a form."""
        steps = _steps_of(func)
        if steps is None or func in self._taken_apart or not outputs or not all(map(_fills_its_storage, outputs)):
            return False
        provenance = self._provenance
        self._taken_apart.add(func)
        try:
            with self:
                parts = leaves(steps(*args, **kwargs), torch.Tensor)
            pairs = list(zip(outputs, parts, strict=True))
            if any(output.shape != part.shape for output, part in pairs):
                return False
            for output, part in pairs:
                entry = None
                if provenance.is_derived(part):
                    copy = self._instruction(func, "copy", {"self": part}, region_of(output, 0))
                    entry = provenance.add(copy, output.nbytes)
                provenance.assign(output, entry)
        except Exception:  # A decomposition may refuse any call, and the weights are then fixed.
            return False
        finally:
            self._taken_apart.remove(func)
        return True

    def _in_place(self, func: OpOverload, args: Any, kwargs: Any, roots: frozenset[int]) -> Any:
        """Run an operator that changes its operands. It is recorded first, while those have their old contents."""
        provenance = self._provenance
        named = named_arguments(func, args, kwargs)
        changed = [one.name for one in schema_of(func).arguments if one.alias_info and one.alias_info.is_write]
        entry = None
        try:
            if roots and (func.namespace != "aten" or changed != ["self"]):
                raise _no_form(func)
            if roots:
                entry = self._written(func, named)
        except NoRecipe as reason:
            provenance.named.fix(roots, str(reason))
        result = func(*args, **kwargs)
        for target in leaves([named[name] for name in changed], torch.Tensor):
            provenance.assign(target, entry)
        return result

    def _written(self, func: OpOverload, named: Mapping[str, Any]) -> int:
        """The entry for the storage of `self`, after `func` has changed that tensor."""
        provenance = self._provenance
        target = named["self"]
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in ("copy", "fill"):
            source = named["src" if name == "copy" else "value"]
            name, named = ("copy", {"self": source}) if torch.is_tensor(source) else ("full", {"fill_value": source})
        place = region_of(target, 0)
        if _fills_its_storage(target):
            return provenance.add(self._instruction(func, name, named, place), target.nbytes)
        part = provenance.add(self._instruction(func, name, named, row_major(place)), target.nbytes)
        old = bytes_of(target)
        arguments: dict[str, Argument] = {"x": provenance.operand(old), "source": replace(row_major(place), block=part)}
        return provenance.add(Instruction("write", place, arguments), old.nbytes)

    def _instruction(self, func: OpOverload, name: str, named: Mapping[str, Any], result: Region) -> Instruction:
        """The instruction for a call of the operator `name`. It raises `NoRecipe` if numpy has no form of that."""
        if name in _FILLS:
            name, named = "full", {"fill_value": named.get(_FILLS[name], _FILLS[name])}
        name = _SAME_AS.get(name, name)
        named = {"x" if key == "self" else key: value for key, value in named.items() if key not in _OF_THE_RESULT}
        dtypes = {result.dtype, *(region_of(tensor, 0).dtype for tensor in leaves(named, torch.Tensor))}
        if not can_replay(name, frozenset(named), frozenset(dtypes)):
            raise _no_form(func)

        def argument(value: Any) -> Argument:
            if isinstance(value, torch.Tensor):
                return self._provenance.operand(value)
            if value is not None and type(value) not in (int, float, bool, str):
                raise _no_form(func)
            return value  # type: ignore[no-any-return]

        common = None
        if name in ("eq", "ne", "lt", "le", "gt", "ge"):
            common = str(torch.result_type(named["x"], named["other"])).removeprefix("torch.")
        lists = {key: tuple(map(argument, value)) for key, value in named.items() if isinstance(value, (list, tuple))}
        arguments = {key: argument(value) for key, value in named.items() if key not in lists}
        return Instruction(name, result, arguments, lists, common)


def _no_form(func: OpOverload) -> NoRecipe:
    return NoRecipe(f"compiling put it through {func.overloadpacket.__name__}, which only PyTorch can repeat")


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() == tensor.nbytes and is_dense(tensor)


def _steps_of(func: OpOverload) -> Callable[..., Any] | None:
    """A function that computes an operator from others, if there is one."""
    if func.namespace == OWN_NAMESPACE:
        return lambda *args, **kwargs: as_loop(func, args, kwargs)
    if func.namespace == "prims":
        return getattr(func.overloadpacket, "impl_aten", None)
    return decomposition_table.get(func)
