"""The type and shape under which TensorRT holds a tensor. A kernel needs only the bytes to be its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from kl_core import DTYPES, MAX_RANK, Expr, Signature, TensorInfo, fold
from kl_trt._api import Api

WORD = "int32"
WORD_BYTES = 4
"""TensorRT has one format for this type, and never converts it."""


@dataclass(frozen=True)
class Form:
    """A dtype and a shape."""

    dtype: str
    shape: tuple[Expr, ...]


def as_words(form: Form) -> Form:
    """The form of a tensor's bytes as int32 words, inside an engine. The last word may be partly unused."""
    per_word = max(WORD_BYTES // DTYPES[form.dtype].itemsize, 1)
    count = fold("mul", [*form.shape, Expr.of(max(DTYPES[form.dtype].itemsize // WORD_BYTES, 1))])
    return _whole_words(form) or Form(WORD, (Expr.call("floordiv", Expr.call("add", count, per_word - 1), per_word),))


def at_edge(form: Form, api: Api) -> Form:
    """The form of an engine's input or output. It has exactly the tensor's bytes, and keeps each dynamic axis."""
    if form.dtype in api.types:
        return form
    same_width = {1: "uint8", 2: "float16"}.get(DTYPES[form.dtype].itemsize)
    return _whole_words(form) or Form(same_width or form.dtype, form.shape)


def with_vectors(signature: Signature) -> Signature:
    """`signature`, with one axis for each scalar."""
    return _mapped(signature, lambda form: Form(form.dtype, form.shape or (Expr.of(1),)))


def engine_signature(signature: Signature, api: Api) -> Signature:
    """`signature`, with its tensors as an engine takes and gives them."""
    return _mapped(with_vectors(signature), lambda form: at_edge(form, api))


def _mapped(signature: Signature, change: Callable[[Form], Form]) -> Signature:
    def each(tensors: tuple[TensorInfo, ...]) -> tuple[TensorInfo, ...]:
        forms = ((info, change(Form(info.dtype, info.shape))) for info in tensors)
        return tuple(replace(info, dtype=form.dtype, shape=form.shape, order=()) for info, form in forms)

    return replace(
        signature, inputs=each(signature.inputs), states=each(signature.states), results=each(signature.results)
    )


def _whole_words(form: Form) -> Form | None:
    """One axis of words stands for as few of the last axes as fill them."""
    if form.dtype == WORD and 0 < len(form.shape) <= MAX_RANK:
        return form
    kept = list(form.shape)
    size = DTYPES[form.dtype].itemsize
    while size % WORD_BYTES or len(kept) >= MAX_RANK:
        if not kept or kept[-1].symbols:
            return None
        size *= kept.pop().integer({})
    return Form(WORD, (*kept, Expr.of(size // WORD_BYTES)))
