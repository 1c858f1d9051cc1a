"""Checks that a server may join requests along the first axis: each row's results must be its own alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kl_core._errors import InputError, RunError, UsageError
from kl_core._spec.domain import format_shape, shape_at
from kl_core._spec.dtypes import DTYPES
from kl_core._spec.expr import Expr
from kl_core._spec.manifest import Manifest

Array = np.ndarray[Any, Any]
Results = Mapping[str, Array]
Run = Callable[[tuple[Array, ...]], Results]

# The relative distance that rounding may put between two kernels' results, by the narrowest type on the way.
_ROUNDING = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_MOST_FLIPPED = 1 / 8
"""The largest share of an integer result's elements that may differ, since rounding can flip a near tie."""
_WORST_ERROR = 0.5
"""The largest relative error that any one element of a float result may have."""
_UNBATCHED = "export without max_batch_size (--max-batch-size)"


def batch_symbol(graphs: Sequence[Manifest], max_batch_size: int) -> str:
    """The name of the size that counts rows. It refuses a method whose shapes do not allow batches.

    `graphs` are the graphs that a call of the method can start with.
    """
    signature = graphs[0].signature
    who = graphs[0].label
    if signature.states:
        raise UsageError(
            f"{who} has the state {signature.states[0].label!r}, which the requests of a batch would share.",
            f"To keep a state for each client, give max_sequences (--max-sequences), and {_UNBATCHED}.",
        )
    first = next((info.shape[0] for info in signature.inputs if info.shape), None)
    symbol = next((symbol for symbol in signature.domain.symbols if Expr.of(symbol.name) == first), None)
    if symbol is None:
        raise UsageError(
            f"{who} has no batch axis: its inputs do not start with a dynamic size.",
            f"Compile it with the same Dim as axis 0 of each input, or {_UNBATCHED}.",
        )
    tensors = signature.inputs
    if graphs[0].stage is None:  # The results of a first stage are not those of its method.
        tensors += signature.results
    for info in tensors:
        if info.shape[:1] != (first,) or any(symbol.name in dim.symbols for dim in info.shape[1:]):
            raise UsageError(
                f"In {who}, {info.label!r} has the shape {format_shape(info.shape)}. To be batched, each input and "
                f"result must have {symbol.name} as its first axis, and in no other.",
                f"Give it a row for each row of the batch, or {_UNBATCHED}.",
            )
    for count in (max_batch_size, *range(1, min(max_batch_size, symbol.high))):
        sizes = signature.example | {symbol.name: count}
        if all(graph.signature.domain.violation(sizes) for graph in graphs):
            raise UsageError(
                f"The server may form any batch of up to {max_batch_size} rows, and {who} does not take {count}: "
                f"{signature.domain.violation(sizes)}.",
                "Compile it for each size from 1 to max_batch_size, or lower that.",
            )
    return symbol.name


def require_independent_rows(graphs: Sequence[Manifest], symbol: str, max_batch_size: int, run: Run) -> None:
    """Refuse a method whose rows affect each other.

    It runs made-up batches: the largest, a small one, and the largest that each graph takes.
    """
    example = graphs[0].signature.example
    counts = {max_batch_size, min(3, max_batch_size)}
    for graph in graphs:
        takes = (n for n in range(max_batch_size, 0, -1) if not graph.signature.domain.violation(example | {symbol: n}))
        counts.add(next(takes, 1))
    check = _RowCheck(graphs[0], symbol, run)
    try:
        for count in sorted(counts - {1}):
            check.batches_of(count)
    except (InputError, RunError) as error:
        raise check.undecided(f"it fails on made-up inputs. {error.cause}") from error


