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
    """The error for a model whose calls differ. `changes` are those to Python state, if any were seen."""
    if changes:
        return depends_through(labels_of(changes))
    return TraceError(
        "Each call of the model depends on the one before, or on something else that changes outside its Python state.",
        "If forward reads a clock or a native library's state, read that outside and pass it as a tensor. "
        "If it calls a function of torch.jit.trace that computes with a size, call the original function.",
    )


def depends_through(state: str) -> TraceError:
    """The error for a model whose calls depend on each other. `state` describes through what."""
    return TraceError(f"Each call of the model depends on the one before, through {state}.", USE_A_BUFFER)


def made_from(tape: Tape, storage: int) -> tuple[bool, bool]:
    """Whether the contents of `storage` come from an input, and whether they come from a launch."""
    events, sources = tape.history(storage)
    from_input = any(tape.storages[source].kind == "input" for source in sources)
    from_launch = any(isinstance(event, KernelLaunch) for event in events)
    return from_input, from_launch


def tables_made_by_kernels(recorder: Recorder) -> list[torch.Tensor]:
    """The live fake tensors that a launch has filled, and that depend on no input.

    The graph makes such a table in each run, so the next traced call must not find it in a `functools` cache.
    """
    if not recorder.tape.launches:
        return []
    alive = [fake for ref in recorder.fakes if (fake := ref()) is not None]
    tables: list[torch.Tensor] = []
    for fake in alive:
        from_input, from_launch = made_from(recorder.tape, recorder.ref(fake).storage)
        if from_launch and not from_input:
            tables.append(fake)
    return tables


def hold_the_same(recorder: Recorder, ends: list[int], before: Snapshot, state: Comparison) -> bool:
    """Whether the traced tensors in Python's state hold the same values after the last call as after the one before.

    `ends` has the length of the tape after each call. `before` is a snapshot from before the last call, and `state`
    compares the present state with it.
    """
    replaced = set(map(id, state.before))
    kept = [fake for fake in before.fakes if id(fake) not in replaced and fake.fake_mode is recorder.fake_mode]
    if not kept and not state.before:
        return True
    old = [recorder.ref(fake) for fake in (*kept, *state.before)]
    new = [recorder.ref(fake) for fake in (*kept, *state.after)]
    runs: list[tuple[int, list[Ref]]] = [(end, []) for end in ends[:-2]]
    *_, first, second = fingerprints(recorder.tape, [*runs, (ends[-2], old), (ends[-1], new)])
    return first == second
