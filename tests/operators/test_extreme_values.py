"""Operators whose usual translation overflows, drops an argument or loses an infinity, at values that show it."""

import math

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from generated import operators
from support import both_backends, check, compile_function, device_of

INF, NAN, LOG_1_OVER_E = math.inf, math.nan, math.log1p(1 / math.e)

KNOWN = {
    "logaddexp": (lambda x: torch.logaddexp(x, x - 1), [-120, 0, 100], [n + LOG_1_OVER_E for n in (-120, 0, 100)]),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), [-120, -20, 0, 100], [-120, -20, 0, 100]),
    "clamp": (lambda x: x.clamp(max=50), [-INF, 0, 100], [-INF, 0, 50]),
    "clamp_min": (lambda x: x.clamp_min(0), [INF, -1, NAN], [INF, 0, NAN]),
    "amax": (lambda x: x.amax(1), [[-INF, -INF], [1, NAN]], [-INF, NAN]),
    "logsumexp": (lambda x: x.logsumexp(1), [[-INF, -INF], [INF, 0]], [-INF, INF]),
    "byte": (lambda x: x.byte().float(), [-100, -1.5, 300], [156, 255, 44]),
    "long_byte": (lambda x: x.long().byte().float(), [-100], [156]),
    "xlogy": (lambda x: x[0].xlogy(x[1]), [[0, 0], [NAN, 0]], [NAN, 0]),
    "short": (lambda x: x.short().float().cumprod(0), [40000], [-25536]),
    "zero_factor": (lambda x: (x @ x) * 0, [[[NAN]], [[1]]], [[[NAN]], [[0]]]),
    "negative_eps": (lambda x: F.group_norm(x, 1, eps=-0.75), [[[1, 3]]], [[[-2, 2]]]),
    "empty_sum": (lambda x: x + x[:0].sum(0), [[1, 2]], [[1, 2]]),
    "linear": (lambda x: F.interpolate(x, size=1, mode="linear"), [[[INF, 0]]], [[[INF]]]),
    # The windows are centred on 0.83 and 2.5, and not on 1 and 3 as the sizes alone would have it.
    "antialias": (
        lambda x: F.interpolate(x, scale_factor=(1, 0.6), mode="bilinear", antialias=True),
        [[[[0, 7, 0, 18]]]],
        [[[[3, 50 / 9]]]],
    ),
}


@both_backends
@pytest.mark.parametrize("name", KNOWN)
def test_known_values(name, backend):
    function, *numbers = KNOWN[name]
    given, expected = (torch.tensor(each, dtype=torch.float32, device=device_of(backend)) for each in numbers)
    torch.testing.assert_close(function(given), expected, equal_nan=True)
    compiled = compile_function(function, [torch.ones_like(given)], backend)
    torch.testing.assert_close(compiled.run((given,), backend=backend), expected, equal_nan=True)


@both_backends
@pytest.mark.slow
def test_interpolation_at_all_sizes(backend):
    def forward(x):
        smooth = {"antialias": True}
        return (
            F.interpolate(x, scale_factor=0.6, mode="bilinear", **smooth),
            F.interpolate(x, scale_factor=(1.7, 0.35), mode="bicubic", **smooth),
            F.interpolate(x, size=(3, 8), mode="bicubic", align_corners=True, **smooth),
            F.interpolate(x, size=(5, 2), mode="bilinear", **smooth),
            F.interpolate(x, scale_factor=(1.05, 1.7), mode="bilinear"),
            F.interpolate(x, size=(5, 1), mode="bilinear", align_corners=True),
        )

    torch.manual_seed(0)
    shapes = ({2: torch.export.Dim("height", min=4, max=40)},)
    compiled = compile_function(forward, [torch.randn(1, 2, 13, 13)], backend, dynamic_shapes=shapes)
    for height in (5, 23):
        check(compiled, forward, [torch.randn(1, 2, height, 13)], backend)


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64], ids=str)
@pytest.mark.slow(keep_every=3)
def test_a_reducing_scatter_is_a_kernel(dtype, backend):
    """ONNX Runtime's loop on the GPU compares floats, and so never ends on a NaN."""

    def forward(x, index, source):
        cases = [("amax", False), ("amin", True), ("prod", False)]
        return [x.scatter_reduce(0, index, source, how, include_self=own) for how, own in cases]

    def inputs(count):
        x, source = torch.randint(-2, 3, (6, 4)).to(dtype), torch.randint(-2, 3, (count, 3)).to(dtype)
        if dtype.is_floating_point:
            source[0], source[1, 0] = torch.tensor([NAN, -INF, INF]), -NAN
        return x, torch.randint(5, (count, 3)), source

    torch.manual_seed(0)
    rows = {0: torch.export.Dim("rows", min=2, max=64)}
    compiled = compile_function(forward, inputs(9), backend, dynamic_shapes=(None, rows, rows))
    assert not any(op.startswith("Scatter") for op in operators(compiled))
    for count in (2, 20):
        check(compiled, forward, inputs(count), backend)
    with pytest.raises(kl.TraceError, match=r"test_extreme_values\.py:\d+ calls aten\.scatter_reduce"):
        compile_function(forward, inputs(9), optimize=False)
