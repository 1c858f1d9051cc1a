"""The generator's language: the value of one element, as an expression of loads at indices.

Equal expressions are one object, so a kernel computes each once.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from kl_trace._generate.index import Index, Lookup, Var, flatten, of
from kl_trace._generate.sizes import at_most, plain, volume
from kl_trace._sizes.symbols import Size

Fold = Literal["sum", "prod", "max", "min"]
Number = bool | int | float

_TESTS = {"eq", "ne", "lt", "le"}
_interned: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class TensorBuffer:
    """Memory that a kernel may read or write. While it has a `value` of its `axes`, no kernel has written it.

    `order` lists its axes from the outermost in memory. Something other than a generated kernel sees a
    `pinned` buffer, so it is really written and keeps its order. One that `follows` takes the order in which
    it is computed. While a kernel is timed, a buffer of integers holds its `typical` value, or `ascends` evenly
    up to that. `sources` has the operators and the user's lines that it comes from.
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
    sources: dict[tuple[str, str], None] = field(default_factory=dict)

    @property
    def size(self) -> Size:
        return volume(self.shape)

    @property
    def memory_shape(self) -> tuple[Size, ...]:
        return self.shape if self.order is None else tuple(self.shape[axis] for axis in self.order)

    def position(self, indices: Sequence[Index]) -> Index:
        return flatten(indices if self.order is None else [indices[axis] for axis in self.order], self.memory_shape)


FAULT_WORD = TensorBuffer(torch.int64, (), keeps_order=True)
"""Where checks report an index out of range. It is the host's memory and no storage, and may be null."""


