"""Operators on single elements. Each computes in the type that PyTorch does, and rounds its result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.torch_api import schema_of
from kl_trace._generate.casts import convert
from kl_trace._generate.ops import LIBDEVICE, Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram
from kl_trace._generate.values import FALSE, Constant, Value, bitcast, computed_in, constant, scalar, where
from kl_trace._ir.operators import Call, generated_in_parts, onnx_fault, rule, traced_as
from kl_trace._ir.tape import Operation, Ref
from kl_trace._operators.arguments import common_type
from kl_trace._sizes.symbols import SYMBOLIC

aten = torch.ops.aten


Formula = Callable[..., Value]
_MASKS = {"condition", "mask"}  # The names of the arguments that select, and are not promoted.
# A polynomial that is fitted to log2(erfc(x / sqrt(2)) / 2) from 0 to 5.5, and goes on falling. The constant is first.
_TAIL_EXPONENT = (
    -1,
    -1.15117485,
    -0.45873654,
    -0.053580773,
    8.25545113e-3,
    -8.44803228e-4,
    4.72845425e-5,
    -9.04060621e-7,
)
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def _is_operand(slot: torch.Argument, given: Any) -> bool:
    """Whether an argument is a tensor or a number to compute with, and not a mask or an option."""
    if given is None or slot.name in _MASKS:
        return False
    return "Tensor" in str(slot.type) or "number" in str(slot.type)


def _elementwise(formula: Formula, p: LoopProgram, out: Ref, *arguments: Any) -> None:
    """The rule of every elementwise operator: convert the operands, and give `formula` one element of each."""
    assert isinstance(p.event, Operation)
    schema = schema_of(p.event.op).arguments
    is_operand = [_is_operand(slot, given) for slot, given in zip(schema, arguments, strict=True)]
    operands = [given for given, counts in zip(arguments, is_operand, strict=True) if counts]
    selects = p.operator in ("where", "masked_fill")
    common = common_type(p, operands) if out.dtype == torch.bool and not selects else out.dtype
    is_logic = common == out.dtype == torch.bool and p.operator.startswith(("bitwise", "logical"))
    wide = common if selects or is_logic else computed_in(common)
    # A comparison sees its operands rounded to the common type. Arithmetic takes a scalar as it is: where eager rounds
    # one first, `scalar_operands` has put that on the tape already.
    exact = common.is_floating_point and p.operator not in _COMPARISONS

    def element(at: Indices) -> Value:
        def operand(given: Any) -> Value:
            if not isinstance(given, IndexedView):
                return scalar(given, wide if exact else common).to(wide)
            value = p.read(given, at, out.sizes)
            is_unrounded = exact and (value.dtype.is_floating_point or given.rank == 0)
            return convert(value if is_unrounded else convert(value, common), wide)

        converted = []
        for given, counts in zip(arguments, is_operand, strict=True):
            if counts:
                converted.append(operand(given))
            elif isinstance(given, IndexedView):  # A mask.
                converted.append(p.read(given, at, out.sizes).to(torch.bool))
            else:  # An option, such as the mode of rounding.
                converted.append(given)
        return formula(*converted)

    if p.operator == "gelu":
        formula = functools.partial(formula, coarse=out.dtype.itemsize < 4)
    if p.operator == "nextafter" and out.dtype.itemsize == 2:
        formula = functools.partial(_next_half, out.dtype)
    if p.operator == "div" and p.target.device.type == "cuda" and not isinstance(arguments[1], IndexedView):
        formula = functools.partial(formula, by_reciprocal=True)
    p.assign(out, element)


def _formula(*names: str) -> Callable[[Formula], Formula]:
    """Register the decorated function as the formula of the ATen operators with these names."""

    def register(formula: Formula) -> Formula:
        rule(*(getattr(aten, name) for name in names))(functools.partial(_elementwise, formula))
        return formula

    return register


def _is_float(x: Value) -> bool:
    return x.dtype.is_floating_point


def _if_float(op: Op) -> Formula:
    """The formula of a rounding, which leaves integers as they are."""
    return lambda x: x.apply(op) if _is_float(x) else x


def _rest(x: Value, y: Value) -> Value:
    """The remainder with the sign of `x`."""
    return x.apply(Op.FMOD if _is_float(x) else Op.REMAINDER, y)


def _overshoots(rest: Value, y: Value) -> Value:
    """Whether a division by `y` that was rounded towards zero, and left `rest`, is above its floor, as -7 / 2 is."""
    return rest.ne(0) & (rest < 0).ne(y < 0)


@_formula("remainder")
def _remainder(x: Value, y: Value) -> Value:
    rest = _rest(x, y)
    return where(_overshoots(rest, y), rest + y, rest)


@_formula("floor_divide")
def _floor_divide(x: Value, y: Value) -> Value:
    """Divide and round down. `floor(x / y)` is wrong where a quotient just below a whole number is rounded up to it."""
    rest = _rest(x, y)
    whole = ((x - rest) / y).apply(Op.RINT) if _is_float(x) else x.apply(Op.QUOTIENT, y)
    whole -= _overshoots(rest, y).to(x.dtype)
    if not _is_float(x):
        return whole
    return where(y.eq(0), x / y, whole.apply(Op.COPYSIGN, x / y))  # A result of 0 has the quotient's sign too.


@_formula("div")
def _divide(x: Value, y: Value, mode: str | None = None, *, by_reciprocal: bool = False) -> Value:
    """Divide. PyTorch's CUDA kernel multiplies by the reciprocal of a number, and `by_reciprocal` does the same."""
    if mode == "floor":
        return _floor_divide(x, y)
    if not _is_float(x):
        return x.apply(Op.QUOTIENT, y)
    if not by_reciprocal:
        exact = x / y
    elif isinstance(y, Constant) and y.number:
        exact = x * constant(1 / y.number, y.dtype)
    else:
        exact = x * (1 / y)
    return exact.apply(Op.TRUNC) if mode else exact


