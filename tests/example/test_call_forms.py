"""Calls as the user writes them: by position or by name, with their own classes, and at a size of 0."""

import collections
import dataclasses
import functools
import pickle
import re
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.utils import _pytree as pytree

import kernel_lens as kl
from comparing import Function, assert_matches
from kernels import scaled
from kl_core import Record, Tree, format_shape
from kl_trace._example.example import Example
from kl_trace._sizes.declare import declare
from support import both_backends, check, compile_function, device_of

N = Dim("n", min=1, max=40)
Pair = collections.namedtuple("Pair", "low high")


class Named(torch.nn.Module):
    def forward(self, x, mask=None, y=None, gain=1.0, *, mode="plain"):
        return (x - 2 * y) * gain


def test_inputs_go_by_position_or_by_name():
    x, y = torch.randn(5), torch.randn(5)
    compiled = kl.compile(Named(), (x,), kwargs={"gain": 3.0, "y": y}, backends=["reference"])
    expected = (x - 2 * y) * 3
    assert_matches(compiled(x, None, y, 3.0), expected)
    assert_matches(compiled(y=y, x=x, gain=3.0, mode="plain"), expected)
    assert_matches(compiled.as_module()(x, y=y, gain=3.0), expected)
    assert_matches(compiled.bind((x, None, y, 3.0))(), expected)
    assert compiled.verify(Named(), (x, None, y, 3.0)).ok
    wrong = {
        "'y' is missing": lambda: compiled(x, gain=3.0),
        "'gain' is left out.*compiled for 3.0": lambda: compiled(x, y=y),
        "'gain' is left out": lambda: compiled.bind((x, None, y)),
        "'x' came both": lambda: compiled(x, x=x, y=y),
        "'mask' was None.*a Tensor came": lambda: compiled(x, y, y, 3.0),
        "was 3.0.*2.0 came": lambda: compiled(x, None, y, 2.0),
        "no argument 'z'": lambda: compiled(x, y=y, gain=3.0, z=1),
        "expected 4 items, got 5": lambda: compiled(x, None, y, 3.0, "plain"),
    }
    for message, call in wrong.items():
        with pytest.raises(kl.InputError, match=message):
            call()


def with_a_default(x, scale=1.0):
    return x * scale


def with_a_keyword(x, *, scale=None):
    return x * (scale or 1.0)


def with_star_args(x, *scales):
    return x * sum(scales, 1.0)


@both_backends
@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [(with_a_default, (5.0,), {}), (with_a_keyword, (), {"scale": 5.0}), (with_star_args, (4.0,), {})],
)
def test_a_constant_that_is_left_out_never_takes_the_examples_value(function, args, kwargs, backend):
    x = torch.ones(2, device=device_of(backend))
    model = kl.load(kl.compile(function, (x, *args), kwargs=kwargs, backends=[backend]).path)
    assert_matches(model(x, *args, **kwargs), x * 5)
    with pytest.raises(kl.InputError, match="is left out"):
        model(x)


def test_a_constant_that_repeats_the_default_may_be_left_out():
    assert_matches(
        kl.compile(with_a_default, (torch.ones(2), 1.0), backends=["reference"])(torch.ones(2)), torch.ones(2)
    )


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    shift: float = 1.0

    def shifted(self):
        return self.x + self.shift


@dataclasses.dataclass
class Halved:
    values: torch.Tensor
    rest: object

    def __post_init__(self):
        self.values = self.values / 2


class Scaled:
    def __init__(self, data, factor):
        self.data, self.factor = data, factor


pytree.register_pytree_node(Scaled, lambda s: ([s.data], s.factor), lambda data, factor: Scaled(*data, factor))


class Objects(torch.nn.Module):
    def forward(self, batch, other):
        return Halved(batch.shifted(), Pair(Scaled(other.data * other.factor, 5), batch.x * 3))


WITHOUT_TORCH = """
import sys, kl_core
signature = kl_core.open_bundle(sys.argv[1]).manifest.signature
print(signature.flatten(({"x": "first", "shift": 2.0}, ("second",)), None), signature.returns.build("abc"))
assert "torch" not in sys.modules
"""


