"""Writes values as the lines of a Triton function."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kl_trace._generate.index import Atom, Div, Index, Lookup, Var, free_in
from kl_trace._generate.sizes import at_most, ceil_div, known_factor, plain
from kl_trace._generate.target import Target
from kl_trace._generate.values import FAULT_WORD, TRUE, Store, TensorBuffer, Value, find, walk
from kl_trace._generate.widths import NARROW, Widths
from kl_trace._sizes.symbols import Size

LIBDEVICE = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "copysign", "cos", "cosh", "erf", "erfc", "erfinv"),
    *("exp", "exp2", "expm1", "fmod", "hypot", "lgamma", "log", "log10", "log1p", "log2", "nextafter", "pow", "rint"),
    *("rsqrt", "sin", "sinh", "tan", "tanh", "trunc"),
)
_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "fast_div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
}
FORMS = {
    **{name: f"libdevice.{name}" for name in LIBDEVICE},
    **{name: f"tl.{name}" for name in ("abs", "ceil", "floor", "fma", "where")},
    "div": "tl.div_rn",
    "sqrt": "tl.sqrt_rn",
    "erfcx": "libdevice.erfcx",
    "fast_exp": "tl.exp",
    **{name: name for name in ("integer_power", "quotient", "remainder")},
}
"""The functions that elementwise operators become. The others are infix, or have a line in `Writer._compute`."""

_TYPE_NAMES = {torch.bool: "int1", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}
_VECTOR = 8  # Elements in the widest load of a 16-bit type.


def type_name(dtype: torch.dtype) -> str:
    """A dtype, as Triton source."""
    return f"tl.{_TYPE_NAMES.get(dtype, str(dtype).removeprefix('torch.'))}"


def arithmetic(op: str, left: str, right: str, dtype: torch.dtype) -> str:
    """A sum, difference or product of the model's values, as Triton source.

    PyTorch's integers wrap around. Where 32 bits may do so, the source says it, since any other overflow is a fault.
    """
    if dtype.is_floating_point or dtype.itemsize == 8:
        return f"{left} {_INFIX[op]} {right}"
    return f"tl.{op}({left}, {right}, sanitize_overflow=False)"


@dataclass(frozen=True)
class Tiles:
    """A matrix in `buffer` that the copy engine moves in blocks. Its rows are `stride` elements apart."""

    buffer: TensorBuffer
    offset: Size
    shape: tuple[Size, Size]
    stride: Size
    block: tuple[int, int]


@dataclass(frozen=True)
class _Bound:
    """A variable's name in the code. `mask` names the test of its range, if some lanes fall outside."""

    name: str
    mask: str | None
    is_block: bool
    serial: int


