"""The order of the passes."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

from kl_trace._ir.tape import Tape
from kl_trace._ir.verifier import WorksInPlace, verify_tape
from kl_trace._passes.constants import fold_constants
from kl_trace._passes.dead_code import remove_dead_code
from kl_trace._passes.generate import Generator, generate_kernels
from kl_trace._passes.in_place import may_work_in_place, scatter_in_place
from kl_trace._passes.index_ranges import AtMost, prove_indices
from kl_trace._passes.repeats import remove_repeats
from kl_trace._sizes import arithmetic

_PRINT_TAPE = "KERNEL_LENS_PRINT_TAPE"
_SANITIZE = "KERNEL_LENS_SANITIZE"


def run_passes(
    tape: Tape, decompose: Callable[[Tape], Tape], generator: Generator | None, at_most: AtMost = arithmetic.at_most
) -> Tape:
    """The tape after every pass. `decompose` is `decompose_operators`, with its other arguments given.

    With no `generator`, the tape is only simplified, and nothing checks its indices.
    After tracing and after each pass, `KERNEL_LENS_PRINT_TAPE=1` prints it, and `KERNEL_LENS_SANITIZE=1` verifies it.
    """
    prove = with_options(prove_indices, at_most=at_most)
    passes: list[Callable[[Tape], Tape]] = [decompose, remove_dead_code, remove_repeats, fold_constants, prove]
    if generator is not None:
        if not generator.only_checks:
            passes.append(scatter_in_place)
        passes.append(with_options(generate_kernels, generator=generator))
    works_in_place = None
    _inspect(tape, "tracing", works_in_place)
    for apply in passes:
        tape = apply(tape)
        if apply is scatter_in_place:
            works_in_place = may_work_in_place
        _inspect(tape, apply.__name__, works_in_place)
    return tape


def with_options(apply: Callable[..., Tape], **options: object) -> Callable[[Tape], Tape]:
    """The pass with its other arguments given, under its own name."""
    return functools.update_wrapper(functools.partial(apply, **options), apply)


def _inspect(tape: Tape, step: str, works_in_place: WorksInPlace | None) -> None:
    if _is_on(_PRINT_TAPE):
        print(f"The tape after {step}:\n{tape}\n", file=sys.stderr)
    if _is_on(_SANITIZE):
        verify_tape(tape, step, works_in_place)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")
