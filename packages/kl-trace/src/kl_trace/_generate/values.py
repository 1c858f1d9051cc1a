"""The generator's language: the value of one element, as an expression of loads at indices.

Each kind of value is a subclass of `Value`. Equal expressions are one object, so a kernel computes each once.
Functions such as `load`, `constant` and `where` simplify, so rules call them and not the classes.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kl_trace._generate.index import Index, Lookup, Var, flatten
from kl_trace._generate.ops import COMPARISONS, Fold, Op
from kl_trace._sizes.arithmetic import at_most, plain, volume
from kl_trace._sizes.symbols import Size

Number = bool | int | float

_interned: weakref.WeakValueDictionary[tuple[object, ...], Value] = weakref.WeakValueDictionary()


Sources = dict[tuple[str, str], None]
"""Where some work comes from: an ordered set of pairs, each an operator's name and the user's line."""


@dataclass(eq=False)
class TensorBuffer:
    """Memory that a kernel may read or write.

    Attributes:
        storage: Its number on the tape, once it has one.
        data: Its contents, if it is a weight.
        axes: The loop variables in which `value` is written.
        value: Its definition: the element at `axes`. While it has one, no kernel has written the buffer.
        order: Its axes, from the outermost in memory. Without an order, the buffer is contiguous.
        pinned: Whether it must really be written, and keep its order: something other than a generated kernel sees it,
            or a partial write changes it.
        keeps_order: Whether the generator must not choose another order for it.
        follows: Whether it takes the order in which it is computed, as a convolution's channels-last result does.
        typical: The value of a buffer of integers while a kernel is timed.
        ascends: Whether its elements then rise evenly up to `typical`, as offsets do.
        sources: The operators and the user's lines that its definition comes from.
    """

    dtype: torch.dtype
    shape: tuple[Size, ...]
    storage: int | None = None
    data: torch.Tensor | None = None
    axes: tuple[Var, ...] = ()
    value: Value | None = None
    order: tuple[int, ...] | None = None
    pinned: bool = False
    keeps_order: bool = False
    follows: bool = False
    typical: int = 0
    ascends: bool = False
    sources: Sources = field(default_factory=dict)

    @property
    def size(self) -> Size:
        return volume(self.shape)

    @property
    def memory_shape(self) -> tuple[Size, ...]:
        return self.shape if self.order is None else tuple(self.shape[axis] for axis in self.order)

    def position(self, indices: Sequence[Index]) -> Index:
        """How many elements from the buffer's start the one at `indices` lies."""
        if self.order is not None:
            indices = [indices[axis] for axis in self.order]
        return flatten(indices, self.memory_shape)


FAULT_WORD = TensorBuffer(torch.int64, (), keeps_order=True)
"""Where checks report an index out of range. It is the host's memory and no storage, and may be null."""


class _Interning(type):
    """Makes a class return the existing object when it is called with the same fields again."""

    def __call__(cls, *fields: object) -> Any:
        key = (cls, fields)
        value = _interned.get(key)
        if value is None:
            value = _interned[key] = super().__call__(*fields)
        return value


