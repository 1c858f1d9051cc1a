"""Finds which of a trace's answers about layouts and identity its graph depends on.

The model is traced once more, with wrong answers to the questions that it asked. If that makes the same graph, they do
not matter. So `if not x.is_contiguous(): x = x.contiguous()` restricts no call.
"""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kl_core import Assumption
from kl_trace._capture.questions.asked import Assumed
from kl_trace._capture.questions.contrary import Contrary, WrongNumber
from kl_trace._capture.questions.needless_copies import without_needless_copies
from kl_trace._capture.shims.host_math import NeedsPlainSizes
from kl_trace._capture.tracer import ExecutionPath, Failed, Tracer, ZeroNeedsOwnStages
from kl_trace._example.example import Example
from kl_trace._example.layout import Arrangement
from kl_trace._example.origin import is_users
from kl_trace._ir.call import KernelCall, identify
from kl_trace._ir.tape import KernelLaunch, Operation, Tape, leaves, writes

_MAX_ASSERTS = 16


def settle_questions(tracer: Tracer, paths: Sequence[ExecutionPath], configs: Mapping[tuple[Any, int], Any]) -> bool:
    """Add to `tracer.assumed` what these paths of one graph depend on.

    The launches of the first path must know what they write. Returns False if the paths are not right at a size of 1,
    and so must be traced again with exact sizes.
    """
    tape = paths[0].tape
    tried: set[Any] = set()
    for path in paths:
        asked = path.asked
        for copy in asked.copies:  # Whether a later write shows in both tensors depends on the layout.
            if any(not copy.storages.isdisjoint(_updates(event)) for event in tape.events[copy.position :]):
                asked.assume_of_each("layout", copy.inputs, copy.origin)
        if not path.reads and asked.questions.keys() - tried:  # The last stage has all of the questions.
            tried |= asked.questions.keys()
            _try_wrong_answers(tracer, path, tape, configs)
        for what, place in asked.assumed.items():
            tracer.assumed.setdefault(what, place)
    return tracer.exact or not any(path.asked.needs_exact for path in paths)


def assumptions_of(assumed: Assumed, example: Example) -> tuple[Assumption, ...]:
    """The assumptions as a signature lists them.

    Each notes which of its inputs the example itself shares. Such an example has been compared with one that does not.
    """
    keys = {
        "distinct": list(map(id, example.tensors)),
        "separate": [place.block for place in Arrangement(example.tensors).places],
    }
    found = []
    for (kind, inputs), place in assumed.items():
        shared = [keys[kind][at] for at in inputs] if kind in keys and not example.is_made_up else []
        found.append(Assumption(kind, inputs, place, tuple(map(shared.index, shared))))
    return tuple(found)


def _updates(event: Any) -> list[int]:
    return [] if isinstance(event, Operation) else writes(event)


def _try_wrong_answers(
    tracer: Tracer, path: ExecutionPath, complete: Tape, configs: Mapping[tuple[Any, int], Any]
) -> None:
    asked = path.asked
    other = _with_wrong_answers(tracer, path, configs)
    same_graph = other is not None and _plain(path, complete).makes_graph_of(_plain(other, complete))
    if not same_graph and any(question.about_one for question in asked.questions.values()):
        asked.needs_exact = True
    if other is None or not same_graph or not all(map(_launch_alike, path.tape.launches, other.tape.launches)):
        for question in asked.questions.values():
            asked.assume_of_each(question.kind, question.inputs, question.origin)


def _with_wrong_answers(
    tracer: Tracer, path: ExecutionPath, configs: Mapping[tuple[Any, int], Any]
) -> ExecutionPath | None:
    """Trace `path` again with wrong answers. Returns None if that fails.

    A question gets the true answer if the model's own `assert` objects to the wrong one: eager has no result there.
    """
    truthful = set[Any]()
    while len(truthful) < _MAX_ASSERTS:
        contrary = Contrary(frozenset(path.asked.questions), truthful)
        try:
            return tracer.trace_again(path, configs, contrary)
        except Failed as failure:
            if contrary.last is None or not _is_raised_by_the_model(failure.error.__cause__):
                return None
            truthful.add(contrary.last)
        except (NeedsPlainSizes, ZeroNeedsOwnStages):
            return None
        finally:
            contrary.end()
    return None


def _is_raised_by_the_model(error: BaseException | None) -> bool:
    if not isinstance(error, (AssertionError, ValueError, RuntimeError)):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return is_users(frame)


def _plain(path: ExecutionPath, complete: Tape) -> ExecutionPath:
    """`path` without the clones that change nothing. Its launches write what those of the `complete` tape do."""
    written = {launch.id: launch.written for launch in complete.launches}
    events = list(path.tape.events)
    for position, event in enumerate(events):
        if isinstance(event, KernelLaunch):
            positions = written.get(event.id, frozenset()).intersection(range(len(event.storages)))
            events[position] = replace(event, written=positions)
    changed = {storage: at for at, event in enumerate(events) for storage in _updates(event)}

    def is_only_read(at: int, clone: Operation) -> bool:
        return all(changed.get(ref.storage, -1) < at for ref in (clone.args[0], *filter(None, clone.outputs)))

    tape, refs = without_needless_copies(replace(path.tape, events=events), path.refs, {}, is_only_read)
    return path.with_tape(tape, refs)


def _launch_alike(true: KernelLaunch, other: KernelLaunch) -> bool:
    """Whether two launches differ only in the wrong answers themselves. A kernel that is told strides follows them."""
    ours, theirs = _parts(true.call), _parts(other.call)
    return len(ours) == len(theirs) and all(
        type(new) is WrongNumber or repr(identify(old)) == repr(identify(new))
        for old, new in zip(ours, theirs, strict=True)
    )


def _parts(call: KernelCall) -> list[Any]:
    return leaves([call.kernel, call.grid, call.arguments, call.options], object)
