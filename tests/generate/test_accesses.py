"""No generated kernel leaves its tensors: a call whose sizes do not fit each other is refused."""

import pytest
import torch
from torch.export import Dim

import kernel_lens as kl
from generated import generate, randn
from kl_trace._generate import helpers, widths
from kl_trace._generate.accesses import Accesses
from kl_trace._generate.program import LoopProgram
from kl_trace._ir.operators import about
from support import both_backends, check, compile_function, device_of


def assert_refused(compiled, inputs, backend):
    with pytest.raises(kl.InputError, match=r"test_accesses.py:\d+"):
        compiled(*(tensor.to(device_of(backend)) for tensor in inputs))


def merge(embeds, ids, features):
    embeds = embeds.clone()
    embeds[ids == 9] = features
    return embeds


@both_backends
def test_the_rows_for_a_mask_must_be_as_many_as_it_selects(backend):
    embeds, features = torch.zeros(4, 2), randn(2, 2).float()
    compiled = compile_function(merge, [embeds, torch.tensor([9, 9, 0, 0]), features], backend)
    check(compiled, merge, [embeds, torch.tensor([0, 9, 0, 9]), features], backend)
    for ids in ([9, 9, 9, 0], [0, 9, 0, 0], [0, 0, 0, 0]):
        assert_refused(compiled, [embeds, torch.tensor(ids), features], backend)


@both_backends
def test_a_dynamic_number_of_rows_for_a_mask(backend):
    embeds, features = torch.zeros(5, 2), randn(4, 2).float()
    shapes = (None, None, {0: Dim("images", max=5)})
    compiled = compile_function(
        merge, [embeds, torch.tensor([9, 9, 0, 0, 0]), features[:2]], backend, dynamic_shapes=shapes
    )
    ids = torch.tensor([9, 0, 9, 9, 0])
    check(compiled, merge, [embeds, ids, features[:3]], backend)
    for count in (2, 4):
        assert_refused(compiled, [embeds, ids, features[:count]], backend)


STRIDED = {
    "view": lambda x: x.as_strided((3, 4), (5, 1)) * 2,
    "offset": lambda x: x.as_strided((3, 3), (5, 1), 1) * 2,
    "of a slice": lambda x: x[1:].as_strided((3, 3), (5, 1)) * 2,
    "in place": lambda x: x.clone().as_strided_((3, 4), (5, 1)) * 2,
    "copy": lambda x: torch.as_strided_copy(x, (3, 4), (5, 1)) * 2,
}


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("name", STRIDED)
def test_a_strided_view_must_lie_in_its_storage(name, optimize, backend):
    forward = STRIDED[name]
    shapes = ({0: Dim("n", min=2, max=64)},)
    compiled = compile_function(forward, [randn(20).float()], backend, dynamic_shapes=shapes, optimize=optimize)
    check(compiled, forward, [randn(14).float()], backend)
    assert_refused(compiled, [randn(13).float()], backend)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_strided_view_outside_the_examples_storage_does_not_compile(optimize):
    with pytest.raises(kl.TraceError, match="past the end of its storage"):
        compile_function(STRIDED["view"], [randn(13)], optimize=optimize)


@pytest.fixture
def reading_one_too_far(monkeypatch):
    """`flip` gets a faulty rule, which shifts its tensor by one element."""

    def rule(p: LoopProgram, out, x, dims):
        p.assign(out, lambda at: x.at([at[0] + 1]))

    monkeypatch.setattr(about(torch.ops.aten.flip.default), "rule", rule)


def test_a_rule_that_leaves_its_tensor_does_not_compile(reading_one_too_far):
    with pytest.raises(kl.TraceError, match=r"test_accesses.py:\d+ cannot be shown to stay inside"):
        compile_function(lambda x: x.flip(0), [randn(8)], optimize=True)


def test_the_sanitizer_finds_a_load_past_the_end(reading_one_too_far, monkeypatch):
    monkeypatch.setattr(Accesses, "require_inside", lambda *_: None)
    compiled = compile_function(lambda x: x.flip(0) * 2, [randn(8)], optimize=True)
    with pytest.raises(kl.RunError, match="a load reaches element 8 of a buffer of 8"):
        compiled(randn(8))


def test_the_sanitizer_finds_an_integer_that_overflows(monkeypatch):
    monkeypatch.setattr(widths.Widths, "holds_size", lambda *_: True)

    def forward(x):
        return (x + x.shape[0] * 10_000_000).sum()

    compiled = generate(forward, [torch.arange(80)], dynamic_shapes=({0: Dim("n", max=1024)},))
    with pytest.raises(kl.RunError, match="a store depends on an integer that overflowed"):
        compiled(torch.arange(256))


def test_the_sanitizer_finds_a_division_of_a_negative_number(monkeypatch):
    monkeypatch.setitem(helpers._HELPERS, "remainder", "def remainder(a, b):\n    return a % b\n")
    compiled = generate(lambda x: x.fmod(16), [torch.arange(8)])
    with pytest.raises(kl.RunError, match="a division of a negative one"):
        compiled(-torch.arange(8))