class Value(metaclass=_Interning):
    """The value of one element. A value never changes.

    Attributes:
        operands: The values among its fields.
        indices: The indices among its fields.
        children: All the values that it needs: its operands, and the values that its indices look up.
        free: The loop variables that it depends on.
        depth: The length of its longest chain of children.
    """

    dtype: torch.dtype
    operands: tuple[Value, ...]
    indices: tuple[Index, ...]
    children: tuple[Value, ...]
    free: frozenset[Var]
    depth: int

    def __post_init__(self) -> None:
        self._depend_on((), ())

    def _depend_on(self, operands: tuple[Value, ...], indices: tuple[Index, ...]) -> None:
        self.operands = operands
        self.indices = indices
        # Computing the deepest first keeps few values alive, and so in registers.
        self.children = tuple(sorted((*operands, *looked_up(indices)), key=lambda child: -child.depth))
        self.depth = self.children[0].depth + 1 if self.children else 0
        self.free = frozenset().union(*[value.free for value in operands], *[index.free for index in indices])

    def applies(self, op: Op) -> bool:
        """Whether this value is the result of the elementwise operation `op`."""
        return isinstance(self, Apply) and self.op is op

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        if isinstance(self, Constant):
            return constant(self.number, dtype)
        if self.applies(Op.CAST) and self.dtype == computed_in(self.operands[0].dtype):  # That cast lost nothing.
            narrow = self.operands[0]
            if narrow.dtype == dtype:
                return narrow
        return self.ne(0) if dtype == torch.bool else Apply(Op.CAST, dtype, (self,))

    def widened(self) -> Value:
        return self.to(computed_in(self.dtype))

    def apply(self, op: Op, *others: Value | Number) -> Value:
        """Apply `op` to this value and `others`, which have this value's type or are numbers."""
        operands = [_as_value(other, self.dtype) for other in others]
        if op in COMPARISONS:
            return Apply(op, torch.bool, (self.widened(), operands[0].widened()))
        return Apply(op, self.dtype, (self, *operands))

    def __add__(self, other: Value | Number) -> Value:
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Value | Number) -> Value:
        return self.apply(Op.SUB, other)

    def __rsub__(self, other: Number) -> Value:
        return constant(other, self.dtype) - self

    def __mul__(self, other: Value | Number) -> Value:
        return self if other == 1 or other is constant(1, self.dtype) else self.apply(Op.MUL, other)

    def __truediv__(self, other: Value | Number) -> Value:
        return self.apply(Op.DIV, other)

    def __rtruediv__(self, other: Number) -> Value:
        return constant(other, self.dtype) / self

    def __neg__(self) -> Value:
        return self * -1 if self.dtype.is_floating_point else 0 - self

    def __lt__(self, other: Value | Number) -> Value:
        return self.apply(Op.LT, other)

    def __le__(self, other: Value | Number) -> Value:
        return self.apply(Op.LE, other)

    def __gt__(self, other: Value | Number) -> Value:
        return _as_value(other, self.dtype) < self

    def __ge__(self, other: Value | Number) -> Value:
        return _as_value(other, self.dtype) <= self

    def __and__(self, other: Value) -> Value:
        if self is TRUE or self is other:
            return other
        return self if other is TRUE else self.apply(Op.AND, other)

    def __or__(self, other: Value) -> Value:
        return self.apply(Op.OR, other)

    def __invert__(self) -> Value:
        return self.apply(Op.NOT)

    def eq(self, other: Value | Number) -> Value:
        return self.apply(Op.EQ, other)

    def ne(self, other: Value | Number) -> Value:
        return self.apply(Op.NE, other)

    def is_nan(self) -> Value:
        return self.ne(self) if self.dtype.is_floating_point else FALSE


@dataclass(eq=False, repr=False)
class Load(Value):
    """The element of `buffer` at `indices`. Where `mask` is false, it reads no memory and is 0."""

    buffer: TensorBuffer
    mask: Value | None
    indices: tuple[Index, ...]

    def __post_init__(self) -> None:
        self.dtype = self.buffer.dtype
        self._depend_on(() if self.mask is None else (self.mask,), self.indices)

    @property
    def position(self) -> Index:
        """Where it reads, in elements from the buffer's start."""
        return self.buffer.position(self.indices)


@dataclass(eq=False, repr=False)
class Constant(Value):
    """A fixed number. It is kept as `text`, so that 0.0 and -0.0 are two values, and all NaNs are one."""

    dtype: torch.dtype
    text: str

    @property
    def number(self) -> Number:
        return float(self.text) if self.dtype.is_floating_point else int(self.text)


@dataclass(eq=False, repr=False)
class SizeValue(Value):
    """A number that follows the dynamic sizes, such as `n + 1` or `n ** -0.5`. The kernel gets it as an argument."""

    dtype: torch.dtype
    size: Size


@dataclass(eq=False, repr=False)
class IndexValue(Value):
    """An index as a number to compute with, as in `arange`."""

    dtype: torch.dtype
    index: Index

    def __post_init__(self) -> None:
        self._depend_on((), (self.index,))


@dataclass(eq=False, repr=False)
class Inside(Value):
    """Whether `0 <= index < size`."""

    index: Index
    size: Size

    def __post_init__(self) -> None:
        self.dtype = torch.bool
        self._depend_on((), (self.index,))


@dataclass(eq=False, repr=False)
class Reduce(Value):
    """The `fold` of `term` over all values of the loop variable `column`."""

    fold: Fold
    column: Var
    term: Value

    def __post_init__(self) -> None:
        self.dtype = self.term.dtype
        self._depend_on((self.term,), ())
        self.free -= {self.column}


@dataclass(eq=False, repr=False)
class TemplateResult(Value):
    """An element of what a template computes, such as a matrix product. There is an index for each of its axes.

    Templates are built on this module, so here `template` is opaque. `template_of` gives it with its type.
    """

    dtype: torch.dtype
    template: object
    indices: tuple[Index, ...]

    def __post_init__(self) -> None:
        self._depend_on((), self.indices)


@dataclass(eq=False, repr=False)
class Local(Value):
    """A variable that a template's own code has set, such as a product's accumulator `result`."""

    dtype: torch.dtype
    name: str