class Writer:
    """One function's body. Every block in it has two axes.

    `widths` says which sizes and indices have 32 bits. With None the writer is `wide`, and all have 64.

    `parameters` maps each buffer, `Tiles` or size that the body uses to its name. The cubin should be
    specialised on whether 16 divides the sizes in `aligning`.
    """

    def __init__(self, target: Target, widths: Widths | None, *, loads_early: bool) -> None:
        self.target, self._widths, self._loads_early = target, widths, loads_early
        self.wide = widths is None
        self.lines: list[str] = []
        self.parameters: dict[Any, str] = {}
        self.aligning: set[Size] = set()
        self._names: ChainMap[Any, Any] = ChainMap()
        self._spans: dict[str, frozenset[Var]] = {}
        self._indent, self._count = 1, 0

    def line(self, *lines: str) -> None:
        self.lines += ["    " * self._indent + text for text in lines]

    def let(self, text: str, stem: str = "v") -> str:
        """The name of a variable that holds `text`."""
        if text.isidentifier():
            return text
        if text not in self._names:
            self._names[text] = self.fresh(stem)
            self.line(f"{self._names[text]} = {text}")
        return str(self._names[text])

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    @contextlib.contextmanager
    def scope(self, header: str | None = None) -> Iterator[None]:
        """What is computed inside is forgotten afterwards. With a `header`, it is an indented block."""
        if header:
            self.line(header)
        self._indent += bool(header)
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self._indent -= bool(header)

    def bind(
        self, axis: Var, text: str, stem: str, *, is_block: bool = False, overshoots: bool = False, stop: str = ""
    ) -> str:
        """`text` computes the variable. Loads and stores are masked if it `overshoots` its size, or from `stop` on."""
        name = self.fresh(stem)
        self.line(f"{name} = tl.cast({text}, tl.int64)" if self.wide else f"{name} = {text}")
        if stop := stop or (self.size(axis.size) if overshoots else ""):
            self.line(f"{name}_in = {name} < {stop}")
        self._names[axis] = _Bound(name, f"{name}_in" if stop else None, is_block, self._count)
        return name

    def bind_block(self, axis: Var, start: str, block: int, stem: str, *, across: bool) -> str:
        """`block` values from `start`, a multiple of `block`: down the rows of a tile, or `across` its columns."""
        lanes = f"tl.arange(0, {block})[{'None, :' if across else ':, None'}]"
        text = lanes if start == "0" else f"{start} + {lanes}"
        fits = axis.size == block if start == "0" else known_factor(axis.size) % block == 0
        return self.bind(axis, text, stem, is_block=True, overshoots=not fits)

    def range_mask(self, axes: Iterable[Var]) -> list[str]:
        bound: list[_Bound] = sorted((self._names[axis] for axis in axes), key=lambda one: one.serial)
        return [one.mask for one in bound if one.mask]

    def define(self, value: Value, name: str) -> None:
        self._names[value] = name

    def parameter(self, key: Any, stem: str) -> str:
        if key not in self.parameters:
            self.parameters[key] = (
                f"{stem}{sum(name.rstrip('0123456789') == stem for name in self.parameters.values())}"
            )
        return self.parameters[key]

    def size(self, size: Size, *, aligns: bool = False) -> str:
        """A size that `aligns` loads is worth a variant for its multiples of 16."""
        size = plain(size)
        if isinstance(size, int):
            return str(size) if abs(size) < NARROW else f"tl.cast({size}, tl.int64)"
        is_narrow = self._widths is not None and self._widths.holds_size(size)
        low, high = self.target.interval(size)
        # A size that may overflow even 64 bits is left whole to the plugin, which fails where it does.
        factor = known_factor(size) if is_narrow or max(-low, high) < 2**63 else 1
        rest = plain(size / factor)
        if aligns and factor % _VECTOR:
            self.aligning.add(rest)
        name = self.parameter(rest, "size")
        if not is_narrow:
            name = f"tl.cast({name}, tl.int64)"
        return name if factor == 1 else f"({factor} * {name})"

    def blocks(self, size: Size, block: int) -> str:
        """How many blocks cover `size`, in a type that holds `size` too."""
        count = self.size(ceil_div(size, block))
        return f"tl.cast({count}, tl.int64)" if self.wide else count

    def index(self, index: Index) -> str:
        """An index, in a type that holds all its values."""
        return self._sum(index, narrow=self._is_narrow(index), aligns=False)

    def _offset(self, position: Index) -> str:
        """The position of an access in its buffer."""
        return self._sum(position, narrow=self._widths is not None and self._widths.holds_terms(position), aligns=True)

    def _is_narrow(self, index: Index) -> bool:
        return self._widths is not None and self._widths.holds_index(index)

    def _sum(self, index: Index, *, narrow: bool, aligns: bool) -> str:
        """Terms go in the order in which their variables were bound, so a loop's invariants are added first."""
        terms = [] if index.constant == 0 and index.terms else [self.size(index.constant, aligns=aligns)]
        for atom in sorted(index.terms, key=lambda a: max((self._names[v].serial for v in free_in(a)), default=0)):
            factor, name = index.terms[atom], self._atom(atom)
            if not (narrow or self.wide):
                name = self.let(f"tl.cast({name}, tl.int64)", "i")
            terms.append(name if factor == 1 else f"{name} * {self.size(factor, aligns=aligns)}")
        return " + ".join(terms)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return str(self._names[atom].name)
        if isinstance(atom, Lookup):
            bits = 32 if self._widths is not None and self._widths.holds_size(atom.size) else 64
            return self.let(f"{self.value(atom.value)}.to(tl.int{bits})", "i")
        inner = self.let(self.index(atom.index), "i")
        return self.let(f"{inner} {'//' if isinstance(atom, Div) else '%'} {self.size(atom.divisor)}", "i")

    def value(self, root: Value) -> str:
        for value in walk([root], self._names.__contains__):
            if value not in self._names and (value is root or value.op != "constant"):
                self._names[value] = self.let(self._compute(value))
        return str(self._names[root])

    def wait(self, values: Sequence[Value] = ()) -> None:
        """Wait for the previous launch, if this one starts early. The weights in `values` are loaded first."""
        if self._loads_early:
            for site in find("load", values):
                is_weight = site.buffer.data is not None and site.dtype.is_floating_point
                if is_weight and not site.children and all(axis in self._names for axis in site.free):
                    self.value(site)
            self.line("tl.extra.cuda.gdc_wait()")

    def define_result(self, name: str, axes: Iterable[Var]) -> None:
        """Say along which blocks a template's local variable runs."""
        self._spans[name] = frozenset(axes)

    def store(self, stores: Sequence[Store]) -> None:
        """All loads come first, since a store may replace what another one's value reads."""
        lines = []
        for store in stores:
            value, position = self.value(store.value), store.position
            free = store.free.union(*(self._spans[local.args[0]] for local in find("local", store.values)))
            name = self.parameter(store.buffer, "fault" if store.buffer is FAULT_WORD else "out")
            place = f"{name} + ({self._offset(position)})"
            # The pointers must have the value's shape, also along an axis of size 1.
            place += "".join(f" + 0 * {block}" for block in self._block_names(free - position.free))
            place += "" if self._block_names(free) else " + tl.zeros((1, 1), tl.int32)"
            masks = self.range_mask(free) + ([] if store.mask is TRUE else [self.value(store.mask)])
            masks += [f"({name}.to(tl.int64) != 0)"] if store.buffer is FAULT_WORD else []
            arguments = ", ".join([place, value, *([" & ".join(masks)] if masks else [])])
            atomic = "add" if store.fold == "sum" else store.fold
            lines.append(f'tl.atomic_{atomic}({arguments}, sem="relaxed")' if store.adds else f"tl.store({arguments})")
        self.line(*lines)

    def _block_names(self, axes: Iterable[Var]) -> list[str]:
        return sorted(self._names[axis].name for axis in axes if self._names[axis].is_block)

    def _load(self, site: Value) -> str:
        position = site.position
        name = self.parameter(site.buffer, "in" if site.buffer.data is None else "weight")
        place = f"{name} + ({self._offset(position)})"
        masks = self.range_mask(site.free) + ([self.value(site.mask)] if site.mask else [])
        if not masks:
            return f"tl.load({place})"
        if not self._block_names(position.free):
            place += " + tl.zeros((1, 1), tl.int32)"
        return f"tl.load({place}, {' & '.join(masks)}, {'0.0' if site.dtype.is_floating_point else '0'})"

    def _compute(self, value: Value) -> str:
        op, args, kind = value.op, value.args, type_name(value.dtype)
        if op == "load":
            return self._load(value)
        if op == "constant":
            return _constant(value)
        if op == "local":
            return str(args[0])
        if op == "size":
            is_float = self.target.expr(args[0]).is_float
            return f"tl.cast({self.parameter(args[0], 'number') if is_float else self.size(args[0])}, {kind})"
        if op == "index":
            return f"tl.cast({self.index(args[0])}, {kind})"
        if op == "inside":
            bits = 32 if self._is_narrow(args[0]) else 64
            name = self.let(f"tl.cast({self.index(args[0])}, tl.int{bits})", "i")
            bounds = args[0].bounds()
            tests = [] if bounds and at_most(0, bounds[0]) else [f"({name} >= 0)"]
            tests += [] if bounds and at_most(bounds[1], args[1] - 1) else [f"({name} < {self.size(args[1])})"]
            return " & ".join(tests)
        if op in ("add", "sub", "mul"):
            return arithmetic(op, *self._operands(*args), value.dtype)
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(self._operands(*args))
        if op == "fma" and value.dtype == torch.float32:
            return f"tl.fma({', '.join(map(self._operand, args))})"
        operands = [self.value(arg) for arg in args]
        if op == "cast" and _drops_bits(args[0].dtype, value.dtype):
            # Triton takes a run of consecutive numbers for one even after it has wrapped. The mask hides the run.
            return f"({operands[0]} & {2 ** (8 * value.dtype.itemsize) - 1}).to({kind})"
        if op in ("cast", "bitcast"):
            return f"{operands[0]}.to({kind}{', bitcast=True' if op == 'bitcast' else ''})"
        if op == "not":
            return f"{operands[0]} == 0" if value.dtype == torch.bool else f"~{operands[0]}"
        if op in ("maximum", "minimum"):
            nans = ", tl.PropagateNan.ALL" if value.dtype.is_floating_point else ""
            return f"tl.{op}({', '.join(operands)}{nans})"
        if value.dtype == torch.float64 and op in ("div", "sqrt"):  # These are exact in float64 anyway.
            return " / ".join(operands) if op == "div" else f"tl.sqrt({operands[0]})"
        return f"{FORMS[op]}({', '.join(operands)})"

    def _operands(self, left: Value, right: Value) -> tuple[str, str]:
        """At most one of the two is a literal."""
        right_text = self._operand(right)
        return self.value(left) if right.op == "constant" else self._operand(left), right_text

    def _operand(self, value: Value) -> str:
        """Beside a tensor, an ordinary number takes that tensor's type."""
        literal = value.op == "constant" and value.dtype in (torch.float32, torch.int32, torch.int64)
        if literal and (1e-30 < abs(value.number) < 2**31 or value.args[0] in ("0", "0.0")):
            return str(np.float32(value.number)) if value.number % 1 else str(value.args[0])
        return self.value(value)


def _drops_bits(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast cuts an integer down to 8 or 16 bits."""
    if source.is_floating_point or target.is_floating_point or target == torch.bool:
        return False
    return target.itemsize < min(source.itemsize, 4)


def _constant(value: Value) -> str:
    number, dtype = value.number, value.dtype
    if not dtype.is_floating_point:
        return f"tl.full((), {number}, {type_name(dtype)})"
    text = repr(number) if dtype == torch.float64 else str(np.float32(number))
    text = text if math.isfinite(number) else f'float("{number}")'
    wide = "tl.float64" if dtype == torch.float64 else "tl.float32"
    # Triton drops the sign of a literal zero.
    made = f"(tl.full((), 0, {wide}) * -1.0)" if text == "-0.0" else f"tl.full((), {text}, {wide})"
    return made if dtype.itemsize >= 4 else f"{made}.to({type_name(dtype)})"