class Value:
    """The value of one element, as the operation `op` on `args`.

    `children` are the values that it needs, and `free` the loop variables.

    | `op` | `args` | | --- | --- | | load | a buffer, a mask or None, an index for each axis. Where the mask is false
    it gives 0 | | constant, size | the number's text; a number that follows the sizes | | index, inside | an index; an
    index and the size that it should be below | | reduce | how to fold, the variable to fold over, a value | | template
    | a library kernel, and an index for each axis of its result | | local | the name of a variable that a library
    kernel has set | | any other | values: see `writer.FORMS` |
    """

    op: str
    dtype: torch.dtype
    args: tuple[Any, ...]
    children: tuple[Value, ...]
    free: frozenset[Var]
    depth: int

    def __new__(cls, op: str, dtype: torch.dtype, *args: Any) -> Value:
        if (known := _interned.get(key := (op, dtype, args))) is not None:
            return known
        self = _interned[key] = super().__new__(cls)
        self.op, self.dtype, self.args = op, dtype, args
        looked_up = (atom.value for index in self.indices for atom in index.atoms() if isinstance(atom, Lookup))
        children = (*(arg for arg in args if isinstance(arg, Value)), *looked_up)
        # Computing the deepest first keeps few values alive, and so in registers.
        self.children = tuple(sorted(children, key=lambda child: -child.depth))
        self.depth = self.children[0].depth + 1 if children else 0
        self.free = frozenset().union(*(arg.free for arg in args if isinstance(arg, (Value, Index))))
        if op == "reduce":
            self.free -= {args[1]}
        return self

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(arg for arg in self.args if isinstance(arg, Index))

    @property
    def buffer(self) -> TensorBuffer:
        buffer: TensorBuffer = self.args[0]
        return buffer

    @property
    def mask(self) -> Value | None:
        mask: Value | None = self.args[1]
        return mask

    @property
    def position(self) -> Index:
        """Where a load reads, in elements."""
        return self.buffer.position(self.indices)

    @property
    def number(self) -> Number:
        """A constant's."""
        return float(self.args[0]) if self.dtype.is_floating_point else int(self.args[0])

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        if self.op == "constant":
            return constant(self.number, dtype)
        if self.op == "cast" and self.dtype == computed_in(self.args[0].dtype):  # That cast lost nothing.
            narrow: Value = self.args[0]
            if narrow.dtype == dtype:
                return narrow
        return self.ne(0) if dtype == torch.bool else Value("cast", dtype, self)

    def widened(self) -> Value:
        return self.to(computed_in(self.dtype))

    def apply(self, op: str, *others: Value | Number) -> Value:
        """The others have this value's type, or are numbers."""
        operands = [other if isinstance(other, Value) else constant(other, self.dtype) for other in others]
        if op in _TESTS:
            return Value(op, torch.bool, self.widened(), operands[0].widened())
        return Value(op, self.dtype, self, *operands)

    def __add__(self, other: Value | Number) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Value | Number) -> Value:
        return self.apply("sub", other)

    def __rsub__(self, other: Number) -> Value:
        return constant(other, self.dtype) - self

    def __mul__(self, other: Value | Number) -> Value:
        return self if other == 1 or other is constant(1, self.dtype) else self.apply("mul", other)

    def __truediv__(self, other: Value | Number) -> Value:
        return self.apply("div", other)

    def __rtruediv__(self, other: Number) -> Value:
        return constant(other, self.dtype) / self

    def __neg__(self) -> Value:
        return self * -1 if self.dtype.is_floating_point else 0 - self

    def __lt__(self, other: Value | Number) -> Value:
        return self.apply("lt", other)

    def __le__(self, other: Value | Number) -> Value:
        return self.apply("le", other)

    def __gt__(self, other: Value | Number) -> Value:
        return (other if isinstance(other, Value) else constant(other, self.dtype)) < self

    def __ge__(self, other: Value | Number) -> Value:
        return (other if isinstance(other, Value) else constant(other, self.dtype)) <= self

    def __and__(self, other: Value) -> Value:
        return other if self is TRUE or self is other else self if other is TRUE else self.apply("and", other)

    def __or__(self, other: Value) -> Value:
        return self.apply("or", other)

    def __invert__(self) -> Value:
        return self.apply("not")

    def eq(self, other: Value | Number) -> Value:
        return self.apply("eq", other)

    def ne(self, other: Value | Number) -> Value:
        return self.apply("ne", other)

    def is_nan(self) -> Value:
        return self.ne(self) if self.dtype.is_floating_point else FALSE


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch does arithmetic on `dtype`."""
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return torch.int32 if dtype.itemsize < 4 else dtype


def constant(number: Number, dtype: torch.dtype) -> Value:
    """A number, rounded to `dtype`."""
    return Value("constant", dtype, _rounded(repr(number), type(number) is float, dtype))


@functools.lru_cache(4096)
def _rounded(text: str, is_float: bool, dtype: torch.dtype) -> str:
    number = float(text) if is_float else {"True": 1, "False": 0}[text] if text.isalpha() else int(text)
    wide = torch.float64 if is_float else torch.int64 if number < 2**63 else torch.uint64
    exact = torch.tensor(number, dtype=wide, device="cpu").to(dtype)
    return repr(exact.double().item() if dtype.is_floating_point else int(exact.item()))


TRUE, FALSE = constant(True, torch.bool), constant(False, torch.bool)


def scalar(number: Any, dtype: torch.dtype) -> Value:
    """A number that may follow the sizes."""
    return constant(number, dtype) if isinstance(number, (bool, int, float)) else Value("size", dtype, number)


def extreme(dtype: torch.dtype, side: int) -> Value:
    """The greatest value of the type if `side` is 1, and the least if it is -1."""
    if dtype.is_floating_point:
        return constant(side * math.inf, dtype)
    return constant(torch.iinfo(dtype).max if side > 0 else torch.iinfo(dtype).min, dtype)


def neutral(fold: Fold, dtype: torch.dtype) -> Value:
    """The value that a sum, product, minimum or maximum starts from."""
    return constant(int(fold == "prod"), dtype) if fold in ("sum", "prod") else extreme(dtype, (fold == "min") * 2 - 1)


def index_value(index: Index, dtype: torch.dtype = torch.int64) -> Value:
    """An index as a value, for use in arithmetic."""
    return Value("index", dtype, index) if index.terms else scalar(index.constant, dtype)


def inside(index: Index, size: Size) -> Value:
    """Whether `0 <= index < size`."""
    bounds = index.bounds()
    if bounds is not None and (at_most(bounds[1], -1) or at_most(size, bounds[0])):
        return FALSE
    return TRUE if index.is_within(size) else Value("inside", torch.bool, index, plain(size))


def all_of(tests: Iterable[Value]) -> Value:
    """The conjunction of some boolean values."""
    tests = list(tests)
    return FALSE if any(test is FALSE for test in tests) else functools.reduce(Value.__and__, tests, TRUE)


def where(test: Value, yes: Value, no: Value | Number) -> Value:
    """`yes` where `test` is true, and `no` elsewhere."""
    no = no if isinstance(no, Value) else constant(no, yes.dtype)
    if test.op == "constant" or yes is no:
        return yes if test is TRUE else no
    if yes.op == "load" and yes.mask is test and no is constant(0, yes.dtype):
        return yes
    return Value("where", yes.dtype, test, yes, no)


def load(buffer: TensorBuffer, indices: Sequence[Index], mask: Value | None = None) -> Value:
    """The element of `buffer` at `indices`, or 0 where `mask` is false."""
    if mask is FALSE or 0 in buffer.shape:
        return constant(0, buffer.dtype)
    return Value("load", buffer.dtype, buffer, None if mask is TRUE else mask, *indices)


@functools.lru_cache(1024)
def column(size: Size) -> Var:
    """The variable of every reduction over `size` elements. Sharing it lets them share their loads."""
    return Var(size)


def walk(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """Each value once, after its children. It does not look into the values at which to `stop`."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, ready = stack.pop()
        if ready or value in done or stop(value):
            done[value] = None
        else:
            stack += [(value, True), *((child, False) for child in reversed(value.children))]
    return list(done)