@dataclass(eq=False, repr=False)
class Apply(Value):
    """The result of an elementwise operation."""

    op: Op
    dtype: torch.dtype
    operands: tuple[Value, ...]

    def __post_init__(self) -> None:
        self._depend_on(self.operands, ())


def looked_up(indices: Iterable[Index]) -> list[Value]:
    """The values that these indices read from tensors, as the index of a gather does."""
    return [atom.value for index in indices for atom in index.atoms() if isinstance(atom, Lookup)]


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch does arithmetic on `dtype`."""
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return torch.int32 if dtype.itemsize < 4 else dtype


def constant(number: Number, dtype: torch.dtype) -> Constant:
    """A number, rounded to `dtype`."""
    return Constant(dtype, _rounded(repr(number), type(number) is float, dtype))


def _as_value(given: Value | Number, dtype: torch.dtype) -> Value:
    return given if isinstance(given, Value) else constant(given, dtype)


@functools.lru_cache(4096)
def _rounded(text: str, is_float: bool, dtype: torch.dtype) -> str:
    """The `repr` of a number once it is rounded to `dtype`. It takes text, so that the cache tells -0.0 from 0.0."""
    number: Number
    if is_float:
        number = float(text)
        wide = torch.float64
    else:
        number = {"True": 1, "False": 0}[text] if text.isalpha() else int(text)
        wide = torch.int64 if number < 2**63 else torch.uint64
    exact = torch.tensor(number, dtype=wide, device="cpu").to(dtype)
    return repr(exact.double().item() if dtype.is_floating_point else int(exact.item()))


TRUE: Value = constant(True, torch.bool)
FALSE: Value = constant(False, torch.bool)


def scalar(number: Any, dtype: torch.dtype) -> Value:
    """A number that may follow the sizes."""
    return constant(number, dtype) if isinstance(number, (bool, int, float)) else SizeValue(dtype, number)


def greatest(dtype: torch.dtype) -> Constant:
    """The greatest value of a type. For floats that is infinity."""
    return constant(math.inf if dtype.is_floating_point else torch.iinfo(dtype).max, dtype)


def lowest(dtype: torch.dtype) -> Constant:
    """The lowest value of a type. For floats that is minus infinity."""
    return constant(-math.inf if dtype.is_floating_point else torch.iinfo(dtype).min, dtype)


def neutral(fold: Fold, dtype: torch.dtype) -> Value:
    """The value that a sum, product, minimum or maximum starts from."""
    if fold is Fold.SUM:
        return constant(0, dtype)
    if fold is Fold.PROD:
        return constant(1, dtype)
    return greatest(dtype) if fold is Fold.MIN else lowest(dtype)


def bitcast(dtype: torch.dtype, value: Value) -> Value:
    """The bits of `value`, taken as another type of the same width."""
    return Apply(Op.BITCAST, dtype, (value,))


def index_value(index: Index, dtype: torch.dtype = torch.int64) -> Value:
    """An index as a value, for use in arithmetic."""
    return IndexValue(dtype, index) if index.terms else scalar(index.constant, dtype)


def inside(index: Index, size: Size) -> Value:
    """Whether `0 <= index < size`."""
    bounds = index.bounds()
    if bounds is not None and (at_most(bounds[1], -1) or at_most(size, bounds[0])):
        return FALSE
    return TRUE if index.is_within(size) else Inside(index, plain(size))


def all_of(tests: Iterable[Value]) -> Value:
    """The conjunction of some boolean values."""
    tests = list(tests)
    return FALSE if any(test is FALSE for test in tests) else functools.reduce(Value.__and__, tests, TRUE)


def where(test: Value, yes: Value, no: Value | Number) -> Value:
    """`yes` where `test` is true, and `no` elsewhere."""
    no = _as_value(no, yes.dtype)
    if isinstance(test, Constant) or yes is no:
        return yes if test is TRUE else no
    if isinstance(yes, Load) and yes.mask is test and no is constant(0, yes.dtype):
        return yes
    return Apply(Op.WHERE, yes.dtype, (test, yes, no))


def load(buffer: TensorBuffer, indices: Sequence[Index], mask: Value | None = None) -> Value:
    """The element of `buffer` at `indices`, or 0 where `mask` is false."""
    if mask is FALSE or 0 in buffer.shape:
        return constant(0, buffer.dtype)
    return Load(buffer, None if mask is TRUE else mask, tuple(indices))


@functools.lru_cache(1024)
def column(size: Size) -> Var:
    """The variable of every reduction over `size` elements. Sharing it lets them share their loads."""
    return Var(size)
