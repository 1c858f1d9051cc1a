"""The type and shape under which TensorRT holds a tensor. A kernel needs only the bytes to be its own."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from kl_core import DTYPES, MAX_RANK, Expr, Signature, TensorInfo, fold
from kl_trt._api import Api

WORD = "int32"
"""The type that carries plain bytes. TensorRT has one format for it, and never converts it."""
WORD_BYTES = 4


@dataclass(frozen=True)
class Form:
    """A dtype and a shape."""

    dtype: str
    shape: tuple[Expr, ...]


def as_words(form: Form) -> Form:
    """The form of a tensor's bytes as int32 words, inside an engine. The last word may be partly unused.

    For example, float16 `[n, 8]` becomes int32 `[n, 4]`, and float16 `[n, 3]` becomes int32 `[(3 * n + 1) // 2]`.
    """
    if (whole := _whole_words(form)) is not None:
        return whole
    itemsize = DTYPES[form.dtype].itemsize
    words_per_element = max(itemsize // WORD_BYTES, 1)
    elements_per_word = max(WORD_BYTES // itemsize, 1)
    count = fold("mul", [*form.shape, Expr.of(words_per_element)])
    words = Expr.call("floordiv", Expr.call("add", count, elements_per_word - 1), elements_per_word)
    return Form(WORD, (words,))


def at_edge(form: Form, api: Api) -> Form:
    """The form of an engine's input or output. It has exactly the tensor's bytes, and keeps each dynamic axis."""
    if form.dtype in api.types:
        return form
    if (whole := _whole_words(form)) is not None:
        return whole
    same_width = {1: "uint8", 2: "float16"}.get(DTYPES[form.dtype].itemsize, form.dtype)
    return Form(same_width, form.shape)


def stand_in(form: Form) -> Form:
    """What an engine has in the place of a tensor that the host holds: words, with 1 for each fixed size."""
    return Form(WORD, tuple(dim if dim.symbols else Expr.of(1) for dim in form.shape))


def with_vectors(signature: Signature) -> Signature:
    """`signature`, with one axis for each scalar."""
    return _mapped(signature, lambda form: Form(form.dtype, form.shape or (Expr.of(1),)))


def engine_signature(signature: Signature, api: Api, held: Container[int] = ()) -> Signature:
    """`signature`, with its tensors as an engine takes and gives them. The graph inputs in `held` are stand-ins."""
    edges = _mapped(with_vectors(signature), lambda form: at_edge(form, api))
    small = _mapped(edges, stand_in)
    tensors = tuple((small if at in held else edges).graph_inputs[at] for at in range(len(edges.graph_inputs)))
    return replace(edges, inputs=tensors[: len(edges.inputs)], states=tensors[len(edges.inputs) :])


def _mapped(signature: Signature, change: Callable[[Form], Form]) -> Signature:
    def each(tensors: tuple[TensorInfo, ...]) -> tuple[TensorInfo, ...]:
        forms = ((info, change(Form(info.dtype, info.shape))) for info in tensors)
        return tuple(replace(info, dtype=form.dtype, shape=form.shape, order=()) for info, form in forms)

    return replace(
        signature, inputs=each(signature.inputs), states=each(signature.states), results=each(signature.results)
    )


def _whole_words(form: Form) -> Form | None:
    """The form with exactly the tensor's bytes as words, or None if its last fixed axes make no whole words.

    A last axis of words replaces as few of the last axes as make whole words. So int64 `[n]` becomes int32 `[n, 2]`,
    and float16 `[n, 2, 3]` becomes int32 `[n, 3]`.
    """
    if form.dtype == WORD and 0 < len(form.shape) <= MAX_RANK:
        return form
    kept = list(form.shape)
    size = DTYPES[form.dtype].itemsize
    while size % WORD_BYTES or len(kept) >= MAX_RANK:
        if not kept or kept[-1].symbols:
            return None
        size *= kept.pop().integer({})
    return Form(WORD, (*kept, Expr.of(size // WORD_BYTES)))
