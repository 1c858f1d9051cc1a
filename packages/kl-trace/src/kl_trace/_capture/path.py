"""What one trace of a model gives."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kl_core import TraceError, Tree
from kl_trace._capture.questions.asked import Asked
from kl_trace._capture.questions.needless_copies import without_needless_copies
from kl_trace._capture.shims.compiling import Answers
from kl_trace._ir.cuts import Read
from kl_trace._ir.fingerprint import fingerprints
from kl_trace._ir.tape import Operation, Ref, Tape
from kl_trace._sizes.shape_env import Guard


@dataclass
class ExecutionPath:
    """One way through `forward`: the tape that it records wherever `guards` hold.

    The tape's first storages are the inputs. `frozen` has the storages that must not change between runs, with the
    error if they do.

    If it stops for the host to make these `reads`, its `results` are all that it has touched. The values in `zeros`
    were read before, and the code got them as a plain 0. It heard these `answers`. What it has `asked` about its
    tensors' memory is noted.
    """

    point: dict[str, int]
    tape: Tape
    guards: list[Guard]
    returns: Tree
    results: list[tuple[str, Ref]]
    frozen: dict[int, TraceError]
    reads: tuple[Read, ...] = ()
    zeros: frozenset[str] = frozenset()
    answers: Answers | None = None
    asked: Asked = field(default_factory=Asked)

    @property
    def refs(self) -> list[Ref]:
        return [ref for _, ref in self.results]

    def with_tape(self, tape: Tape, refs: Sequence[Ref]) -> ExecutionPath:
        return replace(
            self, tape=tape, results=[(label, ref) for (label, _), ref in zip(self.results, refs, strict=True)]
        )

    @property
    def progress(self) -> float:
        """How far it gets before the host must read."""
        return len(self.tape.events) if self.reads else math.inf

    def makes_graph_of(self, other: ExecutionPath, known: Mapping[Any, int] | None = None) -> bool:
        """Whether both make one graph, wherever the symbols in `known` have those values.

        A `contiguous()` that one of them leaves out makes no difference where it would not copy.
        """
        if self._is_like(other, known):
            return True
        if not known or self.reads or not (self.tape.copies or other.tape.copies):
            return False
        return self._without_optional_copies(known)._is_like(other._without_optional_copies(known), known)

    def _without_optional_copies(self, known: Mapping[Any, int]) -> ExecutionPath:
        optional = {copy.storage for copy in self.tape.copies}

        def is_optional(_: int, clone: Operation) -> bool:
            return any(ref and ref.storage in optional for ref in clone.outputs)

        return self.with_tape(*without_needless_copies(self.tape, self.refs, known, is_optional))

    def _is_like(self, other: ExecutionPath, known: Mapping[Any, int] | None) -> bool:
        ours, theirs = (
            next(fingerprints(path.tape, [(len(path.tape.events), path.refs)], known)) for path in (self, other)
        )
        stops = [[(read.symbol, read.value.storage) for read in path.reads] for path in (self, other)]
        labels = [[label for label, _ in path.results] for path in (self, other)]
        is_alike = not self.reads or (labels[0], self.progress) == (labels[1], other.progress)
        is_alike = is_alike and stops[0] == stops[1] and self.zeros == other.zeros
        return ours == theirs and self.returns == other.returns and is_alike