class _RowCheck:
    """Runs one method on made-up batches, and compares each row's results among them."""

    def __init__(self, graph: Manifest, symbol: str, run: Run) -> None:
        self._graph = graph
        self._symbol = symbol
        self._run = run
        self._random = np.random.default_rng(0)
        signature = graph.signature
        tensors = (*signature.inputs, *signature.results)
        types = {info.dtype for info in tensors} | {buffer.dtype for spec in graph.kernels for buffer in spec.buffers}
        if graph.matmul_tf32:
            types.add("float16")  # TF32 has the precision of float16.
        narrowest = max(_ROUNDING.values())
        self._tolerance = max((_ROUNDING.get(name, narrowest) for name in types if DTYPES[name].is_float), default=0)

    def undecided(self, reason: str) -> UsageError:
        return UsageError(
            f"The rows of {self._graph.label} cannot be checked: {reason}",
            "If you know that each row's results depend on that row alone, pass check_rows=False (--no-check-rows). "
            f"Otherwise {_UNBATCHED}.",
        )

    def batches_of(self, count: int) -> None:
        """Check batches of `count` rows.

        Results that are not finite show nothing. So a model that gives some is tried again on inputs between 0 and 1.
        """
        for as_fractions in (False, True):
            inputs = self._made_up(count, as_fractions=as_fractions)
            results = self._results(inputs)
            self._beside_other_rows(inputs, results, self._made_up(count, as_fractions=as_fractions, large=True))
            self._in_other_places(inputs, results)
            if all(np.isfinite(_wide(result)).all() for result in results.values()):
                return
        for name, result in results.items():
            if result.size and not np.isfinite(_wide(result)).any():
                raise self.undecided(f"on made-up inputs, no value of {name!r} is finite.")

    def _made_up(self, count: int, *, as_fractions: bool, large: bool = False) -> list[Array]:
        made = []
        signature = self._graph.signature
        for info in signature.inputs:
            shape = shape_at(info.shape, signature.example | {self._symbol: count})
            dtype = DTYPES[info.dtype]
            values: Any
            if not dtype.is_float:
                low, high, _ = self._graph.integers.get(info.name, (0, 1, False))
                values = self._random.integers(low, high, shape, dtype.numpy(), endpoint=True)
            elif as_fractions:
                values = self._random.uniform(0.5, 0.9, shape) if large else self._random.uniform(0.1, 0.5, shape)
            else:  # Larger values move a shared maximum or scale.
                values = self._random.normal(1, 7, shape) if large else self._random.normal(0, 1, shape)
            made.append(values.astype(dtype.numpy()))
        return made

    def _results(self, inputs: Sequence[Array]) -> Results:
        results = self._run(tuple(array.copy() for array in inputs))
        for name, result in results.items():
            if result.shape[:1] != inputs[0].shape[:1]:
                raise self._refusal(f"{len(inputs[0])} rows give {name!r} the shape {format_shape(result.shape)}")
        return results

    def _beside_other_rows(self, inputs: list[Array], results: Results, others: list[Array]) -> None:
        """Check that rows keep their results when the other rows of the batch are replaced by `others`.

        The same kernels run each time, so no bit may change if the model is repeatable. A model that reads values on
        the host gets a tolerance, since those values can pick other kernels.
        """
        repeats = (self._results(inputs) for _ in range(2))
        exact = self._graph.stage is None and not any(self._difference(again, results, 0) for again in repeats)
        for kept in _halves(len(inputs[0])):
            mixed = [array.copy() for array in others]
            for target, array in zip(mixed, inputs, strict=True):
                target[kept] = array[kept]
            found = _rows(self._results(mixed), kept)
            expected = _rows(results, kept)
            if name := self._difference(found, expected, 0 if exact else self._tolerance):
                raise self._refusal(f"a row of {name!r} changes with the other rows of its batch")

    def _in_other_places(self, inputs: list[Array], results: Results) -> None:
        """Check that rows keep their results at another place in the batch, and in a batch of their own."""
        count = len(inputs[0])
        order = np.roll(np.arange(count), 1)
        moved = self._results([array[order] for array in inputs])
        if name := self._difference(moved, _rows(results, order), self._tolerance):
            raise self._refusal(f"a row of {name!r} changes with its place in the batch")
        for row in (np.array([0]), np.array([count - 1])):
            alone = self._results([array[row] for array in inputs])
            if name := self._difference(alone, _rows(results, row), self._tolerance):
                raise self._refusal(f"a row of {name!r} is not the same alone as in a batch of {count}")

    @staticmethod
    def _difference(found: Results, expected: Results, tolerance: float) -> str | None:
        """The name of a result that differs or is missing, or None if all agree."""
        if unmatched := found.keys() ^ expected.keys():
            return min(unmatched)
        return next((name for name in expected if not _agree(found[name], expected[name], tolerance)), None)

    def _refusal(self, finding: str) -> UsageError:
        return UsageError(
            f"The requests of {self._graph.label} cannot be batched: {finding}.",
            f"Call eval() on the module and compute each row from that row alone, or {_UNBATCHED}. "
            "If you know that only rounding differs, pass check_rows=False (--no-check-rows).",
        )


def _halves(count: int) -> Iterator[Array]:
    """Sets of rows. For any two rows, one of the sets has the first and lacks the second."""
    rows = np.arange(count)
    for bit in range((count - 1).bit_length()):
        yield from (rows[(rows >> bit) & 1 == value] for value in (0, 1))


def _rows(results: Results, rows: Array) -> Results:
    return {name: result[rows] for name, result in results.items()}


def _wide(array: Array) -> Array:
    return array.astype(np.float64)


def _agree(found: Array, expected: Array, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    if not DTYPES[expected.dtype.name].is_float:  # Rounding can flip a near tie.
        return bool(np.count_nonzero(found != expected) <= min(10 * tolerance, _MOST_FLIPPED) * expected.size)
    found, expected = _wide(found), _wide(expected)
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return False
    found, expected = found[finite], expected[finite]
    if not expected.any():
        return not found.any()
    # Each value is measured against itself and the median, so that a few huge ones, as in a mask, hide no others.
    errors = np.abs(found - expected) / (np.abs(expected) + np.median(np.abs(expected[expected != 0])))
    return bool(errors.mean() <= tolerance and errors.max() <= min(30 * tolerance, _WORST_ERROR))
