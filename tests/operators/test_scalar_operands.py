"""Half-precision arithmetic with a scalar, which eager rounds first on some devices and for some operators."""

import pytest
import torch
import torch.nn.functional as F

from support import both_backends, compile_function, device_of

WITH_NUMBERS = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "fmod": lambda x, s: torch.fmod(x, s) if torch.is_tensor(x) else torch.fmod(s, x),
    "pow": lambda x, s: torch.pow(abs(x), s),
}
WITH_TENSORS = {
    "rsub": torch.rsub,
    "less": torch.lt,
    "equal": torch.eq,
    "maximum": torch.maximum,
    "where": lambda x, s: torch.where(x > 0, x, s),
    "logical_and": torch.logical_and,
    "addcmul": lambda x, s: torch.addcmul(x * 0, x, s),
}
ONLY_GENERATED = {
    "remainder": torch.remainder,
    "floor_divide": torch.floor_divide,
    "atan2": torch.atan2,
    "nextafter": torch.nextafter,
}
WITH_SETTINGS = {
    "alpha": lambda x, s: torch.add(x, torch.ones_like(x), alpha=s),
    "reflected": lambda x, s: s - x,
    "in_place": lambda x, s: x.clone().mul_(s),
    "threshold": lambda x, s: F.threshold(x, s, 7.0),
    "hardshrink": F.hardshrink,
    "leaky_relu": F.leaky_relu,
}
# In float16, the first is 0 and the last is infinite. The other one is rounded up in both types.
SCALARS = (1e-8, 0.10033, 1e5)


def operands(dtype, device):
    near = torch.linspace(0.1, 0.101, 16)
    return torch.cat([near, -near, torch.tensor([0, 1e-4, -1e-2, 3, 5e4, -6e4])]).to(device, dtype)


def attempts(functions, x, scalar, *, both_orders=True):
    """The results of the calls that eager takes, by name."""
    calls = {name: lambda x, s, f=function: f(x, s) for name, function in functions.items()}
    if both_orders:
        calls |= {f"{name}, scalar first": lambda x, s, f=function: f(s, x) for name, function in functions.items()}
    accepted = {}
    for name, call in calls.items():
        try:
            call(x, scalar)
        except RuntimeError:  # It overflows, or the kernel takes no tensor on the CPU there.
            continue
        accepted[name] = call
    return accepted


def assert_as_in_eager(found, expected):
    faults = []
    for name, theirs in expected.items():
        tolerance = 2 * torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0
        wrong = ~torch.isclose(found[name].double(), theirs.double(), tolerance, 0, equal_nan=True)
        if wrong.any():
            faults.append(f"{name}: {found[name][wrong][:3].tolist()} for {theirs[wrong][:3].tolist()}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


each_path = pytest.mark.parametrize("optimize", [False, True], ids=["plain", "generated"])
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@both_backends
@each_path
@each_half
def test_numbers(dtype, optimize, backend):
    x = operands(dtype, device_of(backend))
    calls = {
        (name, number): call
        for number in SCALARS
        for name, call in (
            attempts(WITH_NUMBERS, x, number) | attempts(WITH_SETTINGS, x, number, both_orders=False)
        ).items()
    }

    def forward(x):
        return {f"{name} with {number}": call(x, number) for (name, number), call in calls.items()}

    compiled = compile_function(forward, [x], backend, optimize=optimize, validate=False)
    assert_as_in_eager(compiled.run((x,), backend=backend), forward(x))


@pytest.mark.parametrize(
    ("backend", "place"),
    [("reference", "cpu"), *(pytest.param("onnx", place, marks=pytest.mark.gpu) for place in ("cpu", "cuda"))],
)
@each_path
@each_half
def test_tensors_with_no_axes(dtype, optimize, backend, place):
    x = operands(dtype, device_of(backend))
    functions = WITH_NUMBERS | WITH_TENSORS | (ONLY_GENERATED if optimize else {})
    calls = attempts(functions, x, torch.tensor(1.0, device=place))

    def forward(x, scalar, count):
        results = {name: call(x, scalar.to(place)) for name, call in calls.items()}
        return results | {
            "of two types": torch.rsub(x, x.float() * 3),
            "times an integer": x * count.to(place),
            "plus an integer": x + count.to(place),
        }

    count = torch.tensor(70_000, device=x.device)
    compiled = compile_function(forward, [x, torch.tensor(1.0), count], backend, optimize=optimize, validate=False)
    for number in SCALARS:
        inputs = (x, torch.tensor(number, device=x.device), count)
        assert_as_in_eager(compiled.run(inputs, backend=backend), forward(*inputs))


@both_backends
def test_a_scale_that_half_precision_cannot_hold(backend):
    """The CPU multiplies by it as a float32. A GPU rounds it to infinity first, unless it is a number."""

    def forward(x, scale):
        return (x * scale).isinf(), (x * 1e5).isinf()

    inputs = torch.tensor([0.01, -0.02]).half(), torch.tensor(1e5)
    compiled = compile_function(forward, inputs, backend, optimize=True)
    by_tensor, by_number = compiled.run(tuple(one.to(device_of(backend)) for one in inputs), backend=backend)
    assert by_tensor.tolist() == [backend != "reference"] * 2
    assert by_number.tolist() == [False, False]


@both_backends
@each_path
def test_a_quotient_is_rounded_before_it_is_truncated(optimize, backend):
    def forward(x, y):
        return torch.div(x, y, rounding_mode="trunc")

    # The quotients are 127.4 and 129.9.
    x, y = torch.tensor([[199, 203], [1.5625, 1.5625]], device=device_of(backend)).bfloat16()
    compiled = compile_function(forward, [x, y], backend, optimize=optimize)
    assert compiled.run((x, y), backend=backend).tolist() == forward(x, y).tolist() == [127, 130]


@both_backends
@each_path
def test_a_dynamic_size(optimize, backend):
    def forward(x, rows):
        count = rows.shape[0]
        return {"times": x * count, "plus": x + count, "over": x / count, "less a share": x - 7000 / count}

    x, shapes = operands(torch.float16, device_of(backend)), (None, {0: torch.export.Dim("n", min=60_000, max=80_000)})
    compiled = compile_function(forward, [x, torch.ones(60_000)], backend, optimize=optimize, dynamic_shapes=shapes)
    inputs = (x, torch.ones(69_770, device=x.device))
    assert_as_in_eager(compiled.run(inputs, backend=backend), forward(*inputs))
