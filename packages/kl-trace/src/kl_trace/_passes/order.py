"""The order of the passes."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

from kl_trace._generate import sizes
from kl_trace._generate.rules.indexing import is_scatter
from kl_trace._ir.tape import Tape
from kl_trace._ir.verifier import WorksInPlace, verify_tape
from kl_trace._passes.batch_norms import fold_batch_norms
from kl_trace._passes.constants import fold_constants
from kl_trace._passes.dead_code import remove_dead_code
from kl_trace._passes.generate import Generator, generate_kernels
from kl_trace._passes.in_place import scatter_in_place
from kl_trace._passes.index_ranges import AtMost, prove_indices
from kl_trace._passes.repeats import remove_repeats

_PRINT_TAPE = "KERNEL_LENS_PRINT_TAPE"
_SANITIZE = "KERNEL_LENS_SANITIZE"


def run_passes(tape: Tape, generator: Generator | None, at_most: AtMost = sizes.at_most) -> Tape:
    """The tape after every pass.

    With no `generator`, the tape is only simplified, and nothing checks its indices.
    After tracing and after each pass, `KERNEL_LENS_PRINT_TAPE=1` prints it, and `KERNEL_LENS_SANITIZE=1` verifies it.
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
    works_in_place = None
    _inspect(tape, "tracing", works_in_place)
    for apply in passes:
        tape = apply(tape)
        if apply is scatter_in_place:
            works_in_place = is_scatter
        _inspect(tape, apply.__name__, works_in_place)
    return tape


def _with_options(apply: Callable[..., Tape], **options: object) -> Callable[[Tape], Tape]:
    """The pass with its other arguments given, under its own name."""
    return functools.update_wrapper(functools.partial(apply, **options), apply)


def _inspect(tape: Tape, step: str, works_in_place: WorksInPlace | None) -> None:
    if _is_on(_PRINT_TAPE):
        print(f"The tape after {step}:\n{tape}\n", file=sys.stderr)
    if _is_on(_SANITIZE):
        verify_tape(tape, step, works_in_place)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")
