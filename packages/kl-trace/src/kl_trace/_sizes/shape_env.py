"""PyTorch's shape environment, with every question about a size answered and written down by us.

This is the one module that knows `ShapeEnv`'s private parts.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sympy
import torch

from kl_core import Expr, Symbol, TraceError
from kl_trace._compat.torch_api import Max, ShapeEnv, ValueRanges, bound_sympy
from kl_trace._example.origin import origin, refusal, trace_only
from kl_trace._sizes.declare import Declaration
from kl_trace._sizes.symbols import Symbols, size_of

# At a size of 1, these operators give another result than their general formula does.
_SENSITIVE_TO_ONE = ("squeeze",)
_COMPARE_SIZES = ("slice", "select", "narrow", "split", "chunk", "unbind", "unfold", "diagonal")
# These names contain one of the words above, but the operators are of neither kind.
_NAMESAKES = ("unsqueeze", "masked_select")
_INDEXING = ("__getitem__", "__setitem__")
_LAYOUT_ONLY = {
    *("slice", "select", "transpose", "permute", "unsqueeze", "expand", "view", "reshape", "flatten"),
    *("copy_", "matmul"),
}

_Result = TypeVar("_Result")
_Answers = dict[Expr, Expr | None]
"""The conditions that some work has assumed, in order, each with the size that it has `fixed` as in `Guard`."""


@dataclass(frozen=True)
class Guard:
    """A condition on the sizes that a trace assumed, and the line that asked about it.

    - `branch`: whether the model's own code asked, and not an operator.
    - `fixed`: the size that the code turned into a plain number, as `int(n)` does, if it did.
    - `position`: the number of events that the tape had by then.
    """

    holds: Expr
    origin: str
    branch: bool
    fixed: Expr | None = None
    position: int = field(default=0, compare=False)


class NeedsValue(BaseException):
    """Raised where the code cannot go on until the host has read a value. That ends a stage."""


def data_dependent(what: str) -> TraceError:
    """The error for code that needs a tensor's value where no read on the host is allowed."""
    return refusal(
        f"{what}, which depends on the data and so is unknown until the GPU has run",
        "Compute that outside forward. Or keep it in a tensor, and size grids and results by an upper bound.",
    )


