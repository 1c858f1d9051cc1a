"""What the host code of real kernel libraries does is either compiled faithfully or refused by its line."""

import functools
import math
import random

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh

import kernel_lens as kl
from comparing import Function, assert_matches, dynamic_shapes
from kernels import Accumulator, as_tensor, scale, scaled
from support import both_backends, check, compile_function, device_of

ROWS = dynamic_shapes([{0: "seq"}])
HERE = r"test_host_code\.py:\d+"


def check_rows(function, reference, backend, rows=(80, 203, 1), **options):
    compiled = compile_function(function, [torch.randn(80, 3)], backend, dynamic_shapes=ROWS, **options)
    for count in rows:
        check(compiled, reference, [torch.randn(count, 3)], backend)
    return compiled


def variants(compiled):
    return [variant for kernel in compiled.kernels for variant in kernel.variants]


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        assert x.is_cuda
        with torch.cuda.device(x.device):
            ctx.save_for_backward(scaled(x.contiguous(), 9.0))
            return scaled(x.contiguous(), 100.0 if ctx.needs_input_grad[1] or weight.requires_grad else 2.0) * weight


class Trainable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return Twice.apply(x.t(), self.weight)


@both_backends
def test_autograd_functions_export_their_inference_kernel(backend):
    module = Trainable().to(device_of(backend))
    compiled = kl.compile(module, torch.randn(5, 3, device=device_of(backend)), backends=[backend])
    check(compiled, lambda x: x.t() * 3, [torch.randn(5, 3)], backend)
    assert module.weight.requires_grad


@triton.jit
def add_into(x, out, n, BLOCK: tl.constexpr, WRONG: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + i, tl.load(x + i, mask=i < n) + WRONG, mask=i < n)


class OwnTuner(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


@both_backends
@pytest.mark.parametrize("tuner_outside", [True, False])
def test_stacked_tuners_honour_pruning_and_hooks(backend, tuner_outside):
    configs = [triton.Config({"BLOCK": size}, pre_hook=lambda args: args["out"].zero_()) for size in (16, 32, 64)]
    pruning = {"early_config_prune": lambda configs, *_, **__: configs[1:]}

    def tuned(kernel):
        return OwnTuner(kernel, kernel.arg_names, configs, ["n"], None, None, prune_configs_by=pruning)

    if tuner_outside:
        kernel = tuned(triton.heuristics({"WRONG": lambda args: int(args["BLOCK"] == 16)})(add_into))
    else:
        kernel = triton.heuristics({"WRONG": lambda args: 0})(tuned(add_into))

    def forward(x):
        out = torch.full_like(x, 5.0)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
        return out

    compiled = check_rows(forward, lambda x: x, backend)
    assert {variant.constants["BLOCK"] for variant in variants(compiled)} <= {"32", "64"}
    tunings = compiled.bundle.manifest.launches[0].tunings
    if backend == "onnx":
        assert len({tuning.key["n"] for tuning in tunings}) > 1
        assert all(tuning.latency_ms > 0 for tuning in tunings)


@pytest.mark.gpu
def test_tuning_leaves_the_example_alone():
    kernel = triton.autotune([triton.Config({"BLOCK": size, "WRONG": 0}) for size in (32, 64)], ["n"])(add_into)

    def forward(x, total):
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, total, x.numel())
        return total * 1

    inputs = torch.ones(100, device="cuda"), torch.zeros(100, device="cuda")
    compiled = kl.compile(Function(forward), inputs, backends=["onnx"])
    assert not inputs[1].any()
    check(compiled, lambda x, total: total.add_(x) * 1, inputs, "onnx")


