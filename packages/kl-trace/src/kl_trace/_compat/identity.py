"""Lets a trace see where Python code asks whether two objects are the same one: `is`, `id` and `operator.is_`.

No object can overload `is`. So a function that uses it runs a rewritten copy of its bytecode, which Dynamo's assembler
makes.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import itertools
import operator
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

from kl_trace._compat.patches import Patches, PatchTarget
from kl_trace._compat.versions import TORCH

with TORCH.required():
    from torch._dynamo import bytecode_transformation
    from torch._dynamo.bytecode_transformation import create_instruction, overwrite_instruction, transform_code_object

    _STACK_SIZE = PatchTarget(bytecode_transformation, "stacksize_analysis")
    _ = getattr(*_STACK_SIZE)

ID = PatchTarget(builtins, "id")
IDENTITY_TESTS = [PatchTarget(operator, "is_"), PatchTarget(operator, "is_not")]


def compares_objects(code: CodeType) -> bool:
    """Whether `code` has a test like `a is b`. One against a constant, as in `a is None`, does not count.

    The functions that are defined inside `code` are not searched.
    """
    return _has(code, _compares_objects)


def _has(code: CodeType, test: Callable[[tuple[Any, Any]], bool]) -> bool:
    return dis.opmap["IS_OP"] in code.co_code[::2] and any(map(test, itertools.pairwise(dis.get_instructions(code))))


def _compares_objects(steps: tuple[Any, Any]) -> bool:
    """Whether the second of two adjacent instructions is an `is` whose right operand may be no constant."""
    before, step = steps
    return bool(step.opname == "IS_OP" and (before.opname != "LOAD_CONST" or step.is_jump_target))


def _needs_a_judge(steps: tuple[Any, Any]) -> bool:
    """As `_compares_objects`, and also for `flag is True` or `n is 1`, where a symbol may stand for the number."""
    before, step = steps
    return _compares_objects(steps) or (step.opname == "IS_OP" and isinstance(before.argval, int))


def with_identity_tests_in(code: CodeType, judge: Hashable) -> CodeType:
    """A copy of `code` in which each `a is b` is `(a, b) in judge`, in inner functions too.

    If `code` has no such test, it is returned itself.
    """
    return _rewritten(code, code.co_filename, judge) or code


@functools.lru_cache(8192)
def _rewritten(code: CodeType, file: str, judge: Hashable) -> CodeType | None:
    """The rewritten code, or None if it needs no change.

    `file` is there only for the cache's key: code objects from different files can be equal.
    """
    constants = [with_identity_tests_in(one, judge) if isinstance(one, CodeType) else one for one in code.co_consts]
    has_inner_tests = any(map(operator.is_not, constants, code.co_consts))
    if has_inner_tests:
        code = code.replace(co_consts=tuple(constants))
    if not _has(code, _needs_a_judge):
        return code if has_inner_tests else None

    def rewrite(steps: list[Any], options: dict[str, Any]) -> None:
        rewritten = steps[:1]
        for before, step in itertools.pairwise(steps):
            if not _needs_a_judge((before, step)):
                rewritten.append(step)
                continue
            test = [
                create_instruction("BUILD_TUPLE", arg=2),
                create_instruction("LOAD_CONST", argval=judge),
                create_instruction("CONTAINS_OP", arg=step.arg),
            ]
            rewritten += overwrite_instruction(step, test)
        steps[:] = rewritten

    # The assembler rejects a few rare tables of exception handlers. Such code stays as it is and cannot report its
    # tests, so the trace assumes that it compares all the inputs that it holds.
    with Patches() as patches, contextlib.suppress(AssertionError):
        # The rewrite needs no deeper stack, and Dynamo's own count of the depth fails for generators.
        patches.wrap(_STACK_SIZE, lambda *_: code.co_stacksize)
        return transform_code_object(code, rewrite, safe=True)[0]
    return code
