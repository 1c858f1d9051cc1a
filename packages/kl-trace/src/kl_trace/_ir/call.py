"""One launch as the model's code made it, with tensors and sizes replaced by plain data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kl_core import Expr
from kl_trace._compat.triton_api import Autotuner, Config, JITCallable, JITFunction
from kl_trace._ir.dependencies import content_key


@dataclass(frozen=True)
class Pointer:
    """A pointer argument: `offset` bytes into the launch's storage number `buffer`. An empty tensor has no buffer.

    `dtype` is the tensor's type, and `seen_as` is the type that Triton is told. `fault_word` marks the pointer through
    which a generated kernel reports a failed check. That one has no buffer either.
    """

    buffer: int | None
    offset: Expr
    dtype: str
    seen_as: Any
    fault_word: bool = False


@dataclass(frozen=True)
class Descriptor:
    """A host `TensorDescriptor`. `settings` are its other fields, such as the block shape, and `kind` is its class."""

    base: Pointer
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    settings: dict[str, Any]
    kind: Any = field(repr=False)


@dataclass(frozen=True)
class Varying:
    """An int, float or bool that follows the sizes. If `constexpr`, the cubin depends on its value."""

    value: Expr
    type: type
    constexpr: bool


@dataclass(frozen=True)
class Choice:
    """The `config` that an autotuner around the kernel chose for this launch, out of so many `candidates`.

    `ordinal` counts that tuner's calls in the run, and `key` has the arguments that it tunes by.
    """

    tuner: Autotuner
    ordinal: int
    key: dict[str, Any]
    config: Config
    candidates: int


@dataclass(frozen=True, eq=False)
class KernelCall:
    """One call of a `@triton.jit` kernel, with plain data for its arguments.

    `arguments` has every parameter of `kernel`, in order; `options` are such as `num_warps`. `functions` has the user's
    kernel and those among its arguments, each with its `content_key` at the launch. A generated call is written for one
    `arch`, such as 90. A user's has none, and is compiled for all.
    """

    kernel: JITFunction
    arguments: dict[str, Any]
    options: dict[str, Any]
    grid: tuple[Expr, Expr, Expr]
    choices: tuple[Choice, ...] = field(default=(), repr=False)
    functions: tuple[tuple[Any, str], ...] = field(default=(), repr=False)
    arch: int | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    @functools.cached_property
    def key(self) -> str:
        """A text that is equal for two calls if they have the same kernel, arguments, options and grid."""
        return repr((identify(self.kernel), map_arguments(self.arguments, identify), self.options, self.grid))


def identify(value: Any) -> Any:
    """An argument as it is compared. A function goes by its content, since two may have one name."""
    if type(value).__name__ == "constexpr":
        value = getattr(value, "value", value)
    return (value.__name__, content_key(value)) if isinstance(value, JITCallable) else value


def map_arguments(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert each leaf of nested tuples, lists and dicts, such as a launch's arguments. Named tuples stay so."""
    if isinstance(value, dict):
        return {name: map_arguments(item, convert) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [map_arguments(item, convert) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    return convert(value)
