"""Gives the model eager's text for a size or a tensor, since it may use that text as a key: `table[f"rows_{n}"]`.

That makes a plain number of the size, and needs the tensor's values. A message for people changes no result, so it gets
the tracer's own text and costs neither.
"""

from __future__ import annotations

import ast
import functools
import itertools
import json
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from kl_trace._capture.recorder import Recorder
from kl_trace._compat import targets
from kl_trace._compat.outside_world import JSON_ENCODE
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import FakeTensor, real_tensors
from kl_trace._example.origin import asker_behind, is_users, refusal
from kl_trace._ir.tape import leaves, map_leaves
from kl_trace._sizes.shape_env import SizeEnv
from kl_trace._sizes.symbols import SYMBOLIC, size_of

MAKE_TEXT = ("__repr__", "__str__", "__format__")

_PASS_TEXT_ON = (*MAKE_TEXT, "<listcomp>", "<genexpr>", "<dictcomp>")
_REPORTING_FUNCTION = re.compile(
    r"p?print|write|log|(debug|info|warn|warning|error|exception|critical)(_once)?"
    r"|\w*(assert|check)|record_function|range(_push)?"
)
_MESSAGE_VARIABLE = re.compile(r"(\w*_)?(msg|message)")
_PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def patch_text_of_sizes(patches: Patches, env: SizeEnv) -> None:
    """Let `str`, `repr`, `format` and `json.dumps` of a dynamic size give its number."""

    def plain(number: Any) -> Any:
        if env.symbols.expr(number).symbols & env.reads:
            _refuse_data(env)
            return 0
        return _PLAIN_TYPES[type(number)](env.fix(size_of(number)))

    def is_wanted() -> bool:
        return not env.operators and _may_be_a_key(sys._getframe(3))

    def as_text(original: Callable[..., str], number: Any) -> str:
        return repr(plain(number)) if is_wanted() else original(number)

    def formatted(original: Callable[..., str], number: Any, spec: str) -> str:
        return format(plain(number), spec) if is_wanted() else original(number, "")

    def as_json(original: Callable[..., str], encoder: json.JSONEncoder, value: Any) -> str:
        if leaves(value, SYMBOLIC):
            value = map_leaves(value, SYMBOLIC, plain if is_wanted() else repr)
        return original(encoder, value)

    for target in targets.SIZE_REPRS:
        patches.wrap(target, as_text)
    for target in targets.SIZE_FORMATS:
        patches.wrap(target, formatted)
    patches.wrap(JSON_ENCODE, as_json)


def text_of_tensor(
    recorder: Recorder, caller: FrameType, method: Callable[..., str], tensor: torch.Tensor, *spec: str, **options: Any
) -> str:
    """What a `method` of `MAKE_TEXT` gives for the tensor."""
    if _may_be_a_key(caller):
        if recorder.reads.is_known(tensor):
            value = recorder.value_of(tensor, "as text")
            with real_tensors():
                return method(value, *spec, **options)
        _refuse_data(recorder.env)
    if spec and type(tensor) is FakeTensor:  # It has no number that a format such as ".2f" could apply to.
        return repr(tensor)
    return method(tensor, *spec, **options)


def _refuse_data(env: SizeEnv) -> None:
    remedy = "Index a tensor or a list with the value. If the text is a message, make it inside the call that shows it."
    env.unless_it_fails.append(refusal("makes text of a value that depends on the data", remedy))


def _may_be_a_key(caller: FrameType) -> bool:
    """Whether the text that `caller` asks for goes to the model's code, and is no message."""
    asker = asker_behind(caller, through_utilities=True)
    while asker is not None and asker.f_code.co_name in _PASS_TEXT_ON:
        asker = next(filter(is_users, (frame for frame, _ in traceback.walk_stack(asker.f_back))), None)
    return asker is not None and not _makes_a_message(asker)


def _makes_a_message(frame: FrameType) -> bool:
    """Whether the code that `frame` is running makes text to be printed, logged or raised."""
    if frame.f_code.co_name == "<lambda>":  # It has no statement, and the one around it is not running.
        return False
    line, _, column, _ = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    spans = _message_spans(source)
    return line is not None and column is not None and any(start <= (line, column) < end for start, end in spans)


@functools.lru_cache(64)
def _message_spans(source: str) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """The start and the end of each message in `source`, as lines and columns."""
    try:
        nodes = _messages(ast.parse(source))
    except SyntaxError:  # The file has been edited since it was imported.
        return []
    return [((node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)) for node in nodes]


def _messages(tree: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    for node in ast.walk(tree):
        match node:
            case ast.Raise():
                yield node
            case ast.Assert(msg=ast.expr() as message):
                yield message
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.JoinedStr()) if _MESSAGE_VARIABLE.fullmatch(name):
                yield node
            case ast.Expr(value=ast.Call() as call) | ast.withitem(context_expr=ast.Call() as call):
                if _REPORTING_FUNCTION.fullmatch(ast.unparse(call.func).rpartition(".")[2]):
                    yield call