def test_dataclasses_and_pytrees_go_in_and_come_out():
    example = Batch(torch.randn(4), 2.0), Scaled(torch.randn(4), 3)
    compiled = kl.compile(Objects(), example, backends=["reference"], dynamic_shapes=({"x": [N]}, [[N]]))
    x, data = torch.randn(2, 7)
    result = compiled(Batch(x, 2.0), other=Scaled(data, 3))
    assert isinstance(result, Halved)
    assert (type(result.rest), type(result.rest.low), result.rest.low.factor) == (Pair, Scaled, 5)
    assert_matches((result.values, result.rest.low.data), ((x + 2) / 2, data * 3))
    assert result["values"] is result.values
    assert list(dict(result)) == ["values", "rest"]
    assert_matches(pickle.loads(pickle.dumps(result))["values"], result.values)
    assert compiled.verify(Objects()).ok
    assert compiled.verify(Objects(), ((x, 2.0), Scaled(data, 3)), across_range=False).ok
    with pytest.raises(kl.InputError, match=r"held 3 .* but 4 came"):
        compiled(Batch(x, 2.0), Scaled(data, 4))
    with pytest.raises(kl.InputError, match=r"shift.*was 2\.0"):
        compiled(Batch(x), Scaled(data, 3))
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, compiled.path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "['first', 'second'] {'values': 'a', 'rest': Result(low=('b',), high='c')}\n"


def test_an_input_may_hold_nothing_that_a_call_could_change_unnoticed():
    halved = Halved(torch.ones(2), None)
    halved.cached = torch.ones(2)
    with pytest.raises(kl.UsageError, match="'cached', which is no field"):
        Example(Function(id), (halved,))
    with pytest.raises(kl.UsageError, match="cannot be compared"):
        Example(Function(id), (Scaled(torch.ones(2), torch.ones(2)),))


@pytest.mark.parametrize("name", ["colorsys:Batch", "lazy:Batch", f"{__name__}:Halved", f"{__name__}:Scaled"])
def test_a_class_that_is_not_loaded_or_has_other_fields_gives_a_record(name, monkeypatch):
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: pytest.fail("A lazy module would import now.")
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert type(Tree("record", children=(Tree("constant"),), keys=("x",), class_name=name).build([])) is Record
    assert "colorsys" not in sys.modules


@dataclasses.dataclass
class Registered:
    unused: None
    x: torch.Tensor


torch.export.register_dataclass(Registered)


class Spread(torch.nn.Module):
    def forward(self, first, *rest, **options):
        return first.x.sum() + rest[0].sum() + rest[1].sum() + options["last"].data.sum()


A, B, C, D = (torch.randn(size) for size in (3, 4, 9, 6))
ARGS, KWARGS = (Registered(None, A), B, C), {"last": Scaled(D, 1)}


def collected():
    shapes = ShapesCollection()
    shapes[B][0], shapes[D] = N, {0: N + 2}
    return shapes


def additional():
    more = AdditionalInputs()
    more.add((Registered(None, torch.ones(70)), B, torch.ones(0)), KWARGS)
    return more


EXPORT_FORMS = {
    "(3) (4) (9) (6)": (),
    "(3) (n) (2 * n + 1) (6) n 1..40": (None, ([N], (2 * N + 1,)), None),
    "(n) (4) (9) (last_0_0) n 1..40 last_0_0 2..9": {
        "first": [{0: N}],
        "rest": ({0: 4}, [Dim.STATIC]),
        "options": {"last": [{0: Dim.DYNAMIC(min=2, max=9)}]},
    },
    "(3) (n) (9) (n + 2) n 1..40": collected(),
    "(first_x_0) (4) (rest_1_0) (6) first_x_0 1..70 rest_1_0 0..64": additional(),
}


@pytest.mark.parametrize("expected", EXPORT_FORMS)
def test_dynamic_shapes_in_the_forms_of_torch_export(expected):
    found = declare(Spread(), Example(Spread(), ARGS, KWARGS), EXPORT_FORMS[expected], 64)
    shapes = [format_shape(found.exprs(at)) for at in range(4)]
    ranges = [f"{s.name} {s.low}..{s.high}" for s in found.symbols]
    assert " ".join(shapes + ranges) == expected


def test_a_sequence_follows_the_parameters_if_it_cannot_follow_the_call():
    example = Example(Named(), (), {"gain": 2.0, "y": torch.ones(2, 3), "x": torch.ones(3)})
    found = declare(Named(), example, ([N], [None, N], None), 64)
    assert [format_shape(found.exprs(at)) for at in range(2)] == ["(2, n)", "(n)"]


