"""ATen operators as ONNX nodes, with PyTorch's type promotion and its precision for half types.

The commonest are written here. The rest come from onnxscript's library.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from kl_core import Expr
from kl_trace._compat.torch_api import OpOverload, schema_of
from kl_trace._ir.tape import Operation, Ref, Scalar, map_leaves
from kl_trace._onnx import torchlib
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.faithful import require_faithful
from kl_trace._onnx.float_functions import DECOMPOSED, FLOAT_FUNCTIONS
from kl_trace._onnx.graph import GraphValue
from kl_trace._onnx.index_guards import IndexGuard
from kl_trace._onnx.index_writes import INDEX_WRITES
from kl_trace._onnx.moments import MOMENTS
from kl_trace._sizes.symbols import product

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_UNARY = {
    "abs",
    "ceil",
    "cos",
    "erf",
    "exp",
    "floor",
    "log",
    "neg",
    "reciprocal",
    "relu",
    "sin",
    "sqrt",
    "tanh",
}
_ARITHMETIC = {"add": "Add", "sub": "Sub", "rsub": "Sub", "mul": "Mul", "div": "Div"}
_COMPARISONS = {
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
# These round once or not at all, so half precision gives what PyTorch gets through float32.
_EXACT_IN_HALF = {
    *_ARITHMETIC,
    *_COMPARISONS,
    *("abs", "neg", "relu", "where", "masked_fill", "maximum", "minimum"),
    *("mm", "bmm", "addmm", "baddbmm", "convolution", "_softmax"),
    *("embedding", "index_select", "index", "gather", "scatter", "index_put", "index_copy", "index_add", "index_fill"),
    *("cat", "stack", "constant_pad_nd", "flip", "repeat", "roll", "tril", "triu", "clone", "_to_copy"),
}
_ACCUMULATE_IN_RESULT_TYPE = {"sum", "prod", "mean", "cumsum", "cumprod"}
_ALSO_POINTWISE = {"floor_divide", "leaky_relu", "rsub"}  # Some versions of PyTorch give them no tag that says so.
_MASKS = {"condition", "mask"}

Rule = Callable[..., Any]
_RULES: dict[Any, Rule] = {**INDEX_WRITES, **FLOAT_FUNCTIONS, **MOMENTS}


def _rule(*overloads: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(overloads, rule))
        return rule

    return register


def can_lower(op: OpOverload) -> bool:
    """Whether this overload has an ONNX form, ours or onnxscript's."""
    return op in _RULES or (op not in DECOMPOSED and torchlib.has(op))


def lower(g: Builder, event: Operation, read: Callable[[Ref], GraphValue]) -> list[GraphValue | None]:
    """Add the nodes for one operator, and give one value for each of its outputs."""
    require_faithful(event)
    op = event.op
    name = op.overloadpacket.__name__
    names = [argument.name for argument in schema_of(op).arguments]
    named = map_leaves({**dict(zip(names, event.args, strict=False)), **event.kwargs}, Ref, read)
    guard = IndexGuard(g, event, named)
    out = next(filter(None, event.outputs))
    if (torch.Tag.pointwise in op.tags or name in _ALSO_POINTWISE) and name not in ("clone", "_to_copy"):
        named = _promote(g, op, guard.arguments, out)
    else:
        named = _widen(g, name, guard.arguments, out)
    args = [named[key] for key in names[: len(event.args)] if key in named]
    kwargs = {key: named[key] for key in event.kwargs if key in named}
    made = _RULES[op](g, out, *args, **kwargs) if op in _RULES else NotImplemented
    if made is NotImplemented:
        made = torchlib.call(g, op, args, kwargs)
    values = list(made)[: len(event.outputs)] if isinstance(made, (list, tuple)) else [made]
    pairs = itertools.zip_longest(event.outputs, values)
    return [guard.marked(_conform(g, value, ref)) if ref and value else None for ref, value in pairs]


