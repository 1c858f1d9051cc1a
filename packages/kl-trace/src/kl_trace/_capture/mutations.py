"""Computes what an in-place operator writes, with operators that change nothing: `add` for `add_` and `add(out=)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.complex_numbers import involves_complex
from kl_trace._capture.storages import REWRITE
from kl_trace._compat.torch_api import OpOverload, schema_of
from kl_trace._example.origin import refusal
from kl_trace._ir.tape import leaves

aten = torch.ops.aten


def new_contents(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that `func` changes, and what it writes to each. It must run under the recorder."""
    changed = [slot for slot in schema_of(func).arguments if slot.alias_info is not None and slot.alias_info.is_write]
    targets = [kwargs[slot.name] if slot.kwarg_only else args[0] for slot in changed]
    packet = func.overloadpacket
    if packet is aten.copy_:
        results = [args[1]]
    elif packet in (aten.fill_, aten.zero_):
        value = args[1] if len(args) > 1 else 0
        results = [value if isinstance(value, Tensor) else torch.full_like(args[0], value)]
    elif (pure := _without_mutation(func, changed)) is not None:
        outputs = {slot.name for slot in changed}
        options = {name: value for name, value in kwargs.items() if name not in outputs}
        results = leaves(pure(*args, **options), Tensor)
        _require_fit(func, targets, results)
    else:
        raise refusal(f"changes a tensor with {func}, which cannot be exported", REWRITE)
    for at, (target, result) in enumerate(zip(targets, results, strict=True)):
        if involves_complex((target, result), {}):  # A write on the tape converts only between real types.
            results[at] = result.to(target.dtype, copy=True)
    return targets, results


def _require_fit(func: OpOverload, targets: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    if any(target.shape != result.shape for target, result in zip(targets, results, strict=True)):
        raise refusal(f"has {func} resize its output", "Allocate the output with its final shape.")
    if torch.Tag.pointwise in func.tags and not torch.can_cast(results[0].dtype, targets[0].dtype):
        raise refusal(
            f"has {func} write {results[0].dtype} into {targets[0].dtype}, which PyTorch refuses",
            "Convert the tensor first, or give the example the types that the model takes.",
        )


def _without_mutation(func: OpOverload, changed: Sequence[Any]) -> Any:
    """The overload that takes the same operands as `func` and returns its result, or None."""
    name = func.overloadpacket.__name__
    arguments = schema_of(func).arguments
    if all(slot.kwarg_only for slot in changed):  # As in `add(out=)`, whose `out` is no operand.
        outputs = {slot.name for slot in changed}
        arguments = [slot for slot in arguments if slot.name not in outputs]
    elif [slot.name for slot in changed] == [arguments[0].name] and name.endswith("_"):
        name = f"__{name[3:]}" if name.startswith("__i") else name[:-1]  # `__iand__` gives `__and__`.
    else:
        return None
    packet = getattr(aten, name, None) if func.namespace == "aten" else None
    if packet is None:
        return None
    for overload in (getattr(packet, which) for which in packet.overloads()):
        schema = schema_of(overload)
        if not schema.is_mutable and _names_and_types(schema.arguments) == _names_and_types(arguments):
            return overload
    return None


def _names_and_types(arguments: Sequence[Any]) -> list[tuple[str, str]]:
    return [(slot.name, str(slot.type)) for slot in arguments]