ROWS, WEIGHT = kl.may_be_empty(Dim("rows", max=40)), torch.randn(6, 6)


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
def test_a_size_that_is_declared_so_may_be_zero(backend, optimize):
    weight = WEIGHT.to(device_of(backend))

    def model(x, scale=scaled):
        hidden = F.layer_norm(scale(x @ weight).view(-1, 3), (3,))
        return hidden, hidden.sum(0), torch.cat([x, weight]).softmax(0)

    compiled = compile_function(model, [torch.randn(4, 6)], backend, dynamic_shapes=({0: ROWS},), optimize=optimize)
    for rows in (0, 1, 7, 0, 0, 0):
        check(compiled, lambda x: model(x, lambda y: y * 2), [torch.randn(rows, 6)], backend)


def test_verify_compares_at_zero():
    def model(x):
        return x.sum(0)

    compiled = compile_function(model, [torch.randn(4, 6)], dynamic_shapes=({0: ROWS},), optimize=False)
    checks = compiled.verify(Function(lambda x: model(x) + (len(x) == 0)), check=False).checks
    assert [each.sizes for each in checks if each.status != "agrees"] == [{"rows": 0}]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.mean(0),
        lambda x: x.topk(2).values,
        lambda x: x.roll(1, 0),
        lambda x: x.new_ones(80 // x.shape[0]),
    ],
)
def test_zero_leaves_the_range_where_the_graph_is_not_eagers(model, caplog):
    shapes = ({0: Dim.DYNAMIC(min=0, max=9)},)
    compiled = compile_function(model, [torch.randn(4, 6)], dynamic_shapes=shapes, optimize=False)
    assert re.search(r"no graph takes \w+ = 0\.", caplog.text)
    check(compiled, model, [torch.randn(1, 6)])
    with pytest.raises(kl.InputError, match="is 0, but the code at"):
        compiled(torch.randn(0, 6))


@pytest.mark.parametrize("model", [lambda x: x[:1] * 2, lambda x: x + 1 if x.shape[0] else x.new_ones(2)])
def test_zero_gets_a_graph_of_its_own_where_the_code_branches_on_it(model):
    compiled = compile_function(model, [torch.randn(4, 6)], dynamic_shapes=({0: ROWS},), optimize=False)
    for rows in (0, 1, 4):
        check(compiled, model, [torch.randn(rows, 6)])


def test_a_plain_dim_starts_at_one_and_an_example_above_zero():
    assert declare(Function(id), Example(Function(id), (A,)), ([Dim("n")],), 64).symbols[0].low == 1
    with pytest.raises(kl.UsageError, match="larger example"):
        declare(Function(id), Example(Function(id), (A[:0],)), ([ROWS],), 64)
    with pytest.raises(kl.UsageError, match="whose min is 0"):
        kl.may_be_empty(N)


@pytest.mark.parametrize("function", [torch.exp, torch.Tensor.exp, functools.partial(torch.softmax, dim=0)])
def test_a_function_with_no_signature_compiles(function):
    check(kl.compile(function, torch.ones(3), backends="reference"), function, [torch.randn(3)])


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(3.0))

    def forward(self):
        self.total += 1
        return scaled(self.total).bfloat16()


@both_backends
def test_a_call_with_no_input_answers_in_torch(backend):
    device = device_of(backend)
    compiled = kl.compile(Total().to(device), (), backends=[backend])
    for calls in range(1, 5):
        torch.testing.assert_close(compiled(), 2 * (torch.arange(3, device=device) + calls).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["onnx", "reference"])
def test_a_result_that_the_module_leaves_on_the_cpu_is_there(backend):
    def both(x):
        return x + 1, (x * 2).cpu(), torch.full_like(x, 3, device="cpu")

    compiled = kl.compile(Function(both), (torch.randn(5, device="cuda"),), backends=[backend])
    for _ in range(4):
        x = torch.randn(5, device="cuda")
        torch.testing.assert_close(compiled(x), both(x))
    if backend == "onnx":
        step = compiled.bind((x,))
        x.normal_()
        torch.testing.assert_close(step(), tuple(tensor.cuda() for tensor in both(x)))


def test_a_dict_of_keywords_in_the_place_of_the_inputs_is_pointed_out():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with pytest.raises(kl.TraceError, match=r"not dict\. That is in the submodule.*\nFix: .* give kwargs="):
        kl.compile(model, {"input": torch.ones(2)}, backends="reference")
