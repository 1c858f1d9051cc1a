"""`verify` finds what differs, names the launch, and lets pass what may differ."""

from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from lens_models import ROWS, TwoSteps, is_traced, scale, scale_kernel, two_steps

import kernel_lens as kl
from comparing import Function
from corpus.registry import Call
from support import both_backends, compile_function, device_of


def rows_of(result, status="agrees"):
    return {check.sizes["rows"] for check in result.checks if check.status == status}


def test_the_edges_and_every_variant_are_compared_after_load(two_steps):
    compiled = kl.load(two_steps)
    result = compiled.verify(TwoSteps())
    assert result.ok and rows_of(result) >= {1, 8, 11, 40} and len(rows_of(result)) == len(result.checks)
    for kernel in compiled.kernels:
        taken = [kernel.spec.select("sm_90", check.sizes) for check in result.checks]
        assert len(kernel.variants) > 1 and all(variant in taken for variant in kernel.variants)


@both_backends
def test_the_first_launch_that_differs_is_named(backend):
    device = device_of(backend)
    compiled = kl.compile(**two_steps(device), backends=backend)
    assert compiled.verify(TwoSteps().to(device)).ok
    for place, launch, cause in [
        ("first", 0, r"launch 0, of 'scale_kernel' at lens_models.py:\d+: it writes other values to out"),
        ("between", 1, "launch 1, of 'shift_kernel' .* the graph before it gives it other values for x"),
        ("second", 1, "launch 1, of 'shift_kernel' .* it writes other values to out"),
        ("last", None, "No launch differs"),
    ]:
        model = TwoSteps(**{place: lambda rows: 0.01 * (rows == 40)}).to(device)
        result = compiled.verify(model, check=False)
        assert [(c.sizes, c.launch) for c in result.checks if c.status != "agrees"] == [({"rows": 40}, launch)]
        with pytest.raises(kl.ValidationError, match=f"on {backend} differs from PyTorch at rows=40.*{cause}"):
            result.require()


def test_other_weights_are_an_error_by_default(two_steps):
    model = TwoSteps()
    model.linear.bias.data[3] += 0.01
    with pytest.raises(kl.ValidationError, match=r"8 of 48 values differ, and at \[\d, 3\]"):
        kl.load(two_steps).verify(model, across_range=False)


def test_sizes_that_the_module_rejects_are_skipped_and_shown(two_steps):
    result = kl.load(two_steps).verify(TwoSteps(first=lambda rows: 0 / (rows - 1)))
    assert rows_of(result, "skipped") == {1} and "ZeroDivisionError" in str(result)


def test_large_sizes_give_way_to_the_largest_that_fit(two_steps):
    result = kl.load(two_steps).verify(TwoSteps(), max_elements=6 * 33)
    assert rows_of(result, "skipped") == {40} and max(rows_of(result)) == 33


def test_comparing_nothing_is_no_success(two_steps):
    with pytest.raises(kl.ValidationError, match=r"could not be compared.*only NaN"):
        kl.load(two_steps).verify(TwoSteps(), torch.full((3, 6), torch.nan))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"model": 3}, kl.UsageError, "Expected a torch.nn.Module"),
        ({"model": torch.nn.Linear(5, 5)}, kl.UsageError, "does not run at rows=8"),
        ({"model": Function(lambda x: (x, x))}, kl.ValidationError, "Only the bundle has output"),
        ({"model": Function(lambda x: x[:1])}, kl.ValidationError, r"eager's is float32 \(1, 6\).*no launch like it"),
        ({"inputs": torch.ones(50, 6)}, kl.InputError, "outside the compiled range"),
        ({"inputs": torch.ones(5, 6).numpy()}, kl.InputError, "expected a torch tensor"),
        ({"max_elements": 0}, kl.UsageError, "max_elements=0"),
        ({"backends": []}, kl.UsageError, "needs a module and a backend"),
    ],
)
def test_a_wrong_argument_is_named(two_steps, arguments, error, cause):
    with pytest.raises(error, match=cause):
        kl.load(two_steps).verify(**{"model": TwoSteps(), "across_range": False, **arguments})