@_formula("pow")
def _power(x: Value, y: Value) -> Value:
    exponent = y.number if isinstance(y, Constant) else None
    if exponent in (0, 1, 2, 3):
        return functools.reduce(Value.__mul__, [x] * int(exponent)) if exponent else constant(1, x.dtype)
    if not _is_float(x):
        # Only 1 and -1 have a whole reciprocal.
        return where((y < 0) & x.apply(Op.ABS).ne(1), constant(0, x.dtype), x.apply(Op.INTEGER_POWER, y))
    if exponent in (0.5, -0.5):
        return x.apply(Op.SQRT if exponent == 0.5 else Op.RSQRT)
    if exponent == -1:
        return 1 / x
    if exponent == -2:
        return 1 / (x * x)
    return x.apply(Op.POW, y)


def exp(x: Value) -> Value:
    """A fast exponential, for a result that is divided by a sum. There the last bits of tiny terms do not show."""
    return x.apply(Op.FAST_EXP if x.dtype == torch.float32 else Op.EXP)


def _over_one_plus_exp(top: Value, x: Value) -> Value:
    """`top / (1 + exp(-x))`, which is `top * sigmoid(x)`."""
    return top.apply(Op.FAST_DIV if x.dtype == torch.float32 else Op.DIV, exp(-x) + 1)


def _normal_tail(x: Value) -> Value:
    """The chance that a normal variable is above `|x|`, to within 1.1e-6. Up to 4.5, it has almost five digits."""
    size = x.apply(Op.ABS)
    exponent: Value = constant(_TAIL_EXPONENT[-1], x.dtype)
    for coefficient in reversed(_TAIL_EXPONENT[:-1]):
        exponent = exponent.apply(Op.FMA, size, coefficient)
    return exponent.apply(Op.EXP2)


@_formula("gelu")
def _gelu(x: Value, approximate: str = "none", *, coarse: bool) -> Value:
    """GELU. A `coarse` result has 16 bits or fewer, so a shorter series is exact enough for it."""
    if approximate == "tanh":
        inner = (x * x * x).apply(Op.FMA, 0.044715, x) * math.sqrt(2 / math.pi)
        return _over_one_plus_exp(x, inner * 2) if coarse else x * 0.5 * (inner.apply(Op.TANH) + 1)
    if not coarse:
        return x * 0.5 * ((x * math.sqrt(0.5)).apply(Op.ERF) + 1)
    tail = _normal_tail(x)
    return x * where(x < 0, tail, 1 - tail)


@_formula("clamp")
def _clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else x.apply(Op.MAXIMUM, low)
    return x if high is None else x.apply(Op.MINIMUM, high)


@_formula("round")
def _round(x: Value, decimals: int = 0) -> Value:
    if not _is_float(x) or not decimals:
        return _if_float(Op.RINT)(x)
    scale: int = 10 ** abs(decimals)
    return (x * scale).apply(Op.RINT) / scale if decimals > 0 else (x / scale).apply(Op.RINT) * scale


def _shift(op: Op, x: Value, count: Value) -> Value:
    """Shift left or right. A count outside the type's bits shifts everything out."""
    bits = 8 * x.dtype.itemsize
    gone = -(x < 0).to(x.dtype) if op is Op.SHIFT_RIGHT else constant(0, x.dtype)
    return where((count >= 0) & (count < bits), x.apply(op, count), gone)


def _next_half(dtype: torch.dtype, x: Value, goal: Value) -> Value:
    """`nextafter` in a type of 16 bits. A step in float32 would be rounded away."""
    bits = bitcast(torch.int16, x.to(dtype)).to(torch.int32)
    stepped = where((goal > x).eq(x > 0), bits + 1, bits - 1)
    least = where(goal < 0, constant(1 - 2**15, torch.int32), 1)
    neighbour = bitcast(dtype, where(x.eq(0), least, stepped).to(torch.int16)).widened()
    return where(x.is_nan() | goal.is_nan(), x + goal, where(x.eq(goal), goal, neighbour))


def _sign_bit(x: Value) -> Value:
    return (constant(1, x.dtype).apply(Op.COPYSIGN, x) if _is_float(x) else x) < 0


def _truth(x: Value) -> Value:
    return x.to(torch.bool)