class SizeEnv(ShapeEnv):
    """A shape environment that answers each question with the sizes at `point`, and never rewrites a symbol.

    Operators keep asking whether a size is 1, to broadcast or to choose among equal layouts. They hear "no". That gives
    a result that is right at 1 too, so it needs no guard. With `exact`, they hear the truth instead. What an operator
    demands of a size, as `topk(2)` demands two elements, is a guard at 1 too.

    Operators also hear that a size in `may_be_zero` is not 0. `guard_empty_sizes` adds the guards that this needs.

    - `reads`: the symbols that stand for values of tensors, which the host reads.
    - `unread`: those of `reads` whose value is not known in this stage.
    - `position`: a function that gives the present length of the tape.
    - `stops`: the length of the tape at each question about an unread value. A `finally` block may record more events.
    - `before_fixing`: a function that is called with each size that is about to become a plain number.
    - `unless_it_fails`: refusals that count only if the model raises no error. Formatting that error's message may be
      what caused them.
    """

    def __init__(self, symbols: Symbols, declaration: Declaration, point: Mapping[str, int], *, exact: bool) -> None:
        super().__init__(
            duck_shape=False,
            specialize_zero_one=False,
            should_record_events=False,
            prefer_deferred_runtime_asserts_over_guards=True,  # This tells a demand from a question.
        )
        self.symbols = symbols
        self.point = dict(point)
        self.exact = exact
        self.declaration = declaration
        self.assumed: dict[Expr, Guard] = {}
        self.operators: list[str] = []
        self.reads = set(declaration.reads)
        self.unread: set[str] = set()
        self.position: Callable[[], int] = lambda: 0
        self.before_fixing: Callable[[Expr], None] = lambda meaning: None
        self.stops: list[int] = []
        self.unless_it_fails: list[TraceError] = []
        self._has_value = False
        self._general: dict[tuple[Any, bool], Any] = {}
        self._numbers: dict[Any, Any] = {}
        self._heard: _Answers = {}
        self._hears_demands = True
        self._memory = self._shared_memory()
        self.sizes = {s.name: self.define(Expr.of(s.name), s.low, s.high) for s in declaration.symbols}
        self.may_be_zero = {size_of(self.sizes[s.name]) for s in declaration.symbols if s.low == 0}

    def follows_empty(self, size: Any) -> bool:
        """Whether `size` depends on a symbol that is declared to be 0 at times."""
        return not self.may_be_zero.isdisjoint(getattr(size, "free_symbols", ()))

    def define(self, meaning: Expr, low: int, high: int) -> Any:
        """A `SymInt` that stands for `meaning`, which lies in `low..high`."""
        if low == high:
            return low
        symbol = self.symbols.symbol(meaning, positive=low > 0)
        hint = meaning.integer(self.point)
        if symbol not in self.var_to_range:
            self.add_backed_var_to_val(symbol, hint)
            self.var_to_range[symbol] = ValueRanges(low, high)
            self._memory = self._shared_memory()
        return self.create_symintnode(symbol, hint=hint)

    def _shared_memory(self) -> dict[Hashable, list[Any]]:
        """What `remembered` has of all environments that answer as this one does, wherever the same guards hold."""
        ranges = frozenset(self.var_to_range.items())
        return self.symbols.memories.setdefault((self.exact, self.declaration.automatic, ranges), {})

    def remembered(self, key: Hashable, work: Callable[[], _Result]) -> _Result:
        """What `work` gives. That must depend only on `key`, and on the answers to its questions about sizes.

        An earlier result serves if all that its work assumed holds at this point. That is then assumed here too.
        """
        memory = self._memory
        key = key, tuple(self.operators), self._has_value, self._hears_demands, torch.get_default_dtype()
        for heard, earlier in memory.get(key, ()):
            if all(holds in self.assumed or holds.evaluate(self.point) for holds in heard):
                for holds, fixed in heard.items():
                    self.adopt(holds, fixed)
                return earlier  # type: ignore[no-any-return]
        outer = self._heard
        heard = self._heard = {}
        try:
            result = work()
        finally:
            outer.update(heard)
            self._heard = outer
        if memory is self._memory:  # Otherwise the work has defined a symbol.
            memory.setdefault(key, []).append((heard, result))
        return result

    @contextlib.contextmanager
    def without_demands(self) -> Iterator[None]:
        """Inside the block, each demand counts as met. That is for making a tensor whose layout is valid."""
        before = self._hears_demands
        self._hears_demands = False
        try:
            yield
        finally:
            self._hears_demands = before

    def fork(self) -> SizeEnv:
        """An environment for the same sizes at the same point, which has assumed nothing yet."""
        return SizeEnv(self.symbols, self.declaration, self.point, exact=self.exact)

    def symbolic(self, value: Any) -> Any:
        """The `SymInt`, `SymFloat` or `SymBool` for a size or a number on a tape. It is the inverse of `size_of`."""
        if not isinstance(value, sympy.Basic):
            return value
        if value not in self._numbers:
            self._numbers[value] = self._new_number(value)
        return self._numbers[value]

    def _new_number(self, value: Any) -> Any:
        for symbol in value.free_symbols - self.var_to_range.keys():  # Another environment has defined it.
            self.define(self.symbols.expr(symbol), 1 if symbol.is_positive else 0, 2**62)
        meaning = self.symbols.expr(value)
        if not isinstance(value, sympy.Expr):
            return self.create_symboolnode(value)
        if meaning.is_float:
            return self.create_symfloatnode(value, hint=meaning.evaluate(self.point))
        return self.create_symintnode(value, hint=meaning.integer(self.point))

    def adopt(self, holds: Expr, fixed: Expr | None) -> None:
        """Assume what another environment has assumed."""
        if fixed is not None and holds not in self.assumed and fixed.symbols.isdisjoint(self.unread):
            self.before_fixing(fixed)
        self.assume(holds, fixed)

    def define_unread(self, symbol: Symbol) -> Any:
        """A `SymInt` for a value that the host has yet to read. A question about it raises `NeedsValue`."""
        self.point[symbol.name] = symbol.high
        self.reads.add(symbol.name)
        self.unread.add(symbol.name)
        size = self.sizes[symbol.name] = self.define(Expr.of(symbol.name), symbol.low, symbol.high)
        self.may_be_zero.add(size_of(size))
        return size

    def bounds(self, size: torch.SymInt) -> tuple[int, int]:
        known = self.bound_sympy(size_of(size))
        return int(max(known.lower, -(2**62))), int(min(known.upper, 2**62))

    @contextlib.contextmanager
    def inside(self, operator: str | None) -> Iterator[None]:
        """Inside the block, questions count as those of this PyTorch operator, or with None as the model's own."""
        before = self.operators
        self.operators = [] if operator is None else [*before, operator]
        try:
            yield
        finally:
            self.operators = before
            self._has_value = self._has_value and bool(before)

    def hand_over_value(self) -> None:
        """Note that the outermost operator has read a tensor's value.

        A value of 0 or 1 is no special case, as such a size is. So that operator gets true answers from now on.
        """
        self._has_value = bool(self.operators)

    def fix(self, value: Any) -> Any:
        """The number that a size has in this trace, which is assumed from now on."""
        meaning = self.symbols.expr(value)
        if meaning.symbols.isdisjoint(self.unread):
            self.before_fixing(meaning)
        number = meaning.evaluate(self.point)
        self.assume(Expr.call("eq", meaning, number), meaning)
        return number

    def follows_from_bounds(self, condition: torch.SymBool | bool) -> bool:
        """Whether `condition` holds at all values that its sizes can have. Asking needs neither a guard nor a read."""
        return bool(self.bound_sympy(sympy.sympify(size_of(condition))).lower == sympy.true)

    def assume(self, holds: Expr, fixed: Expr | None = None) -> None:
        if not holds.symbols:
            return
        if holds.symbols & self.unread:
            self.stops.append(self.position())
            raise trace_only(NeedsValue())
        self._heard.setdefault(holds, fixed)
        if holds not in self.assumed:
            self.assumed[holds] = Guard(
                holds, origin(), branch=not self.operators, fixed=fixed, position=self.position()
            )

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        question = sympy.sympify(orig_expr)
        if not isinstance(question, sympy.logic.boolalg.Boolean) or question.is_Symbol:
            return sympy.sympify(self.fix(question))
        if self.operators and not (self.exact or self._has_value or self._asked_by(_SENSITIVE_TO_ONE)):
            if self._asks_for_gaps(question, kwargs.get("fallback_value")):
                return sympy.true
            compares = self._asked_by(_COMPARE_SIZES) or self.operators[-1] in _INDEXING
            question = self._generalise(question, not compares)
        holds = self.symbols.expr(question.replace(_is_density, lambda *_: sympy.Integer(0)))
        answer = bool(holds.evaluate(self.point))
        self.assume(holds if answer else self.symbols.expr(sympy.Not(question)))
        return sympy.sympify(answer)

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> bool:  # type: ignore[override]
        """Whether a condition holds without which the code raises an error, as in `torch._check`."""
        if not self._hears_demands:
            return True
        demand = sympy.sympify(orig_expr)
        if not self.evaluate_expr(demand):
            return False
        if not self.operators or demand.find(_is_density) or self._bounds_above_zero(demand).lower == sympy.true:
            return True
        empty = [sympy.Eq(size, 0) for size in self.may_be_zero & demand.free_symbols]
        holds = self.symbols.expr(sympy.Or(demand, *empty))
        answer = bool(holds.evaluate(self.point))
        self.assume(holds if answer else Expr.call("not", holds))
        return answer

    def _bounds_above_zero(self, value: Any) -> Any:
        """The range of `value` where no size is 0."""
        if not self.follows_empty(value):
            return self.bound_sympy(value)
        above_zero = {symbol: ValueRanges(1, self.var_to_range[symbol].upper) for symbol in self.may_be_zero}
        return bound_sympy(value, self.var_to_range | above_zero)

    def _asked_by(self, kinds: Sequence[str]) -> bool:
        names = [name for name in self.operators if not any(other in name for other in _NAMESAKES)]
        return any(kind in name for name in names for kind in kinds)

    def _asks_for_gaps(self, question: Any, default: bool | None) -> bool:
        """Whether an operator asks if a view, such as `cache[:, :n]`, has gaps, and may be told "yes".

        That answer gives a result that is right at full length too. But if the size is automatic and has the full
        length in this trace, the operator hears the truth, since the model may allow the size no other value.
        """
        if not (
            isinstance(question, sympy.Ne) and any(operand.is_Integer and operand > 1 for operand in question.args)
        ):
            return False
        if not default and self.operators[-1].partition(".")[0] not in _LAYOUT_ONLY:
            return False
        differs = self.symbols.expr(question)
        return not differs.symbols & self.declaration.automatic or bool(differs.evaluate(self.point))

    def _generalise(self, question: Any, orders: bool) -> Any:
        """The question, with each relation that only asks whether a size is above 1 replaced by its answer.

        `orders`: whether inequalities, such as `n > 1`, are answered too. Otherwise only `==` and `!=` are.
        """
        if (question, orders) not in self._general:
            answers = {relation: self._at_general_sizes(relation, orders) for relation in question.atoms(sympy.Rel)}
            self._general[question, orders] = sympy.sympify(question.xreplace(answers))
        return self._general[question, orders]

    def _at_general_sizes(self, relation: Any, orders: bool) -> Any:
        """The relation's truth if all that it asks is whether some size is above 1, and otherwise the relation."""
        if self.follows_empty(relation) and (orders or isinstance(relation, (sympy.Eq, sympy.Ne))):
            relation = relation.replace(self._is_clamped_size, lambda clamp: clamp.args[1])
            decided = relation.xreplace({size: sympy.Dummy(integer=True, positive=True) for size in self.may_be_zero})
            if not isinstance(decided, sympy.Rel):
                return decided
        left, right = (operand.replace(_is_division, _as_quotient) for operand in relation.args)
        if type(left).__name__ in ("Mod", "PythonMod") and right == 0 and self._is_size(left.args[1] / left.args[0]):
            return relation.func(1, 0) if orders else relation
        if _is_density(left):
            return relation.func(int(_is_dense(left.args)), right)
        if not (orders or isinstance(relation, (sympy.Eq, sympy.Ne))) or 0 in (left, right):
            return relation
        if right == 1 and not isinstance(relation, (sympy.Lt, sympy.Ge)) and self._may_exceed_one(left):
            return relation.func(2, 1)
        if right == 2 and isinstance(relation, (sympy.Lt, sympy.Ge)) and self._may_exceed_one(left):
            return relation.func(2, 2)
        if self._is_size(left / right):
            return relation.func(2, 1)
        return relation.func(1, 2) if self._is_size(right / left) else relation

    def _is_size(self, value: Any) -> bool:
        if not value.free_symbols or not value.is_integer:
            return False
        known = self._bounds_above_zero(value)
        return bool(known.lower >= 1 and known.upper > 1)

    def _is_clamped_size(self, value: Any) -> bool:
        """Whether `value` is `Max(1, size)`. PyTorch counts each size as at least 1 in a stride."""
        return isinstance(value, Max) and len(value.args) == 2 and value.args[0] == 1 and self._is_size(value.args[1])

    def _may_exceed_one(self, value: Any) -> bool:
        """Whether `value` can be above 1. It may be 0 too, as `seq - 1` can, but that is a question of its own."""
        return bool(value.free_symbols and value.is_integer and self.bound_sympy(value).upper > 1)

    def create_unbacked_symint(self, *args: Any, **kwargs: Any) -> Any:
        raise data_dependent(f"calls {self.operators[0] if self.operators else 'an operator'} for a result's size")

    create_unbacked_symfloat = create_unbacked_symbool = create_unbacked_symint


