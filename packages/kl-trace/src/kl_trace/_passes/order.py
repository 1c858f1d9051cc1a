"""The order of the passes."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

from kl_trace._generate import sizes
from kl_trace._ir.tape import Tape
from kl_trace._passes.batch_norms import fold_batch_norms
from kl_trace._passes.constants import fold_constants
from kl_trace._passes.dead_code import remove_dead_code
from kl_trace._passes.generate import Generator, generate_kernels
from kl_trace._passes.in_place import scatter_in_place
from kl_trace._passes.index_ranges import AtMost, prove_indices
from kl_trace._passes.repeats import remove_repeats


def run_passes(tape: Tape, generator: Generator | None, at_most: AtMost = sizes.at_most) -> Tape:
    """The tape after every pass.

    With no `generator`, the tape is only simplified, and nothing checks its indices.
    `KERNEL_LENS_PRINT_TAPE=1` shows it after each pass.
    """
    prove = _with_options(prove_indices, at_most=at_most)
    generate = _with_options(generate_kernels, generator=generator)
    passes: list[Callable[[Tape], Tape]] = [remove_dead_code, remove_repeats]
    if generator is None:
        passes += [fold_constants, prove]
    elif generator.only_checks:
        passes += [fold_constants, prove, generate]
    else:
        passes += [fold_batch_norms, fold_constants, prove, scatter_in_place, generate]
    _show(tape, "tracing")
    for apply in passes:
        tape = apply(tape)
        _show(tape, apply.__name__)
    return tape


def _with_options(apply: Callable[..., Tape], **options: object) -> Callable[[Tape], Tape]:
    """The pass with its other arguments given, under its own name."""
    return functools.update_wrapper(functools.partial(apply, **options), apply)


def _show(tape: Tape, step: str) -> None:
    if os.environ.get("KERNEL_LENS_PRINT_TAPE", "0") not in ("", "0"):
        print(f"The tape after {step}:\n{tape}\n", file=sys.stderr)