def _direct(op: Op) -> Formula:
    """The formula of an operator that is just `op`."""
    return lambda x, *others: x.apply(op, *others)


def _logical(op: Op) -> Formula:
    return lambda x, y: _truth(x).apply(op, _truth(y))


# By the operator's name in ATen.
_FORMULAS: dict[str, Formula] = {
    **{op.value: _direct(op) for op in LIBDEVICE if op not in (Op.POW, Op.RINT)},
    **{op.value: _direct(op) for op in (Op.ABS, Op.SQRT, Op.MAXIMUM, Op.MINIMUM)},
    **{op.value: _if_float(op) for op in (Op.CEIL, Op.FLOOR, Op.TRUNC)},
    **{f"bitwise_{op}": _direct(op) for op in (Op.AND, Op.OR, Op.XOR)},
    **{f"logical_{op}": _logical(op) for op in (Op.AND, Op.OR, Op.XOR)},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), functools.partial(_shift, Op.SHIFT_LEFT)),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), functools.partial(_shift, Op.SHIFT_RIGHT)),
    "add": lambda x, y, alpha: x + y * alpha,
    "sub": lambda x, y, alpha: x - y * alpha,
    "rsub": lambda x, y, alpha: y - x * alpha,
    "addcmul": lambda x, y, z, value: (y * value).apply(Op.FMA, z, x) if _is_float(x) else x + y * z * value,
    "mul": Value.__mul__,
    "neg": Value.__neg__,
    "fmod": _rest,
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "angle": lambda x: where(x.is_nan(), x, (x < 0).to(x.dtype) * math.pi),
    "special_erfcx": lambda x: x.apply(Op.ERFCX),
    "relu": lambda x: x.apply(Op.MAXIMUM, 0),
    "sigmoid": lambda x: _over_one_plus_exp(constant(1, x.dtype), x),
    "silu": lambda x: _over_one_plus_exp(x, x),
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "fmax": lambda x, y: where(y.is_nan() | (x > y), x, y),
    "fmin": lambda x, y: where(y.is_nan() | (x < y), x, y),
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
    "isnan": Value.is_nan,
    "isinf": lambda x: x.apply(Op.ABS).eq(math.inf) if _is_float(x) else FALSE,
    "signbit": _sign_bit,
    "bitwise_not": Value.__invert__,
    "logical_not": lambda x: ~_truth(x),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
}
for _name, _function in _FORMULAS.items():
    _formula(_name)(_function)
rule(aten.where.self)(functools.partial(_elementwise, where))


@traced_as(aten.pow.Tensor_Scalar)
def _power_of_a_size(base: Tensor, exponent: Any) -> Any:
    """PyTorch would ask whether the exponent is one of those that it has a shortcut for."""
    if not isinstance(exponent, SYMBOLIC):
        return NotImplemented
    whole = isinstance(exponent, torch.SymInt) and not base.is_floating_point()
    number: Any = exponent
    dtype = base.dtype if whole else torch.promote_types(base.dtype, torch.float32)
    return base.pow(base.new_full((), number, dtype=dtype))


generated_in_parts(
    aten.glu,
    aten._prelu_kernel,
    aten.log_sigmoid_forward,
    aten.hardswish,
    aten.hardsigmoid,
    aten.hardtanh,
    aten.leaky_relu,
)
generated_in_parts(aten.elu, aten.celu, aten.mish, aten.softplus, aten.threshold, aten.softshrink, aten.hardshrink)


def _rounds_the_quotient(call: Call) -> bool:
    mode = call.named.get("rounding_mode")
    return mode == "floor" or (mode == "trunc" and not call.gives_floats)


def _has_one_limit(call: Call) -> bool:
    return call.on_floats and None in (call.named.get("min"), call.named.get("max"))


onnx_fault(
    "is wrong at a NaN",
    aten.angle,
    aten.heaviside,
    aten.logit,
    aten.sgn,
    aten.sign,
    aten.xlogy,
    when=lambda call: call.on_floats,
)
onnx_fault("is wrong at an infinity", aten.lerp, aten._prelu_kernel)
onnx_fault("is NaN at 0", aten.sinc)
onnx_fault("rounds integers", aten.pow, when=lambda call: not call.gives_floats and call.first.dtype != torch.bool)
onnx_fault("rounds the quotient", aten.div, when=_rounds_the_quotient)
onnx_fault(
    "rounds the quotient", aten.floor_divide, aten.remainder, when=lambda call: call.gives_floats or call.takes_a_size
)
onnx_fault("takes no dynamic size", aten.fmod, when=lambda call: call.takes_a_size)
onnx_fault("takes no integers", aten.round, aten.trunc, when=lambda call: not call.on_floats)
onnx_fault("loses the digits of small numbers", aten.erfc, aten.special_erfcx)
onnx_fault("is wrong on the axes", aten.atan2)
onnx_fault("overflows", aten.logaddexp, aten.logaddexp2)
onnx_fault("makes an infinity finite", aten.clamp, aten.clamp_min, aten.clamp_max, when=_has_one_limit)