def _is_division(value: Any) -> bool:
    return type(value).__name__ == "FloorDiv"


@functools.lru_cache(1 << 14)
def _as_quotient(division: Any) -> Any:
    """The division as a plain quotient if it never rounds, and otherwise as it is."""
    exact = sympy.cancel(division.args[0] / division.args[1])
    return exact if exact.is_integer else division


def _is_density(value: Any) -> bool:
    return type(value).__name__ == "IsNonOverlappingAndDenseIndicator"


def _is_dense(layout: Sequence[Any]) -> bool:
    rank = len(layout) // 2
    return dense_order(layout[:rank], layout[rank:]) is not None


def dense_order(sizes: Sequence[Any], strides: Sequence[Any]) -> list[int] | None:
    """The axes from outermost to innermost, if these strides leave no gap and no overlap."""
    left = [axis for axis in reversed(range(len(sizes))) if sizes[axis] != 1]
    order: list[int] = []
    reach = 1
    while left:
        axis = next((a for a in left if strides[a] == reach or _same(strides[a], reach)), None)
        if axis is None:
            return None
        left.remove(axis)
        order.insert(0, axis)
        reach = reach * sizes[axis]
    moved = iter(order)
    return [axis if sizes[axis] == 1 else next(moved) for axis in range(len(sizes))]


def _same(first: Any, second: Any) -> bool:
    difference = first - second
    return isinstance(difference, sympy.Expr) and bool(sympy.expand(difference) == 0)
