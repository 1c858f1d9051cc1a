"""Shows that each load and store of a rule stays inside its tensor, or else makes the plugin refuse those sizes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from kl_core import Expr, fold
from kl_trace._generate.bounds import index_range, is_never_negative
from kl_trace._generate.index import Index, Lookup, Var, loops, of, unflatten, weighted_sum
from kl_trace._generate.ops import Op
from kl_trace._generate.target import Target
from kl_trace._generate.values import FALSE, Inside, Value
from kl_trace._ir.tape import Ref
from kl_trace._sizes.arithmetic import at_most, plain, volume
from kl_trace._sizes.symbols import Size


class Accesses:
    """Proves that each load and store is in range, or else guards it. Rules reach tensors only through this class.

    `origin` is the user's line that the present accesses come from.

    A position that is read from a tensor counts as in range: whoever uses a `Lookup` masks the others. The proofs stay
    true after fusion, which computes a definition only at its own indices, or else under the reader's mask.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self.origin = ""
        self._views: dict[Hashable, tuple[tuple[Var, ...], tuple[Index, ...]]] = {}

    def of_view(self, ref: Ref, shape: tuple[Size, ...]) -> tuple[tuple[Var, ...], tuple[Index, ...]]:
        """A variable for each axis of `ref`, and the indices that they give in a buffer of this `shape`.

        Each access replaces those variables, so views with the same layout share them.
        """
        key = ref.sizes, ref.strides, ref.offset, shape
        if key not in self._views:
            axes = loops(ref.sizes)
            steps = [(of(axis), plain(stride)) for axis, stride in zip(axes, ref.strides, strict=True)]
            position = weighted_sum(steps, ref.offset)
            self.require_inside([position], [volume(shape)])
            self._views[key] = axes, unflatten(position, shape)
        return self._views[key]

    def require_inside(self, indices: Sequence[Index], sizes: Sequence[Size], mask: Value | None = None) -> None:
        """Make sure that `0 <= index < size` on each axis, wherever `mask` is true."""
        if mask is FALSE or 0 in sizes:
            return
        # A mask such as `inside(index, 10)` bounds that index by itself, to 0..9.
        masked_to = {test.index: test.size for test in _conjuncts(mask) if isinstance(test, Inside)}
        for index, size in zip(indices, sizes, strict=True):
            if isinstance(index.atom, (Var, Lookup)) and index.atom.size == size:
                continue
            low, high = (0, masked_to[index] - 1) if index in masked_to else index_range(index)
            unproved = [gap for gap in (low, plain(size - 1 - high)) if not self._is_proved(gap)]
            if unproved:
                self._guard(index, unproved)

    def _is_proved(self, gap: Size) -> bool:
        return self._target.interval(gap)[0] >= 0 or is_never_negative(gap)

    def _guard(self, index: Index, gaps: Sequence[Size]) -> None:
        """Make the plugin require that none of `gaps` is negative, unless a loop around the access is empty."""
        expr = self._target.expr
        lengths = sorted({axis.size for axis in index.free if not at_most(1, axis.size)}, key=str)
        is_empty = [Expr.call("le", expr(length), 0) for length in lengths]
        is_inside = fold("and", [Expr.call("le", 0, expr(gap)) for gap in gaps])
        self._target.require(fold("or", [*is_empty, is_inside]), self.origin)


def _conjuncts(mask: Value | None) -> Iterator[Value]:
    """The tests that are all true where `mask` is."""
    if mask is not None and mask.applies(Op.AND):
        for operand in mask.operands:
            yield from _conjuncts(operand)
    elif mask is not None:
        yield mask
