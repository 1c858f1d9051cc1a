"""Finds out which steps of a program matter, and how they read each buffer. Fusion decides by that."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kl_trace._generate.index import Var
from kl_trace._generate.rewrite import find, walk
from kl_trace._generate.steps import BoundsCheck, Define, Kept, PartialWrite, Step
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Template, template_of
from kl_trace._generate.values import Load, Reduce, TemplateResult, TensorBuffer, Value
from kl_trace._sizes.arithmetic import plain


@dataclass(frozen=True)
class Site:
    """A load, and the variables of the loops around it."""

    load: Load
    loops: frozenset[Var]


def sites_in(values: Iterable[Value], loops: Iterable[Var]) -> Iterator[Site]:
    """The loads in `values`, which are computed inside `loops`. Those inside a reduction have its loops."""
    around = frozenset(loops)
    for value in walk(values, lambda value: isinstance(value, Reduce)):
        if isinstance(value, Load):
            yield Site(value, around)
        elif isinstance(value, Reduce):
            yield from sites_in(value.children, value.free | {value.column})


def templates_in(values: Iterable[Value]) -> list[Template]:
    """The templates whose results `values` need."""
    return [template_of(value) for value in find(TemplateResult, values)]


def all_loads(values: Sequence[Value]) -> list[Load]:
    """The loads in `values`, and those in the operands of their templates."""
    roots = list(values)
    for template in templates_in(values):
        roots += [*template.tiles, *template.extras]
    return find(Load, roots)


class Usage:
    """How a program reads its buffers, given that the `wanted` ones are read after its last step.

    Attributes:
        live_steps: The steps that matter, in order, each with its position.
        last_read: For each buffer that is read, the position of the last step that reads it.
        elements_read: How many elements of each buffer are read in all, at the example's sizes.
        masked_rereads: How many more reads that count leaves out, because a masked load comes to an element again. A
            gather, a padded window and a broadcast part of a concatenation all may.
    """

    def __init__(self, steps: Sequence[Step], wanted: Sequence[TensorBuffer], target: Target) -> None:
        self._target = target
        self.live_steps: list[tuple[int, Step]] = []
        self.last_read = dict.fromkeys(wanted, len(steps))
        self.elements_read: dict[TensorBuffer, float] = collections.defaultdict(float)
        self.masked_rereads: dict[TensorBuffer, float] = collections.defaultdict(float)
        for position, step in reversed(list(enumerate(steps))):
            if self._is_live(step):
                for buffer in self._note_reads(step):
                    self.last_read.setdefault(buffer, position)
                self.live_steps.append((position, step))
        self.live_steps.reverse()

    def _is_live(self, step: Step) -> bool:
        if isinstance(step, Define):
            return step.buffer in self.last_read
        if isinstance(step, PartialWrite):
            return step.store.buffer in self.last_read
        return True

    def _note_reads(self, step: Step) -> Iterable[TensorBuffer]:
        """Count the elements that a step reads, and return their buffers."""
        if isinstance(step, Kept):
            return step.buffers.values()
        if isinstance(step, BoundsCheck):
            # A check's reads are not counted, so that the rest fuses as it would without the check.
            return [site.buffer for site in find(Load, [value for store in step.stores for value in store.values])]
        values, axes = _values_and_loops(step)
        self._count(sites_in(values, axes))
        for template in templates_in(values):
            self._count(sites_in(template.extras, template.operand_axes or template.axes))
            for site in find(Load, template.tiles):
                self.elements_read[site.buffer] = math.inf
        return [site.buffer for site in all_loads(values)]

    def _count(self, sites: Iterable[Site]) -> None:
        for site in sites:
            buffer = site.load.buffer
            count = math.prod(self._target.example(axis.size) for axis in site.loops | site.load.free)
            if site.load.mask is not None:
                # A mask mostly picks out one part of a concatenation, or leaves out padding.
                count = min(count, self._target.example(buffer.size))
                self.masked_rereads[buffer] += count * max(self._visits(site) - 1, 0)
            self.elements_read[buffer] += count

    def _visits(self, site: Site) -> float:
        """How often a load comes to each place that its indices can reach, on average."""
        example = self._target.example
        indices = site.load.indices
        # A loop that only the mask depends on picks a part, as in `stack`.
        loops = (site.loops - site.load.free).union(*(index.free for index in indices))
        places = 1
        for index in indices:
            bounds = index.bounds()
            if bounds is None:
                return 1
            places *= max(example(plain(bounds[1] - bounds[0] + 1)), 1)
        return math.prod(example(axis.size) for axis in loops) / places


def _values_and_loops(step: Define | PartialWrite) -> tuple[list[Value], tuple[Var, ...]]:
    if isinstance(step, PartialWrite):
        return step.store.values, step.axes
    assert step.buffer.value is not None
    return [step.buffer.value], step.buffer.axes
