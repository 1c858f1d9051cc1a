"""Scaled dot-product attention. One kernel finds the keys that each query sees, and all layers share its result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from kl_core import Expr
from kl_trace._example.origin import refusal
from kl_trace._generate.index import ZERO, Index, flatten, loops, of, unflatten
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram
from kl_trace._generate.templates.attention import NO_BIAS, Attention, Window
from kl_trace._generate.values import TRUE, TemplateResult, TensorBuffer, Value, constant, index_value, scalar, where
from kl_trace._ir.operators import Call, Goal, WhenEmpty, decomposes, own_operator, rule, traces_function, when_empty
from kl_trace._ir.tape import Ref, map_leaves
from kl_trace._operators.elementwise import exp
from kl_trace._sizes.arithmetic import ceil_div, floor_div, plain, volume
from kl_trace._sizes.symbols import Size, size_of

aten = torch.ops.aten

_MAX_HEAD_BYTES = 1024  # The widest head that the kernel takes. A wider one is spelled out in plain operators.
_MAX_SPLITS = 32  # The most programs among which one query's keys are split, as in flash decoding.
_KEYS_A_SPLIT = 64  # At the example's sizes, each split gets at least twice this many keys.
_MAX_LENGTH = 2**30  # The most queries or keys, since the kernel counts them in 32 bits.


def _empty_result(query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, scale: Any, gqa: bool) -> Tensor:
    """The attention's result, with no contents. Operands that do not fit each other raise, as they do in PyTorch."""
    if min(query.ndim, key.ndim, value.ndim) < (3 if gqa else 2):
        raise RuntimeError("attention takes tensors with an axis each for positions and channels, and for shared heads")
    shared = []
    for tensor in (key, value):
        is_grouped = gqa and query.shape[-3] % tensor.shape[-3] == 0
        shared.append((*tensor.shape[:-3], query.shape[-3]) if is_grouped else tensor.shape[:-2])
    batch = torch.broadcast_shapes(query.shape[:-2], *shared)
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"attention got the shapes {query.shape}, {key.shape} and {value.shape}, which do not fit")
    if mask is not None:
        mask.expand(*batch, query.shape[-2], key.shape[-2])
    # PyTorch's fused kernels give the result the query's order in memory, and models count on it.
    if query.ndim == 4 and len(batch) == 2 and query.stride(1) < query.stride(2):
        return query.new_empty(batch[0], query.shape[2], batch[1], value.shape[-1]).transpose(1, 2)
    return query.new_empty(*batch, query.shape[-2], value.shape[-1])


def _by_pytorch(query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, scale: Any, gqa: bool) -> Any:
    return aten.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=gqa)


# PyTorch's own operator picks a kernel by the device and the sizes, before a recorder could see it.
_ATTENTION = own_operator(
    "scaled_dot_product_attention"
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, Scalar? scale, bool gqa) -> Tensor",
    _by_pytorch,
    _empty_result,
)
when_empty(WhenEmpty.GIVES_EMPTY, _ATTENTION)


