"""Tells what one traced call of a model leaves behind for the next."""

from __future__ import annotations

import torch

from kl_core import TraceError
from kl_trace._capture.python_state.snapshot import Change, Snapshot
from kl_trace._capture.python_state.steady import Comparison, labels_of
from kl_trace._capture.recorder import Recorder
from kl_trace._ir.fingerprint import fingerprints
from kl_trace._ir.tape import KernelLaunch, Ref, Tape

USE_A_BUFFER = (
    "Keep state in a buffer of fixed shape (register_buffer) and update it in place, or pass it as an input. "
    "Take counters and logs out of forward."
)


def depends_on_earlier_calls(changes: list[Change]) -> TraceError:
    """The error for a model whose calls differ because of these changes to Python state."""
    through = labels_of(changes) or "something outside the module, such as a clock or a library's own state"
    return depends_through(through)


def depends_through(state: str) -> TraceError:
    """The same error, for the `state` that is described."""
    return TraceError(f"Each call of the model depends on the one before, through {state}.", USE_A_BUFFER)


def made_from(tape: Tape, storage: int) -> tuple[bool, bool]:
    """Whether its contents come from an input, and whether they come from a launch."""
    events, sources = tape.history(storage)
    return (
        any(tape.storages[source].kind == "input" for source in sources),
        any(isinstance(event, KernelLaunch) for event in events),
    )


def tables_made_by_kernels(recorder: Recorder) -> list[torch.Tensor]:
    """The graph makes such a table in each run, so the next call must not find it in a `functools` cache."""
    if not recorder.tape.launches:
        return []
    alive = [fake for fake in (ref() for ref in recorder.fakes) if fake is not None]
    return [fake for fake in alive if made_from(recorder.tape, recorder.ref(fake).storage) == (False, True)]


def hold_the_same(recorder: Recorder, ends: list[int], before: Snapshot, state: Comparison) -> bool:
    """Whether the traced tensors in Python's state are, after the last call, what they were after the one before."""
    replaced = set(map(id, state.before))
    kept = [fake for fake in before.fakes if id(fake) not in replaced and fake.fake_mode is recorder.fake_mode]
    if not kept and not state.before:
        return True
    old, new = ([recorder.ref(fake) for fake in (*kept, *fakes)] for fakes in (state.before, state.after))
    runs: list[tuple[int, list[Ref]]] = [(end, []) for end in ends[:-2]]
    *_, first, second = fingerprints(recorder.tape, [*runs, (ends[-2], old), (ends[-1], new)])
    return first == second