def find(op: str, roots: Iterable[Value]) -> list[Value]:
    """The values with this operation among `roots` and all that they need."""
    return [value for value in walk(roots) if value.op == op]


class Rewrite:
    """Gives variables their `bindings`, and then has `change` look at each value, children first.

    The values in `known` are just replaced.
    """

    def __init__(
        self,
        bindings: Mapping[Var, Index] | None = None,
        change: Callable[[Value], Value] | None = None,
        known: Mapping[Value, Value] | None = None,
    ) -> None:
        self._bindings, self._change = bindings or {}, change
        self._done = dict(known or {})

    def __call__(self, root: Value) -> Value:
        for value in walk([root], self._done.__contains__):
            if value not in self._done:
                made = self._rebuild(value)
                self._done[value] = self._change(made) if self._change else made
        return self._done[root]

    def index(self, index: Index) -> Index:
        if index.free.isdisjoint(self._bindings) and not any(isinstance(atom, Lookup) for atom in index.atoms()):
            return index
        return index.replace(self._leaf)

    def _leaf(self, atom: Var | Lookup) -> Index:
        return (
            of(Lookup(self(atom.value), atom.size)) if isinstance(atom, Lookup) else self._bindings.get(atom, of(atom))
        )

    def _rebuild(self, value: Value) -> Value:
        args: list[Any] = [
            self._done[arg] if isinstance(arg, Value) else self.index(arg) if isinstance(arg, Index) else arg
            for arg in value.args
        ]
        if tuple(args) == value.args:
            return value
        if value.op == "load":
            return load(args[0], args[2:], args[1])
        if value.op == "index":
            return index_value(args[0], value.dtype)
        if value.op == "and" and value.dtype == torch.bool:
            return all_of(args)
        simplify: Any = {"inside": inside, "where": where, "cast": lambda x: x.to(value.dtype)}.get(value.op)
        return simplify(*args) if simplify else Value(value.op, value.dtype, *args)


def definition_at(site: Value) -> Value:
    """What the load `site` would read, computed in its place."""
    buffer, mask = site.buffer, site.mask
    assert buffer.value is not None
    value = Rewrite(dict(zip(buffer.axes, site.indices, strict=True)))(buffer.value)
    if mask is None:
        return value
    outside = set(walk(site.children))

    def guard(inner: Value) -> Value:
        if inner.op != "load" or inner in outside:
            return inner
        return load(inner.buffer, inner.indices, all_of([mask, inner.mask or TRUE]))

    return where(mask, Rewrite(change=guard)(value), 0)


@dataclass(frozen=True)
class Store:
    """Writes `value` at `indices` of `buffer` where `mask` holds. If it `adds`, it is an atomic `fold`."""

    buffer: TensorBuffer
    indices: tuple[Index, ...]
    value: Value
    mask: Value = TRUE
    adds: bool = False
    fold: Fold = "sum"

    @property
    def position(self) -> Index:
        return self.buffer.position(self.indices)

    @property
    def values(self) -> list[Value]:
        """All that it computes."""
        looked_up = (atom.value for index in self.indices for atom in index.atoms() if isinstance(atom, Lookup))
        return [self.value, self.mask, *looked_up]

    @property
    def free(self) -> frozenset[Var]:
        return self.value.free.union(self.mask.free, *(index.free for index in self.indices))

    def rewritten(self, rewrite: Rewrite) -> Store:
        indices = tuple(map(rewrite.index, self.indices))
        return replace(self, indices=indices, value=rewrite(self.value), mask=rewrite(self.mask))