@traces_function("scaled_dot_product_attention")
def _attend(
    function: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p:
        raise refusal("applies dropout in attention", "Call eval() on the model.")
    tensors = (query, key, value, attn_mask)
    if torch.is_autocast_enabled(query.device.type):  # It narrows the operands, and none of the steps inside.
        narrow = torch.get_autocast_dtype(query.device.type)
        tensors = map_leaves(
            tensors, torch.Tensor, lambda t: t if t.dtype in (torch.bool, torch.float64) else t.to(narrow)
        )
    return _ATTENTION(*tensors, is_causal, scale, enable_gqa)


def _has_no_kernel(call: Call, goal: Goal) -> bool:
    """Whether the attention must be spelled out, with its whole matrix of scores."""
    operands = call.operands[:3]
    for operand in operands:
        head_size = operand.sizes[-1]
        if not isinstance(head_size, int) or head_size * operand.dtype.itemsize > _MAX_HEAD_BYTES or 0 in operand.sizes:
            return True
        if operand.dtype != call.first.dtype or len(operand.sizes) != len(call.first.sizes):
            return True
    is_served = call.first.dtype in (torch.float16, torch.bfloat16, torch.float32) and len(call.first.sizes) >= 3
    return not (is_served and goal.generates and goal.oldest_arch >= 80)


@decomposes(_ATTENTION, when=_has_no_kernel)
def _in_plain_operators(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    q, k, v = (tensor.to(wide) for tensor in (query, key, value))
    if enable_gqa:
        k, v = (
            t.unsqueeze(-3).expand(*t.shape[:-2], q.shape[-3] // t.shape[-3], -1, -1).flatten(-4, -3) for t in (k, v)
        )
    scores = (q * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)) @ k.transpose(-1, -2)
    if is_causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    if attn_mask is not None:  # PyTorch adds a boolean mask too, so it hides no NaN.
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores + (torch.where(attn_mask, q.new_zeros(()), -math.inf) if is_boolean else attn_mask)
    weights = scores.softmax(-1)
    result = weights @ v
    if size_of(scores.shape[-1]) != 0:
        # A query whose scores are all -inf gives zeros. Any other with NaN weights has a sum of NaN or +inf.
        sees_nothing = weights.narrow(-1, 0, 1).isnan() & (scores.sum(-1, keepdim=True) == -math.inf)
        result = torch.where(sees_nothing, 0.0, result)
    return result.to(query.dtype)


def _is_seen(mask: Value) -> Value:
    """Whether an element of a mask shows its key.

    Beside any ordinary score, the lowest float32 or bfloat16 leaves no weight, so it hides a key. The lowest float16
    may leave some.
    """
    if mask.dtype == torch.bool:
        return mask
    floor = -math.inf if mask.dtype == torch.float16 else torch.finfo(torch.bfloat16).min
    return ~(mask <= floor)


def _summary(p: LoopProgram, mask: IndexedView, keys: Size) -> list[IndexedView]:
    """For each row of the mask: its first shown key, the key after its last, and how many scores it leaves alone."""
    key = (mask.buffer, mask.ref, keys, p.version(mask.buffer))
    if key not in p.shared:
        moving = frozenset().union(*(index.free for index in mask.indices))
        rows = [axis.size if axis in moving else 1 for axis in mask.axes[:-1]]

        def fold(kind: Fold, term: Callable[[Value, Value], Value]) -> IndexedView:
            def element(at: Indices, k: Indices) -> Value:
                return term(p.read(mask, [*at, *k], [*mask.sizes[:-1], keys]), index_value(k[0], torch.int32))

            return p.fold(kind, rows, [keys], element)

        first = fold(Fold.MIN, lambda value, k: where(_is_seen(value), k, scalar(keys, torch.int32)))
        after = fold(Fold.MAX, lambda value, k: where(_is_seen(value), k + 1, 0))
        unchanged = fold(
            Fold.SUM, lambda value, k: (value if value.dtype == torch.bool else value.eq(0)).to(torch.int32)
        )
        after.buffer.typical = unchanged.buffer.typical = p.target.example(keys)
        p.shared[key] = [first, after, unchanged]
    return p.shared[key]


def _is_a_bias(p: LoopProgram, mask: IndexedView, sizes: Sequence[Size]) -> bool:
    """Whether a mask of floats differs from head to head and only this layer reads it, as a position bias does.

    Its `_summary` would cost more than it could save, so the kernel just adds it to every score.
    """
    if mask.dtype == torch.bool or mask.ref is None or p.readers[mask.ref.storage] > 1 or mask.rank < 3:
        return False
    moving = frozenset().union(*(index.free for index in mask.indices))
    return sizes[-3] != 1 and mask.axes[-3] in moving


def _window(p: LoopProgram, mask: IndexedView | None, causal: bool, at: Indices, sizes: Sequence[Size]) -> Window:
    """The keys that one query sees. `at` and `sizes` are the indices and the sizes of the scores."""
    start: Value = constant(0, torch.int32)
    stop = scalar(sizes[-1], torch.int32)
    plain_stop = stop
    shown = TRUE
    bias: Value = NO_BIAS
    if mask is not None and _is_a_bias(p, mask, sizes):
        bias = p.read(mask, at, sizes).to(torch.float32)
    elif mask is not None:
        first, after, unchanged = (p.read(view, at[:-1], sizes[:-1]) for view in _summary(p, mask, sizes[-1]))
        plain_stop = where((after - first).eq(unchanged), after, 0)
        shown = p.read(mask, at, sizes)
        if mask.dtype == torch.bool:
            start, stop = first, after
        else:  # If a row of the mask is lowest everywhere, all keys weigh the same.
            start = where(after > 0, first, 0)
            stop = where(after > 0, after, stop)
            shown = shown.to(torch.float32)
    if causal:
        query, key = (index_value(index, torch.int32) for index in at[-2:])
        stop, plain_stop = (end.apply(Op.MINIMUM, query + 1) for end in (stop, plain_stop))
        shown = shown & (key <= query) if shown.dtype == torch.bool else where(key <= query, shown, -math.inf)
    return Window(start, stop, plain_stop, shown, bias)


def _splits(p: LoopProgram, programs: Size, keys: Size) -> Size:
    """Into how many shares the keys are split. Without splits, few programs would leave most of the GPU idle."""
    target = p.target
    most = min(target.example(keys) // (2 * _KEYS_A_SPLIT), _MAX_SPLITS)
    if min(most, target.processors // target.example(programs)) < 2:
        return 1
    return size_of(sympy.Max(1, sympy.Min(most, floor_div(target.processors, programs))))


@rule(_ATTENTION)
def _attention(
    p: LoopProgram,
    out: Ref,
    q: IndexedView,
    k: IndexedView,
    v: IndexedView,
    mask: IndexedView | None,
    causal: bool,
    scale: Any,
    gqa: bool,
) -> None:
    *batches, heads, queries, width = map(plain, out.sizes)
    keys, depth = k.sizes[-2:]
    for length in (queries, keys):  # Windows count in 32 bits.
        if p.target.interval(length)[1] > _MAX_LENGTH:
            p.target.require(Expr.call("le", p.target.expr(length), _MAX_LENGTH), p.origin)
    group = floor_div(heads, k.sizes[-3]) if gqa else 1
    # Heads that share their keys share a program, also if the model has repeated those keys itself.
    least_group = 4 if p.target.example(queries) <= 4 else 1
    heads_together = max(p.target.example(group), least_group)
    programs = volume([*batches, ceil_div(heads, heads_together), ceil_div(queries, 64)])
    splits = _splits(p, programs, keys)
    *axes, key, channel = loops([volume(batches), heads, queries, splits, width, keys, depth])
    batch, head, query, _, result_channel = map(of, axes)
    outer = unflatten(batch, batches)

    def operand(view: IndexedView, row: Index, column: Index) -> Value:
        view.buffer.keeps_order = True
        shared = head // floor_div(heads, view.sizes[-3]) if gqa else head
        own_heads = view.sizes[-3] if gqa else heads
        return p.read(view, [*outer, shared, row, column], [*batches, own_heads, *view.sizes[-2:]])

    operands = operand(q, query, of(channel)), operand(k, of(key), of(channel)), operand(v, of(key), result_channel)
    window = _window(p, mask, causal, [*outer, head, query, of(key)], [*batches, heads, queries, keys])
    totals = None
    if splits != 1:
        totals = TensorBuffer(torch.float32, tuple(axis.size for axis in axes[:4]), keeps_order=True)
    factor = scalar(depth**-0.5 if scale is None else scale, torch.float32)
    kernel = Attention(tuple(axes), key, channel, operands, window, factor, totals)
    if totals is None:

        def only_split(at: Indices) -> Value:
            return TemplateResult(torch.float32, kernel, (flatten(at[:-3], batches), *at[-3:-1], ZERO, at[-1]))

        p.assign(out, only_split)
        return
    shares = p.define(
        [axis.size for axis in axes], lambda at: TemplateResult(torch.float32, kernel, tuple(at)), now=True
    )
    merged = _merge(p, shares, p.whole(totals))
    p.assign(out, lambda at: merged([flatten(at[:-3], batches), *at[-3:]]))


def _merge(p: LoopProgram, shares: IndexedView, totals: IndexedView) -> Element:
    """Merge the splits' results into one. Each counts by its sum of weights, whose logarithm is in `totals`."""
    *rows, splits, width = shares.sizes
    fold = functools.partial(p.fold, inner=[splits], unroll=0, nans=False)
    top = fold(Fold.MAX, rows, element=lambda at, split: totals.at([*at, *split]))

    def weight(at: Indices, split: Indices) -> Value:
        return exp(totals.at([*at[:3], *split]) - where(top.at(at[:3]).ne(-math.inf), top.at(at[:3]), 0))

    def weighted_share(at: Indices, split: Indices) -> Value:
        return shares.at([*at[:3], *split, at[3]]) * weight(at, split)

    total = fold(Fold.SUM, rows, element=weight)
    mixed = fold(Fold.SUM, [*rows, width], element=weighted_share)
    return lambda at: mixed.at(at) / where(total.at(at[:3]).ne(0), total.at(at[:3]), 1)