def test_generated_integers_keep_to_the_example(tmp_path):
    seen = []

    def forward(m, x, ids, places):
        if not is_traced():
            seen.append((len(x), ids.min().item(), ids.max().item(), places.tolist()))
        return scale(m.table(ids) + x[places].sum(), 2.0)

    model = Call(forward, None, table=torch.nn.Embedding(100, 6))
    example = torch.randn(8, 6), torch.arange(90, 98), torch.tensor([0, 3, 7])
    compiled = kl.compile(model, example, backends="reference", dynamic_shapes=(*ROWS, *ROWS, None))
    result = kl.load(compiled.export(tmp_path / "bundle")).verify(model)
    assert rows_of(result) >= {1, 40} and not rows_of(result, "skipped")
    assert all(90 <= low <= high <= 97 for _, low, high, _ in seen) and any(low < high for _, low, high, _ in seen)
    assert all(places == sorted(places) and places[-1] == min(rows - 1, 7) for rows, _, _, places in seen)


class Running(torch.nn.Module):
    def __init__(self, decay=0.5):
        super().__init__()
        self.decay = decay
        self.register_buffer("total", torch.ones(6))

    def forward(self, x):
        result = x + self.total
        scale(self.total, self.decay, out=self.total)
        return result


@both_backends
def test_state_is_compared_from_its_start_and_left_alone(backend):
    device = device_of(backend)
    model, x = Running().to(device), torch.zeros(2, 6, device=device)
    compiled = kl.compile(model, x, backends=backend)
    assert compiled(x).mean() == 1
    model.total.fill_(7)
    assert compiled.verify(model).ok
    assert (compiled(x).mean(), model.total.mean()) == (0.5, 7)
    with pytest.raises(kl.ValidationError, match=r"output of the second call.*launch 0"):
        compiled.verify(Running(0.25).to(device))
    with pytest.raises(kl.UsageError, match="updates 'total'"):
        compiled.verify(Function(torch.relu))


@triton.jit
def sum_into(x, total, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total + i % 4, tl.load(x + i, mask=i < n), mask=i < n)


def loosely_defined(x, factor=2.0):
    """Half of an `empty` stays unwritten, and atomics add in any order."""
    half = x.new_empty(2, x.numel())
    scale(x, factor, out=half[0])
    total = x.new_zeros(4)
    sum_into[(triton.cdiv(x.numel(), 256),)](x, total, x.numel(), BLOCK=256)
    return half + 1, total


@both_backends
def test_uninitialised_memory_and_atomics_hide_no_error_and_raise_none(backend):
    compiled = compile_function(loosely_defined, [torch.randn(4000)], backend)
    assert compiled.verify(Function(loosely_defined)).ok
    with pytest.raises(kl.ValidationError, match="launch 0"):
        compiled.verify(Function(lambda x: loosely_defined(x, 2.01)))


def deep(dtype, device, factor=1.0):
    def forward(m, x):
        for layer in m.layers:
            x = x + torch.nn.functional.gelu(layer(torch.nn.functional.layer_norm(x, (64,))))
        logits = scale(m.conv(x.t()[None])[0].t().contiguous(), factor).float()
        return logits, logits.argmax(-1)

    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(8))
    return Call(forward, None, layers=layers, conv=torch.nn.Conv1d(64, 64, 1)).to(device, dtype)


@both_backends
@pytest.mark.parametrize(("dtype", "wrong"), [(torch.bfloat16, 1.25), (torch.float16, 1.03), (torch.float32, 1.03)])
@pytest.mark.slow(keep_every=3)
def test_rounding_passes_and_a_small_error_does_not(backend, dtype, wrong):
    """The results are float32 and indices, so their own types say nothing about the rounding on the way."""
    device = device_of(backend)
    compiled = kl.compile(
        deep(dtype, device), torch.randn(24 if backend == "reference" else 300, 64).to(device, dtype), backends=backend
    )
    assert compiled.verify(deep(dtype, device)).ok
    with pytest.raises(kl.ValidationError, match=r"launch 0, .* it writes other values"):
        compiled.verify(deep(dtype, device, wrong))


