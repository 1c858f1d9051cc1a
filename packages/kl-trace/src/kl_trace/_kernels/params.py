"""Lays out a cubin's parameters as Triton's launcher does, and checks them against its PTX."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from kl_core import Expr, Param, TensorMap, TraceError, ValidationError
from kl_trace._ir.call import Descriptor, Pointer, Varying
from kl_trace._kernels.binding import Binding, Leaf
from kl_trace._kernels.compiler import Compiled

# Triton numbers three element types of a tensor map as the GPU does, and the driver wants its own numbers.
_DRIVER_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}
_TFLOAT32 = 11
_PTX_PARAM = re.compile(r"\.param\s+(?:\.align \d+\s+)?\.[a-z]+(\d+)\s+(\.ptr)?[^,\[]*(?:\[(\d+)\])?")


def lay_out(binding: Binding, compiled: Compiled) -> list[tuple[Leaf, list[Param]]]:
    """Each leaf, with the parameters that it becomes."""
    layouts = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    return [(leaf, list(_params(binding, leaf, layouts))) for leaf in binding.leaves]


def written_buffers(binding: Binding, compiled: Compiled, place: str) -> set[int]:
    """Which of a launch's storages its kernel may write."""
    effects = compiled.effects
    if effects.loads_pointers:
        raise TraceError(
            f"Kernel {binding.call.name!r}, launched at {place}, makes pointers from stored addresses, "
            "which differ in each run.",
            "Pass the tensors themselves, as a tuple if there are many.",
        )
    buffers = [p.buffer for _, params in lay_out(binding, compiled) for p in params if p.kind != "scalar"]
    understood = len(buffers) == effects.pointer_count
    return {b for at, b in enumerate(buffers) if b is not None and (at in effects.written or not understood)}


def _params(binding: Binding, leaf: Leaf, layouts: Iterator[dict[str, Any]]) -> Iterator[Param]:
    value = leaf.value
    if leaf.type == "constexpr":
        return
    if isinstance(value, Pointer):
        yield Param(leaf.name, "pointer", value.dtype, value.offset, value.buffer, leaf.aligned, None, value.fault_word)
    elif isinstance(value, Descriptor):
        yield from _descriptor(leaf.name, value, next(layouts, None))
    elif leaf.type.startswith("*"):
        if value is not None:
            raise TraceError(
                f"Kernel {binding.call.name!r} gets a number as the pointer {leaf.name}.", "Pass a tensor."
            )
        yield Param(leaf.name, "pointer", "uint8", Expr.of(0))
    elif isinstance(value, Varying):
        yield Param(leaf.name, "scalar", leaf.type, value.value, aligned=leaf.aligned)
    elif "f" in leaf.type:
        yield Param(leaf.name, "scalar", leaf.type, Expr.of(float(value)))
    else:
        signed = (int(value) + 2**63) % 2**64 - 2**63
        yield Param(leaf.name, "scalar", leaf.type, Expr.of(signed), aligned=leaf.aligned)


def _descriptor(name: str, descriptor: Descriptor, layout: dict[str, Any] | None) -> Iterator[Param]:
    """The parameters that a host descriptor becomes: a TMA tensor map, or with no `layout` a pointer and scalars."""

    def scalars(part: str, kind: str) -> list[Param]:
        sizes = getattr(descriptor, part)
        return [Param(f"{name}.{part}[{axis}]", "scalar", kind, size) for axis, size in enumerate(sizes)]

    base = descriptor.base
    nan_fill = descriptor.settings["padding"] == "nan"
    rounds = descriptor.settings.get("round_f32_to_tf32")
    if layout is None:
        yield Param(name, "pointer", base.dtype, base.offset, base.buffer, aligned=True)
        yield from (*scalars("shape", "i64"), *scalars("strides", "i64"))
        flags = {"padding": nan_fill}
        if rounds is not None:
            flags["round"] = rounds
        yield from (Param(f"{name}.{flag}", "scalar", "i1", Expr.of(int(on))) for flag, on in flags.items())
    else:
        shape = descriptor.shape
        if layout.get("is_im2col"):
            raise TraceError(f"The descriptor {name} is of the im2col kind.", "Use a tiled descriptor.")
        if layout["fp4_padded"]:
            shape = (*shape[:-1], Expr.call("mul", shape[-1], 2))
        element = _TFLOAT32 if rounds else _DRIVER_ELEMENT_TYPES.get(layout["elem_type"], layout["elem_type"])
        box = tuple(layout["block_size"])
        tensor_map = TensorMap(
            element, layout["elem_size"], layout["swizzle"], box, shape, descriptor.strides, nan_fill
        )
        yield Param(name, "tensor_map", base.dtype, base.offset, base.buffer, True, tensor_map)
    yield from (*scalars("shape", "i32"), *scalars("strides", "i64"))


def check_against_ptx(name: str, params: Sequence[Param], ptx: str) -> None:
    """Raise unless the PTX entry takes these parameters, and then the two scratch pointers."""
    entry = re.search(r"\.entry \S+?\((.*?)\)", ptx, re.S)
    found = [
        (max(int(bits) // 8, 1) * int(count or 1), bool(pointer))
        for bits, pointer, count in _PTX_PARAM.findall(entry[1] if entry else "")
    ]
    expected = [*((param.size, param.kind == "pointer") for param in params), (8, True), (8, True)]
    if found != expected:
        at = next((i for i, pair in enumerate(zip(found, expected, strict=False)) if pair[0] != pair[1]), len(params))
        raise ValidationError(
            f"The cubin of kernel {name!r} takes {len(found)} parameters, which differ from the {len(expected)} "
            f"that the plugin would pass at {params[at].name if at < len(params) else 'the scratch pointers'}.",
            "This Triton lays out parameters in a new way. Use Triton 3.6 to 3.9, or upgrade kernel-lens.",
        )