@triton.jit
def ignores(x, out, n, factor, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    scale(x, out, n, factor, BLOCK)


def test_an_unused_constexpr_costs_no_variant():
    plain = check_rows(scaled, lambda x: x * 2, "reference")
    compiled = check_rows(lambda x: scaled(x, kernel=ignores, ROWS=x.shape[0]), lambda x: x * 2, "reference")
    assert len(variants(compiled)) == len(variants(plain))


@triton.jit
def adds(x, out, n, factor, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    scale(x, out, n, factor + ROWS, BLOCK)


@both_backends
def test_a_constexpr_with_too_many_values_becomes_an_argument(backend):
    compiled = check_rows(lambda x: scaled(x, kernel=adds, ROWS=x.shape[0]), lambda x: x * (2 + len(x)), backend)
    assert [variant.constants.get("ROWS") for variant in variants(compiled)][:2] == ["80", None]


@triton.jit
def floors(x, out, n, factor, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    scale(x, out, n, factor * (-ROWS // 7), BLOCK)


@pytest.mark.parametrize(("kernel", "dtype"), [(floors, torch.float32), (adds, torch.int8)], ids=["floor", "narrow"])
def test_too_many_variants_name_the_axis_if_an_argument_may_mean_otherwise(kernel, dtype):
    with pytest.raises(kl.TraceError, match=rf"(?s)'{kernel.__name__}'.* 512 variants.*'seq' \(now 1..512\)"):
        check_rows(lambda x: scaled(x.to(dtype), kernel=kernel, ROWS=x.shape[0]), None, "reference")


@both_backends
def test_a_size_as_a_constexpr_and_in_num_warps(backend):
    def forward(x):
        return scaled(x, kernel=adds, ROWS=x.shape[0], num_warps=1 if x.shape[0] < 4 else 2)

    shapes = ({0: torch.export.Dim("rows", min=1, max=5)},)
    compiled = compile_function(forward, [torch.randn(2, 16)], backend, dynamic_shapes=shapes)
    for rows in range(1, 6):
        check(compiled, lambda x: x * (2 + len(x)), [torch.randn(rows, 16)], backend)
    assert {variant.binary.threads for variant in variants(compiled)} == {32, 64}


@both_backends
def test_a_branch_that_changes_the_graph_keeps_both_sides(backend):
    def forward(x):
        return scaled(x) if x.shape[0] < 100 else x.cos()

    compiled = check_rows(forward, lambda x: x * 2 if len(x) < 100 else x.cos(), backend, rows=(1, 99, 100, 512))
    with pytest.raises(kl.InputError, match=HERE):
        compiled.graphs[0].run((torch.randn(100, 3, device=device_of(backend)),), backend=backend)


def test_a_branch_on_a_size_of_one_is_not_lost():
    def forward(x):
        return x + 5 if x.shape[0] == 1 else scaled(x)

    check_rows(forward, lambda x: x + 5 if len(x) == 1 else x * 2, "reference", rows=(1, 2, 80))


@functools.lru_cache
def cached_factor(rows):
    return 1.0 * rows


@pytest.mark.parametrize("factor", [len, lambda x: int(x.shape[0]), lambda x: cached_factor(x.shape[0])])
def test_code_that_fixes_a_size_is_reported(factor, caplog):
    compiled = check_rows(lambda x: scaled(x, factor(x)), lambda x: x * 80, "reference", rows=(80,))
    assert "no graph takes seq = 1..79, 81.." in caplog.text
    with pytest.raises(kl.InputError, match=HERE):
        compiled.run((torch.randn(81, 3),), backend="reference")
    assert cached_factor(80) == 80


def formulas(n):
    whole = math.ceil(n / 7), -(-n // 16), min(n, 100), max(n - 90, 2), (3 - n) % 5, (n - 1).bit_length(), n << 30
    return (*whole, triton.next_power_of_2(n)), (1 / n, n**-0.5, 1 / math.sqrt(n))


@both_backends
def test_arithmetic_on_sizes_has_pythons_meaning(backend):
    def forward(x):
        whole, fractions = formulas(x.shape[0])
        return torch.cat([as_tensor(n, x) for n in whole]), torch.cat([as_tensor(f, x, x.dtype) for f in fractions])

    def reference(x):
        return tuple(torch.tensor(part, device=x.device) for part in formulas(len(x)))

    check_rows(forward, reference, backend, rows=(80, 1, 2, 3, 129, 512))


@both_backends
def test_a_buffer_keeps_its_state_until_reset(backend):
    module, x = Accumulator().to(device_of(backend)), torch.randn(32, device=device_of(backend))
    compiled = kl.compile(module, x, backends=[backend])
    assert module.total.eq(1).all()
    for _ in range(2):
        total = torch.ones_like(x)
        for _ in range(7):
            total = total * 0.5 + x
            assert_matches(compiled.run(x, backend=backend), total * 2)
        compiled.reset_state()


TABLES = {}


class Caching(torch.nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0, device=x.device)
        if "ones" not in TABLES:
            TABLES["ones"] = torch.ones(3, device=x.device)
        return scaled(x) + self.table + TABLES["ones"]


def test_a_module_may_hold_keys_that_cannot_be_compared():
    module = Function(scaled)
    module.timings = {triton.Config({"BLOCK": 1}): 1.0}
    check(kl.compile(module, torch.randn(3), backends=["reference"]), lambda x: x * 2, [torch.randn(3)])


def test_no_fake_tensor_is_left_in_the_users_caches():
    module = Caching()
    compiled = kl.compile(module, torch.randn(4, 3), backends=["reference"])
    assert (module.table, TABLES) == (None, {})
    check(compiled, lambda x: x * 2 + torch.arange(3.0) + 1, [torch.randn(4, 3)])


@triton.jit
def odd_arguments(x, nothing, out, floor, MODE: tl.constexpr, num_warps: tl.constexpr):
    i = tl.arange(0, 4)
    v = tl.maximum(tl.load(x + i), floor)
    tl.store(out + i, v * num_warps if MODE == "times" else v)


@both_backends
def test_empty_tensors_strings_infinity_and_a_parameter_named_num_warps(backend):
    def forward(x):
        out = torch.empty_like(x)
        odd_arguments.run(x, x.new_empty(0), out, -math.inf, MODE="times", num_warps=2, grid=(1,), warmup=False)
        return out

    check(compile_function(forward, [torch.randn(4)], backend), lambda x: x * 2, [torch.randn(4)], backend)


def named_alike(offset):
    offset = tl.constexpr(offset)

    @triton.jit
    def kernel(x, out, n, factor, BLOCK: tl.constexpr):
        scale(x, out, n, factor + offset, BLOCK)

    return kernel


@both_backends
def test_two_kernels_of_one_name(backend):
    first, second = named_alike(1), named_alike(5)
    check_rows(lambda x: scaled(scaled(x, kernel=first), kernel=second), lambda x: x * 21, backend)


@triton.jit
def persistent(x, out, n, BLOCK: tl.constexpr):
    for block in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        i = block * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, -tl.load(x + i, mask=i < n), mask=i < n)


@both_backends
def test_a_warmed_up_kernel_sized_by_the_device(backend):
    def forward(x):
        out = torch.empty_like(x)
        kernel = persistent.warmup(x, out, x.numel(), BLOCK=64, num_warps=2, grid=(1,))
        kernel._init_handles()
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        kernel[min(processors * (256 // kernel.n_regs), x.shape[0]), 1, 1](x, out, x.numel(), 64)
        return out

    # The kernel that eager code warms up assumes the example's alignment, and our variants do not.
    compiled = check_rows(forward, lambda x: -x, backend)
    assert " SMs" in compiled.bundle.manifest.producer["device"]


@both_backends
def test_alignment_is_answered_from_offsets(backend):
    def forward(x):
        views = x.view(-1)[4:], x.view(-1)[1:]
        return [scaled(view, 2.0 if view.data_ptr() % 16 == 0 else 3.0) for view in views]

    compiled = compile_function(forward, [torch.randn(9, 4)], backend)
    check(compiled, lambda x: [x.view(-1)[4:] * 2, x.view(-1)[1:] * 3], [torch.randn(9, 4)], backend)


@triton.jit
def through_table(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


def stored_addresses(x):
    out = x.new_empty(1)
    through_table[(1,)](x.long(), out)
    return out


REFUSED = {
    "pointer table": (lambda x: scaled(torch.tensor([x.data_ptr()])), "address"),
    "stored addresses": (stored_addresses, "stored addresses"),
    "host seed": (lambda x: scaled(x, random.randint(0, 99)), "random number"),
    "dropout": (lambda x: torch.dropout(scaled(x), 0.5, True), "random numbers"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_line(name):
    function, cause = REFUSED[name]
    with pytest.raises(kl.TraceError, match=HERE) as refusal:
        compile_function(function, [torch.randn(8)])
    assert cause in refusal.value.cause
    assert refusal.value.remedy


@both_backends
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8(backend, dtype):
    def forward(x):
        narrow = scaled(x, 1.0, out=torch.empty_like(x, dtype=dtype))
        return narrow.float() + 1, scaled(narrow.t().contiguous(), 2.0, out=torch.empty_like(x))

    x = torch.randn(8, 8).to(dtype).float()
    check(compile_function(forward, [x], backend), lambda x: (x + 1, x.t() * 2), [-x], backend)


@both_backends
@pytest.mark.parametrize("option", [{"num_ctas": 2}, {"launch_cooperative_grid": True}, {"launch_pdl": True}], ids=str)
def test_launch_attributes(backend, option):
    check_rows(lambda x: scaled(scaled(x, **option), **option), lambda x: x * 4, backend)


@both_backends
def test_several_archs_in_one_bundle(backend):
    here = "sm_{}{}".format(*torch.cuda.get_device_capability()) if backend == "onnx" else "sm_90"
    compiled = check_rows(scaled, lambda x: x * 2, backend, arch=["sm_75", here])
    assert {variant.binary.arch for variant in variants(compiled)} == {"sm_75", here}


def test_a_branch_that_does_the_same_at_a_size_of_one_costs_nothing():
    def forward(x):
        ramp = torch.arange(3.0)[None]
        return scaled(x) + (ramp.expand(x.shape[0], -1) if x.shape[0] != 1 else ramp).cumsum(1)

    check_rows(forward, lambda x: x * 2 + torch.arange(3.0).cumsum(0), "reference")


@triton.jit
def squash(x, out, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, libdevice.pow(tanh(tl.load(x + i, mask=i < n)), factor), mask=i < n)


@both_backends
def test_libdevice(backend):
    check_rows(lambda x: scaled(x, kernel=squash), lambda x: x.tanh() ** 2, backend, rows=(80,))


@both_backends
@pytest.mark.parametrize("key", ["CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd"])
def test_an_operator_that_a_library_implements_in_python(key, backend):
    library = torch.library.Library("host_code", "FRAGMENT")
    try:
        library.define("shifted(Tensor x, SymInt by, *, float factor) -> Tensor")
        library.impl("shifted", lambda x, by, *, factor: scaled(x, factor) + by, key)
        x = torch.randn(5, 4)

        def forward(x):
            return torch.ops.host_code.shifted(x, x.shape[0], factor=3.0)

        compiled = compile_function(forward, [x], backend, dynamic_shapes=ROWS)
        assert len(compiled.kernels) == 1
        assert_matches(compiled(x[:3].to(device_of(backend))).cpu(), x[:3] * 3 + 3)
    finally:
        library._destroy()