def test_a_huge_value_excuses_no_other():
    def masked(x, factor=2.0):
        return scale(x, factor).masked_fill(x > 1, torch.finfo(x.dtype).min)

    with pytest.raises(kl.ValidationError):
        compile_function(masked, [torch.randn(100)]).verify(Function(lambda x: masked(x, 2.01)))


def test_a_corner_outside_the_conditions_gives_way_to_its_neighbour():
    def whole_blocks(x):
        assert x.shape[0] % 8 == 0
        return scale(x, 2.0)

    shapes = ({0: torch.export.Dim("rows", min=2, max=45)},)
    compiled = compile_function(whole_blocks, [torch.randn(16, 6)], dynamic_shapes=shapes)
    result = compiled.verify(Function(whole_blocks))
    assert rows_of(result) >= {8, 16, 40} and not rows_of(result, "skipped")


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor

    def total(self):
        return self.left + self.right


class Nested(torch.nn.Module):
    def forward(self, pair, times, *, extra):
        return {"sum": scale(pair.total(), times) - extra["a"] * extra["b"][0], "same": pair.left, "none": None}


def test_nested_arguments_keep_their_classes_and_places():
    a, b, c, d = torch.randn(4, 5)
    compiled = kl.compile(Nested(), (Pair(a, b), 3.0), kwargs={"extra": {"a": c, "b": [d]}}, backends="reference")
    assert compiled.verify(Nested(), (Pair(d, c), 3.0), kwargs={"extra": {"b": [a], "a": b}}).ok


@both_backends
def test_a_kernel_that_is_warmed_up_and_launched_directly(backend):
    def forward(x, factor=2.0):
        out = torch.empty_like(x)
        kernel = scale_kernel.warmup(x, out, x.numel(), factor, BLOCK=128, grid=(1,))
        kernel._init_handles()
        kernel[(min(kernel.n_regs, 1), 1, 1)](x, out, x.numel(), factor, 128)
        return out

    compiled = compile_function(forward, [torch.randn(100)], backend)
    assert compiled.verify(Function(forward)).ok
    with pytest.raises(kl.ValidationError, match="launch 0"):
        compiled.verify(Function(lambda x: forward(x, 3.0)))


@both_backends
def test_the_module_never_gets_an_index_out_of_range_from_made_up_inputs(backend):
    """On a GPU, that would end the CUDA context."""

    def model(x):
        return x[torch.arange(4, device=x.device) * 2] + 1

    x = torch.randn(8, device=device_of(backend))
    compiled = compile_function(model, [x], backend, dynamic_shapes=({0: torch.export.Dim("n", min=2, max=16)},))
    checks = compiled.verify(Function(model), (x,), backends=[backend]).checks
    assert {each.status for each in checks if each.sizes["n"] >= 7} == {"agrees"}
    too_short = [each.detail for each in checks if each.sizes["n"] < 7]
    assert too_short and all("gets the index" in detail for detail in too_short)


@both_backends
def test_a_size_at_which_made_up_values_would_fail_inside_an_operator_is_skipped(backend):
    def model(x, source):
        return x.masked_scatter(x == x, source)

    inputs = [torch.randn(size, device=device_of(backend)) for size in (4, 6)]
    shapes = ({0: torch.export.Dim("n", min=2, max=16)}, None)
    compiled = compile_function(model, inputs, backend, dynamic_shapes=shapes)
    checks = compiled.verify(Function(model), tuple(inputs), backends=[backend]).checks
    assert {each.status for each in checks if each.sizes["n"] <= 6} == {"agrees"}
    too_long = [each.detail for each in checks if each.sizes["n"] > 6]
    assert too_long and all("gets 6 values for" in detail for detail in too_long)