def _conform(g: Builder, value: GraphValue, ref: Ref) -> GraphValue:
    """Give `value` the type and the sizes of the result `ref`."""
    if value.sizes is None:
        if all(size == 1 for size in ref.sizes):  # onnxscript may lose the axes of a single element.
            value = g.op("Reshape", value, g.sizes(ref.sizes))
        value.sizes = ref.sizes
    if 0 in ref.sizes:
        return g.fill(0, ref.dtype, ref.sizes)
    return g.reshape(g.cast(value, ref.dtype), ref.sizes)


def _widen(g: Builder, name: str, named: dict[str, Any], out: Ref) -> Any:
    """The arguments of an operator that is not pointwise, in the type that it must compute in."""
    if name in _ACCUMULATE_IN_RESULT_TYPE:
        named = {**named, "self": g.cast(named["self"], out.dtype)}
        named.pop("dtype", None)
    if name in _EXACT_IN_HALF and not _may_overflow(named, out):
        return named

    def widened(value: GraphValue) -> GraphValue:
        return g.cast(value, torch.float32) if value.torch_dtype in _HALVES else value

    return map_leaves(named, GraphValue, widened)


def _may_overflow(named: dict[str, Any], out: Ref) -> bool:
    """Whether a partial result may overflow float16, though the operator's result does not."""
    if out.dtype != torch.float16:
        return False
    if named.get("alpha", 1) != 1:  # A product may overflow before it is scaled down.
        return True
    # For a transposed convolution of volumes, cuDNN may keep partial sums in float16.
    return bool(named.get("transposed")) and len(out.sizes) == 5


def _promote(g: Builder, op: OpOverload, named: dict[str, Any], out: Ref) -> dict[str, Any]:
    """The arguments of a pointwise operator, with its operands in the type that PyTorch computes in."""
    name = op.overloadpacket.__name__
    kinds = {argument.name: str(argument.type) for argument in schema_of(op).arguments}
    given = {k: v for k, v in named.items() if k not in _MASKS and isinstance(v, (GraphValue, Scalar, int, float))}
    operands: dict[str, Any] = {k: v for k, v in given.items() if "Tensor" in kinds[k] or "number" in kinds[k]}
    dtype = out.dtype
    if dtype == torch.bool:
        if name.startswith("logical_"):
            return {**named, **{key: g.cast(value, dtype) for key, value in operands.items()}}
        stand_ins = [_stand_in(g, value) for value in operands.values()]
        dtype = torch.result_type(stand_ins[0], stand_ins[-1])
    wide = dtype
    if dtype in _HALVES and name not in _COMPARISONS:
        inexact = not all(_fits(value, dtype) for value in operands.values())
        if name not in _EXACT_IN_HALF or named.get("alpha", 1) != 1 or named.get("rounding_mode") or inexact:
            wide = torch.float32
    promoted = dict(named)
    for key, value in operands.items():
        if isinstance(value, GraphValue):
            # A tensor with axes is first converted to the common type. One without keeps its digits, as a number does.
            if value.dims != ():
                value = g.cast(value, dtype)
            promoted[key] = g.cast(value, wide)
        elif isinstance(value, Scalar) or "Tensor" in kinds[key] or (op in _RULES and key != "alpha"):
            promoted[key] = g.scalar(_number(value), wide)
    return promoted


def _number(value: Any) -> Any:
    return value.value if isinstance(value, Scalar) else value


