"""Functions of one number over the whole range of each float type. Each element must be right relative to itself.

A comparison with the largest element cannot see a lost tail, which a later logarithm or division brings out.
"""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from support import both_backends, compile_function, device_of

TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def against_zero(function):
    """A function of rows, as one of the first of two numbers."""
    return lambda x: function(torch.stack([x, torch.zeros_like(x)], -1), -1)[:, 0]


def unreduced(loss, target):
    return lambda x: loss(x, torch.full_like(x, target), reduction="none")


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


IN_ONNX = {
    **named(torch, "abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad erf exp exp2 expm1 floor frac"),
    **named(torch, "log log10 log1p log2 reciprocal round rsqrt sigmoid sin sinh sqrt square tan tanh trunc"),
    **named(torch, "isfinite isinf isneginf isposinf nan_to_num"),
    "signbit": lambda x: x.nan_to_num().signbit(),
    "clamp": lambda x: x.clamp(-0.1, 0.3),
    **named(F, "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6"),
    **named(F, "selu silu softplus softsign tanhshrink"),
    "ndtr": torch.special.ndtr,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "celu_wide": functools.partial(F.celu, alpha=2.5),
    "softplus_steep": functools.partial(F.softplus, beta=3, threshold=50),
    "glu": lambda x: F.glu(torch.stack([torch.full_like(x, 3), x], -1))[:, 0],
    "softmax": against_zero(torch.softmax),
    "log_softmax": against_zero(torch.log_softmax),
    "cube": lambda x: x**3,
    "power": lambda x: x**1.5,
    "power_of_ten": lambda x: 10**x,
    "logits_of_true": unreduced(F.binary_cross_entropy_with_logits, 1),
    "logits_of_false": unreduced(F.binary_cross_entropy_with_logits, 0),
    "soft_margin": unreduced(F.soft_margin_loss, 1),
}
ONLY_GENERATED = {
    **named(torch, "erfc erfinv lgamma logit sign"),
    **named(torch.special, "entr erfcx log_ndtr"),
    "softshrink": F.softshrink,
    "logaddexp": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "logsumexp": against_zero(functools.partial(torch.logsumexp, keepdim=True)),
    "cross_entropy": lambda x: unreduced(F.binary_cross_entropy, 0)(x.nan_to_num().clamp(0, 1)),
}
SUBTRACT_NEAR_X = {"gelu", "gelu_tanh", "hardswish", "logits_of_false", "tanhshrink"}
SUBTRACT_NEAR_ONE = {"hardsigmoid", "log_softmax", "logsumexp", "ndtr"}


def functions_for(dtype, optimize):
    left_out = set()
    if dtype.itemsize < 4:  # PyTorch has no kernel.
        left_out |= {"erfcx", "log_ndtr"}
    if dtype == torch.float64:  # PyTorch's GPU kernels have a sixth in float32.
        left_out |= {"hardsigmoid", "hardswish"}
    if dtype == torch.float64 and not optimize:  # They are refused, or ONNX Runtime has no kernel.
        left_out |= {"softmax", "log_softmax", "erf", "gelu", "ndtr", "cosh", "sinh", "tan"}
        left_out |= {"acos", "acosh", "asin", "asinh", "atan", "atanh"}
    functions = IN_ONNX | ONLY_GENERATED if optimize else IN_ONNX
    return {name: function for name, function in functions.items() if name not in left_out}


def whole_range(dtype):
    """In order: numbers of every magnitude, many where exponentials fade or overflow, and the special ones."""
    info = torch.finfo(dtype)
    least = math.log2(info.tiny) + math.log2(info.eps)
    magnitudes = torch.linspace(least, math.log2(info.max), 2000, dtype=torch.float64).exp2().clamp(max=info.max)
    fading = torch.linspace(0, 1, 2000, dtype=torch.float64) ** 2 * (800 if dtype == torch.float64 else 110)
    special = torch.tensor([0.5, 1, 2.5, 3, 6, 20, math.inf], dtype=torch.float64)
    positive = torch.cat([magnitudes, fading, special]).to(dtype).unique()
    return torch.cat([-positive.flip(0), positive, positive.new_tensor([math.nan])])


def lost_by_eager(name, x):
    """A few roundings of the terms that PyTorch's own formula subtracts."""
    rounding = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if name in SUBTRACT_NEAR_X:
        return 4 * rounding * x.double().abs().clamp(max=20)
    return 4 * rounding if name in SUBTRACT_NEAR_ONE else 0


def wrong_elements(found, eager, exact, lost=0):
    """An element may be eager's, or the exact one."""
    if not eager.is_floating_point():
        return found != eager
    tolerance, tiny = TOLERANCES[eager.dtype], torch.finfo(eager.dtype).tiny
    is_right = torch.zeros_like(found, dtype=torch.bool)
    for expected in (eager.double(), exact.to(eager.dtype).double()):
        is_right |= torch.isclose(found.double(), expected, tolerance, tolerance * tiny, equal_nan=True)
        is_right |= (found - expected).abs() <= lost
    return ~is_right


def assert_each_element_is_right(dtype, backend, *, optimize):
    functions = functions_for(dtype, optimize)
    x = whole_range(dtype).to(device_of(backend))

    def forward(x):
        return {name: function(x) for name, function in functions.items()}

    compiled = compile_function(forward, [x], backend, optimize=optimize, validate=False)
    found, eager, exact = compiled.run((x,), backend=backend), forward(x), forward(x.double())
    faults = []
    for name in functions:
        places = wrong_elements(found[name], eager[name], exact[name], lost_by_eager(name, x)).nonzero()[:, 0]
        if len(places):
            shown = places[[0, len(places) // 2, -1]]
            given, ours, theirs = (part[shown].tolist() for part in (x, found[name], eager[name]))
            faults.append(f"{name} is wrong at {len(places)} numbers: at {given} it is {ours}, not {theirs}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


@both_backends
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_in_a_plain_graph(dtype, backend):
    assert_each_element_is_right(dtype, backend, optimize=False)


@both_backends
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.slow(keep_every=2)
def test_in_generated_kernels(dtype, backend):
    assert_each_element_is_right(dtype, backend, optimize=True)


def test_the_comparison_sees_a_lost_tail():
    x = whole_range(torch.float32)
    cancelling = torch.where(x > 0, x.sigmoid(), 1 - (-x).sigmoid())
    wrong = wrong_elements(cancelling, x.sigmoid(), x.double().sigmoid())
    assert wrong[(x > -80) & (x < -17)].all()
    assert not wrong[x > -3].any()


@both_backends
def test_the_logarithm_of_a_small_sigmoid(backend):
    compiled = compile_function(lambda x: x.sigmoid().log(), [torch.tensor([1.0, -1.0])], backend)
    assert not compiled.generated_kernels
    x = torch.tensor([-20.0, -80.0], device=device_of(backend))
    torch.testing.assert_close(compiled.run((x,), backend=backend), x)
