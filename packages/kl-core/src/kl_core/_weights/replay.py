"""Runs the recipes of a weight program."""

from __future__ import annotations

import base64
import functools
import inspect
import math
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from kl_core._spec.weight_program import Argument, Instruction, Region, WeightRecipe
from kl_core._weights.operators import MOVING, PROMOTED, PROMOTING, TESTING, Array

_OPERATORS: dict[str, Callable[..., Any]] = PROMOTING | TESTING | MOVING


@functools.cache
def _numpy_type(name: str) -> np.dtype[Any]:
    if hasattr(np, name) or name == "bool":
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]


@functools.cache
def can_replay(operator: str, parameters: Collection[str], dtypes: Collection[str]) -> bool:
    """Whether there is a numpy form of this operator, with these parameters and for tensors of these types."""
    try:
        inspect.signature(_OPERATORS[operator]).bind(**dict.fromkeys(parameters))
        return all(_numpy_type(name).kind != "c" for name in dtypes)
    except (KeyError, TypeError, AttributeError):
        return False


def encode_literal(data: bytes) -> str:
    """Encode a constant's bytes as text for a weight program: compressed, and then in base64."""
    return base64.b64encode(zlib.compress(data)).decode()


def view_in(block: Array, region: Region) -> Array:
    """The tensor `region` of a block of bytes. numpy refuses one that does not lie inside."""
    dtype = _numpy_type(region.dtype)
    if 0 in region.shape:
        return np.empty(region.shape, dtype)
    strides = [stride * dtype.itemsize for stride in region.strides]
    return np.ndarray(region.shape, dtype, block, region.offset * dtype.itemsize, strides)


def bytes_in(block: Array, region: Region) -> Array:
    """The bytes of the tensor `region` in row-major order. If it is contiguous, they are a view of `block`."""
    return np.ascontiguousarray(view_in(block, region)).reshape(-1).view(np.uint8)


def run_recipe(recipe: WeightRecipe, inputs: Sequence[Array], literals: Sequence[str]) -> Array:
    """The bytes of the recipe's result. They are new memory, unless its only instruction takes an input."""
    last_use = {region.block: at for at, step in enumerate(recipe.instructions) for region in step.operands}
    blocks: dict[int, Array] = {}
    for at, instruction in enumerate(recipe.instructions):
        if instruction.operator == "weight":
            blocks[at] = inputs[instruction.position]
        elif instruction.operator == "literal":
            blocks[at] = np.frombuffer(zlib.decompress(base64.b64decode(literals[instruction.position])), np.uint8)
        else:
            with np.errstate(all="ignore"):  # PyTorch overflows and makes NaNs without a word too.
                blocks[at] = _run(instruction, blocks)
        for region in instruction.operands:
            if last_use[region.block] == at:
                blocks.pop(region.block, None)
    return bytes_in(blocks[recipe.result.block], recipe.result)


def _run(instruction: Instruction, blocks: dict[int, Array]) -> Array:
    """The new block that an instruction fills."""
    result = instruction.result
    assert result is not None
    dtype = _numpy_type(result.dtype)
    common = _numpy_type(instruction.common or result.dtype)

    def value_of(name: str, item: Argument) -> Any:
        value = view_in(blocks[item.block], item) if isinstance(item, Region) else item
        if value is not None and name in PROMOTED and instruction.operator in PROMOTING:
            return _promoted(np.asarray(value), common, rounds_scalars=dtype != common)
        if isinstance(value, np.ndarray) and instruction.operator in TESTING:
            return _converted(value, _wide(value.dtype))
        return value

    arguments = {name: value_of(name, item) for name, item in instruction.arguments.items()}
    arguments |= {name: [value_of(name, item) for item in items] for name, items in instruction.lists.items()}
    if instruction.operator == "write":  # `x` is all of the old block, and `source` goes to a part of it.
        block: Array = arguments["x"].copy()
        value = arguments["source"]
    else:
        block = np.empty(math.prod(result.shape) * dtype.itemsize, np.uint8)
        value = _OPERATORS[instruction.operator](**arguments)
        value = np.asarray(value[instruction.position] if isinstance(value, tuple) else value)
    target = view_in(block, result)
    target[...] = _converted(value, dtype)
    return block


def _is_narrow(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name and dtype.itemsize < 4


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which PyTorch computes with this one."""
    return np.dtype(np.float32) if _is_narrow(dtype) else dtype


def _promoted(value: Array, common: np.dtype[Any], *, rounds_scalars: bool) -> Array:
    """An operand in the type that its operator computes in. Only a comparison rounds a scalar to a narrow float."""
    if value.ndim or rounds_scalars:
        value = _converted(value, common)
    return _converted(value, _wide(common))


def _converted(value: Array, dtype: np.dtype[Any]) -> Array:
    """As in PyTorch, a narrow float is converted through float32, and a float becomes a uint8 through int64."""
    if value.dtype == dtype:
        return value
    if _is_narrow(value.dtype) or _is_narrow(dtype):
        value = value.astype(np.float32, copy=False)
    if value.dtype.kind == "f" and dtype == np.uint8:
        value = value.astype(np.int64)
    return value.astype(dtype, copy=False)