def _fits(operand: Any, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds this operand as the operator sees it.

    An operator takes a number, or a tensor with no axes, unrounded. So 0.5 fits float16, and 0.1 does not.
    """
    if isinstance(operand, GraphValue):
        return operand.dims != () or operand.torch_dtype == dtype
    return not isinstance(operand, Scalar) and torch.tensor(float(operand)).to(dtype).item() == operand


def _stand_in(g: Builder, value: Any) -> Any:
    """A real tensor or number that `torch.result_type` treats as it would treat `value`."""
    if isinstance(value, GraphValue):
        return torch.empty([1] * len(value.dims), dtype=value.torch_dtype)
    if isinstance(value, Scalar):
        return 1.0 if g.expr(value.value).is_float else 1
    return value


def _arithmetic(name: str, g: Builder, out: Ref, left: GraphValue, right: GraphValue, alpha: Any = 1) -> Any:
    if left.torch_dtype == torch.bool:
        if alpha != 1:
            right = g.op("And", right, alpha if isinstance(alpha, GraphValue) else g.scalar(alpha, torch.bool))
        return g.op("And" if name == "mul" else "Or", left, right)
    if name == "rsub":
        left, right = right, left
    if alpha != 1:
        right = g.op("Mul", right, alpha if isinstance(alpha, GraphValue) else g.scalar(alpha, right.torch_dtype))
    return g.op(_ARITHMETIC[name], left, right)


def _compare(name: str, g: Builder, out: Ref, left: GraphValue, right: GraphValue) -> GraphValue:
    if left.torch_dtype == torch.bool:
        left, right = g.cast(left, torch.int32), g.cast(right, torch.int32)
    result = g.op(_COMPARISONS[name], left, right, dtype=torch.bool)
    return g.op("Not", result) if name == "ne" else result


def _unary(name: str, g: Builder, out: Ref, value: GraphValue) -> GraphValue:
    if name in ("ceil", "floor") and not value.torch_dtype.is_floating_point:
        return value
    return g.op(name.capitalize(), value)


for _table, _lowering in ((_ARITHMETIC, _arithmetic), (_COMPARISONS, _compare)):
    for _name in _table:
        _rule(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(functools.partial(_lowering, _name))
for _name in _UNARY:
    _rule(getattr(aten, _name).default)(functools.partial(_unary, _name))


@_rule(aten.rsqrt.default)
def _rsqrt(g: Builder, out: Ref, value: GraphValue) -> GraphValue:
    return g.op("Reciprocal", g.op("Sqrt", value))


@_rule(aten.where.self)
def _where(g: Builder, out: Ref, test: GraphValue, yes: GraphValue, no: GraphValue) -> GraphValue:
    if yes.torch_dtype == torch.bool:
        return g.op("Or", g.op("And", test, yes), g.op("And", g.op("Not", test), no))
    if yes.torch_dtype in (torch.int8, torch.int16):  # ONNX Runtime selects neither.
        yes, no = g.cast(yes, torch.int32), g.cast(no, torch.int32)
    return g.select(test, yes, no)


@_rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(g: Builder, out: Ref, value: GraphValue, mask: GraphValue, other: Any) -> Any:
    if isinstance(other, GraphValue):
        other = g.cast(other, value.torch_dtype)
    else:
        other = g.scalar(_number(other), value.torch_dtype)
    return _where(g, out, mask, other, value)


@_rule(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def _copy(g: Builder, out: Ref, value: GraphValue, **_: Any) -> GraphValue:
    return value


@_rule(aten.full.default)
def _full(g: Builder, out: Ref, shape: Any, value: Any, **_: Any) -> GraphValue:
    return g.fill(_number(value), out.dtype, out.sizes)


@_rule(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(g: Builder, out: Ref, *bounds: Any, **_: Any) -> GraphValue:
    start = _number(bounds[0]) if len(bounds) > 1 else 0
    step = _number(bounds[2]) if len(bounds) > 2 else 1
    if not (g.expr(start).is_float or g.expr(step).is_float):
        return g.arange(start, out.sizes[0], step)
    wide = torch.promote_types(out.dtype, torch.float32)
    counts = g.cast(g.arange(0, out.sizes[0]), wide)
    offsets = g.op("Mul", counts, g.scalar(step, wide))
    return g.op("Add", offsets, g.scalar(start, wide))


@_rule(aten.cat.default)
def _cat(g: Builder, out: Ref, values: list[GraphValue], dim: int = 0) -> GraphValue:
    return g.concat([g.cast(value, out.dtype) for value in values], dim % len(out.sizes), out.sizes)


@_rule(aten.embedding.default)
def _embedding(g: Builder, out: Ref, table: GraphValue, indices: GraphValue, *_: Any) -> GraphValue:
    return g.op("Gather", table, indices)


@_rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(g: Builder, out: Ref, value: GraphValue, indices: list[GraphValue | None]) -> Any:
    """Indexing by tensors, as one Gather. GatherND uploads its strides in a way that no CUDA graph can hold."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.torch_dtype in (torch.bool, torch.uint8) for index in given.values()):
        return NotImplemented
    first = min(given)
    others = [axis for axis in range(len(value.dims)) if axis not in given]
    # The indexed axes become one: in their place if they are neighbours, and otherwise in front.
    place = first if max(given) - first < len(given) else 0
    value = g.transpose(value, [*others[:place], *given, *others[place:]])
    sizes = value.dims[place : place + len(given)]
    flat = None
    for index, size in zip(given.values(), sizes, strict=True):
        index = g.cast(index, torch.int64)
        extent = g.scalar(size, torch.int64)
        if len(given) > 1:
            negative = g.op("Less", index, g.scalar(0, torch.int64), dtype=torch.bool)
            index = g.select(negative, g.op("Add", index, extent), index)
        flat = index if flat is None else g.op("Add", g.op("Mul", flat, extent), index)
    assert flat is not None
    merged = g.reshape(value, (*value.dims[:place], product(sizes), *value.dims[place + len(given) :]))
    return g.op("Gather", merged, flat, axis=place)


@_rule(aten._softmax.default)
def _softmax(g: Builder, out: Ref, value: GraphValue, dim: int, half_to_float: bool) -> GraphValue:
    return g.op("Softmax", g.cast(value, out.dtype), axis=dim)


@_rule(aten.sum.default, aten.sum.dim_IntList)
def _sum(g: Builder, out: Ref, value: GraphValue, dim: Any = None, keepdim: bool = False) -> Any:
    """A sum over an axis that may be empty. ONNX Runtime's CUDA provider cannot reduce that, so a zero is appended."""
    rank = len(value.dims)
    axes = [axis % rank for axis in dim or range(rank)] if rank else []
    empty = [axis for axis in axes if not g.holds(Expr.call("lt", 0, g.expr(value.dims[axis])))]
    if not empty:
        return NotImplemented
    for axis in empty:
        before, size, after = value.dims[:axis], value.dims[axis], value.dims[axis + 1 :]
        value = g.concat([value, g.fill(0, value.torch_dtype, (*before, 1, *after))], axis, (*before, size + 1, *after))
    return g.op("ReduceSum", value, g.sizes(axes), shape=out.sizes, keepdims=int(keepdim))


@_rule(aten.bmm.default)
def _bmm(g: Builder, out: Ref, left: GraphValue, right: GraphValue) -> GraphValue:
    return g.op("MatMul", left, right)


def _lies_transposed(matrix: GraphValue) -> bool:
    if matrix.made_by("Transpose"):
        return True
    return matrix.data is not None and not matrix.data.is_contiguous()


@_rule(aten.mm.default)
def _mm(g: Builder, out: Ref, left: GraphValue, right: GraphValue) -> GraphValue:
    """Gemm reads a transposed operand where it lies, as PyTorch's call to cuBLAS does."""
    if not left.torch_dtype.is_floating_point:
        return g.op("MatMul", left, right)
    flip_left, flip_right = _lies_transposed(left), _lies_transposed(right)
    if flip_left:
        left = g.transpose(left, [1, 0])
    if flip_right:
        right = g.transpose(right, [1, 0])
    return g.op("Gemm", left, right, shape=out.sizes, transA=int(flip_left), transB=int(flip_right))


@_rule(aten.addmm.default)
def _addmm(
    g: Builder, out: Ref, bias: GraphValue, left: GraphValue, right: GraphValue, beta: Any = 1, alpha: Any = 1
) -> GraphValue:
    def scaled(value: GraphValue, factor: Any) -> GraphValue:
        return value if factor == 1 else g.op("Mul", value, g.scalar(_number(factor), value.torch_dtype))

    total = scaled(_mm(g, out, left, right), alpha)
    return total if beta == 0 else g.op("Add", total, scaled(bias, beta))
