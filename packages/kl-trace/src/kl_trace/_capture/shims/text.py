"""Gives the model eager's text for a size or a tensor, since it may use that text as a key: `table[f"rows_{n}"]`.

To write a size as text, the trace must fix it at one value. To write a tensor, it must know the elements. Text that is
only printed, logged or raised cannot change a result. It gets a placeholder such as "s0", and the size stays dynamic.
"""

from __future__ import annotations

import ast
import functools
import json
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from kl_trace._capture.recorder import Recorder
from kl_trace._capture.shims.eager_types import eager_type
from kl_trace._compat import targets
from kl_trace._compat.outside_world import JSON_ENCODE
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import FakeTensor, real_tensors
from kl_trace._example.origin import asker_behind, extent_of, refusal, user_frames
from kl_trace._ir.tape import leaves, map_leaves
from kl_trace._sizes.shape_env import SizeEnv
from kl_trace._sizes.symbols import SYMBOLIC, size_of

MAKE_TEXT = ("__repr__", "__str__", "__format__")

_PASS_TEXT_ON = (*MAKE_TEXT, "__torch_function__", "<listcomp>", "<genexpr>", "<dictcomp>")
_REPORTING_FUNCTION = re.compile(
    r"p?print|write|log|(debug|info|warn|warning|error|exception|critical)(_once)?"
    r"|\w*(assert|check)|record_function|range(_push)?"
)
_SHOWN_STREAM = re.compile(r"(stdout|stderr|tqdm|bar|log|log_?file)_*$")
_MESSAGE_VARIABLE = re.compile(r"(\w*_)?(msg|message)")


def patch_text_of_sizes(patches: Patches, env: SizeEnv) -> None:
    """Let `str`, `repr`, `format` and `json.dumps` of a dynamic size give its number."""

    def plain(number: Any) -> Any:
        if env.symbols.expr(number).symbols & env.reads:
            _refuse_data(env)
            return 0
        return eager_type(number)(env.fix(size_of(number)))

    def needs_the_number() -> bool:
        return not env.operators and may_be_a_key(sys._getframe(3))

    def as_text(original: Callable[..., str], number: Any) -> str:
        return repr(plain(number)) if needs_the_number() else original(number)

    def formatted(original: Callable[..., str], number: Any, spec: str) -> str:
        return format(plain(number), spec) if needs_the_number() else original(number, "")

    def as_json(original: Callable[..., str], encoder: json.JSONEncoder, value: Any) -> str:
        if leaves(value, SYMBOLIC):
            value = map_leaves(value, SYMBOLIC, plain if needs_the_number() else repr)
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
    if may_be_a_key(caller):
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


def may_be_a_key(caller: FrameType) -> bool:
    """Whether the text that `caller` asks for goes to the model's code, and is no message."""
    if asker_behind(caller, through_utilities=True) is None:
        return False
    receiver = next((frame for frame in user_frames() if frame.f_code.co_name not in _PASS_TEXT_ON), None)
    return receiver is not None and not _makes_a_message(receiver)


def _makes_a_message(frame: FrameType) -> bool:
    """Whether the code that `frame` is running makes text to be printed, logged or raised."""
    if frame.f_code.co_name == "<lambda>":  # It has no statement, and the one around it is not running.
        return False
    place, _ = extent_of(frame.f_code, frame.f_lasti)
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return any(start <= place < end for start, end in _message_spans(source))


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
                if _reports(call):
                    yield call


def _reports(call: ast.Call) -> bool:
    """Whether a call only shows its text. What it writes to another stream, such as a `StringIO`, may be read back."""
    owner, _, name = ast.unparse(call.func).rpartition(".")
    streams = [ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg in ("file", "stream")]
    if name == "write":
        streams.append(owner)
    is_shown = all(_SHOWN_STREAM.search(stream) for stream in streams)
    return is_shown and bool(_REPORTING_FUNCTION.fullmatch(name))
