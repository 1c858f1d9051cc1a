"""The check at compile time fails only for a fault, says what it leaves out, and costs about what the example does."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from lens_models import is_traced, scale, shift
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as imported_attention

import kernel_lens as kl
import kl_trace
from comparing import Function
from kernel_lens import _build
from kl_trace import Inputs
from kl_trace._eager.modes import Disturbed
from kl_trace._eager.module import Eager
from kl_trace._verify import validate
from kl_trace._verify.ceiling import typical
from kl_trace._verify.expected import Expected
from support import both_backends, check, compile_function, device_of

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


@pytest.fixture
def checked(backend, monkeypatch, empty_cache):
    """With no GPU, `compile` makes its comparison on the reference backend."""
    if backend == "reference":
        monkeypatch.setattr(
            kl_trace, "validate_bundle", lambda staged, graphs: validate.compare_graphs(staged, graphs, [backend])
        )


@pytest.fixture
def override(backend):
    """Replaces the kernel of one of PyTorch's operators, on the backend's device."""
    library = torch.library.Library("aten", "IMPL")
    yield lambda name, kernel: library.impl(name, kernel, device_of(backend).upper(), allow_override=True)
    library._destroy()


def sample(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


# Queries that see no key.


@pytest.fixture
def careless_attention(backend, override):
    """The CPU's kernel ignores the mask of a query that sees nothing, as cuDNN's does on a GPU."""

    def attend(q, k, v, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
        mask = attn_mask.masked_fill((attn_mask < -1e3).all(-1, keepdim=True), 0)
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5 + mask
        return (scores.softmax(-1) @ v.float()).to(q.dtype), scores.logsumexp(-1)

    if backend == "reference":
        override("_scaled_dot_product_flash_attention_for_cpu", attend)


def left_padded(hidden, dtype):
    mask = torch.ones(2, 1, 16, 16, dtype=torch.bool).tril()
    mask[0, ..., :10] = False
    return mask if hidden is None else torch.zeros(mask.shape, dtype=dtype).masked_fill(~mask, hidden)


def two_layers(attention, change=lambda x: x):
    def forward(x, mask):
        for _ in range(2):
            x = x + attention(x.roll(1, -1), x, x.cos(), mask)
        return change(scale(x.contiguous(), 2.0)), x.mean(2)

    return forward


@both_backends
@pytest.mark.parametrize(
    ("attention", "hidden", "dtype"),
    [
        (lambda *operands: F.scaled_dot_product_attention(*operands), None, torch.bfloat16),
        (imported_attention, -torch.inf, torch.float32),
        (functools.partial(imported_attention, scale=None), torch.finfo(torch.bfloat16).min, torch.bfloat16),
        (imported_attention, torch.finfo(torch.float16).min, torch.float16),
    ],
)
def test_left_padding_passes_and_hides_no_fault(backend, checked, careless_attention, attention, hidden, dtype):
    inputs = [sample(2, 2, 16, 32).to(dtype), left_padded(hidden, dtype)]
    compiled = compile_function(two_layers(attention), inputs, backend)
    inputs = tuple(tensor.to(device_of(backend)) for tensor in inputs)
    for row in (3, 12):  # One of the padding, and one that sees keys.
        factors = torch.ones(2, 1, 16, 1).to(inputs[0])
        factors[0, 0, row] = -1
        wrong = Function(two_layers(attention, factors.mul))
        with pytest.raises(kl.ValidationError, match=rf"In output\[0\].* at \[0, \d, {row},"):
            compiled.verify(wrong, inputs)


@both_backends
def test_left_padding_passes_in_pytorchs_own_layer(backend, checked, careless_attention):
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(64, 2).to(device_of(backend), torch.bfloat16).eval()
    hidden = ~left_padded(None, None).repeat_interleave(2, 0)[:, 0]
    compiled = compile_function(
        lambda x, mask: layer(x, x, x, attn_mask=mask, need_weights=False)[0],
        [sample(16, 2, 64).bfloat16(), hidden],
        backend,
    )
    result = compiled(sample(16, 2, 64).to(device_of(backend), torch.bfloat16), hidden.to(device_of(backend)))
    assert not result[:10, 0].any() and result[10:, 0].any(-1).all()


# Offsets of packed sequences.


@triton.jit
def center_sequences(x, offsets, out):
    start, stop = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    places = start + tl.arange(0, 128)
    values = tl.load(x + places, places < stop, 0.0)
    tl.store(out + places, values - tl.sum(values) / (stop - start), places < stop)


def packed(seen):
    def forward(x, offsets):
        if not is_traced():
            seen.append((len(x), offsets.tolist()))
        out = torch.empty_like(x)
        center_sequences[(offsets.shape[0] - 1,)](x, offsets, out)
        return out.cumsum(0)

    return Function(forward)


@both_backends
def test_made_up_offsets_cut_all_tokens_into_sequences(backend, checked):
    seen, device = [], device_of(backend)
    example = sample(40).to(device), torch.tensor([0, 13, 40], dtype=torch.int32, device=device)
    shapes = {0: Dim("tokens", min=8, max=100)}, {0: Dim("offsets", min=2, max=9)}
    compiled = kl.compile(packed(seen), example, backends=backend, dynamic_shapes=shapes)
    assert (51, [0, 9, 17, 34, 51]) in seen
    for inputs in (example, None):
        assert all(one.status == "agrees" for one in kl.load(compiled.path).verify(packed(seen), inputs).checks)
    assert {8, 100} <= {tokens for tokens, _ in seen}
    for tokens, offsets in seen:
        assert (offsets[0], offsets[-1]) == (0, tokens) and offsets == sorted(set(offsets))


def test_positions_do_not_grow_with_an_axis_of_their_length():
    example = sample(7), torch.arange(8)
    compiled = compile_function(lambda x, at: (x + 1, at + 1), example, dynamic_shapes=({0: Dim("n", max=99)}, None))
    inputs = Inputs(compiled.bundle.manifest, torch.device("cpu"), example)
    assert inputs.at({"n": 99})[1].tolist() == list(range(8))


def test_the_lengths_of_full_sequences_shrink_with_their_axis():
    example = sample(2, 40), torch.tensor([40, 40])
    shapes = ({1: Dim("n", max=99)}, None)
    compiled = compile_function(lambda x, lengths: x.sum(1) / lengths, example, dynamic_shapes=shapes)
    for given in (example, None):
        inputs = Inputs(compiled.bundle.manifest, torch.device("cpu"), given)
        assert [inputs.at({"n": length})[1].tolist() for length in (3, 99)] == [[3, 3], [40, 40]]


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def note_block(out, BLOCK: tl.constexpr):
    tl.store(out, BLOCK)


def test_after_a_read_on_the_host_the_module_runs_with_the_bundles_config(monkeypatch):
    """A config decides the order of a kernel's sums. This kernel shows its config outright."""

    def forward(x):
        out = x[x > 0] * 2
        note_block[(1,)](out)
        return out

    compiled = compile_function(forward, [torch.ones(5)])
    monkeypatch.setattr(note_block, "best_config", note_block.configs[1], raising=False)
    assert compiled(torch.ones(5))[0] == 16 and compiled.verify(Function(forward), torch.ones(5)).ok


# Elements that are given several values.


def assigned(x, index, values):
    x = x.clone()
    x[:, index - 8] = values
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize(
    "write",
    [
        assigned,
        lambda x, index, values: x.index_copy(-1, index, values),
        lambda x, index, values: x.clone().scatter_(1, index.expand(2, -1), F.pad(values, (0, 1))),
        lambda x, index, values: x.put(torch.stack([index, index - 8]), values),
        lambda x, index, values: F.max_unpool1d(values.float(), index.repeat(2, 1), 2, output_size=(8,)),
    ],
)
def test_either_of_two_writes_may_stay_and_no_other_element_may_differ(write, dtype):
    x, index, values = (
        (9 * sample(2, 8)).to(dtype),
        torch.tensor([1, 5, 1, 3]),
        torch.arange(10, 18).view(2, 4).to(dtype),
    )

    def run(disturbance):
        with Disturbed(disturbance, []) if disturbance else contextlib.nullcontext():
            return {"written": write(x, index, values) * 2}

    expected, other_order = Expected(run), write(x, index.flip(0), values.flip(1)) * 2
    assert not torch.equal(other_order, expected.values["written"])
    assert expected.difference("written", other_order) is None and not expected.is_past_ceiling("written", other_order)
    other_order[1, 5] += 1
    assert "1 of 16 values differ" in expected.difference("written", other_order)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_steady", [True, False])
def test_equal_rows_that_drift_and_share_a_slot_are_still_compared(dtype, is_steady):
    cache, row, calls = sample(6, 64).to(dtype), sample(1, 64).to(dtype) / 3, itertools.count()

    def attend(rows):
        keys = cache.index_copy(0, torch.zeros(4, dtype=torch.int64), rows)
        return (rows @ keys.T).softmax(-1) @ keys

    def run(disturbance):
        seed = 0 if is_steady else next(calls)
        drifts = torch.rand(4, 64, generator=torch.Generator().manual_seed(seed)) < 0.2
        rows = torch.where(drifts, row * (1 + 2 * torch.finfo(dtype).eps), row)
        with Disturbed(disturbance, []) if disturbance else contextlib.nullcontext():
            return {"output": attend(rows.clone())}

    expected, right = Expected(run), attend(row.repeat(4, 1))
    assert "values differ" in expected.difference("output", -right)
    assert expected.unrepeatable is None and expected.difference("output", right) is None


@both_backends
def test_indices_that_repeat_at_a_made_up_size_pass(backend, checked):
    def forward(x, index):
        return assigned(x, index, torch.arange(1, index.shape[0] + 1, device=x.device).to(x.dtype))

    inputs = [sample(3, 8), torch.tensor([4, 1, 6, 0])]
    compiled = compile_function(forward, inputs, backend, dynamic_shapes=(None, {0: Dim("n", max=64)}), optimize=True)
    backwards = Function(lambda x, index: assigned(x, index.flip(0), torch.arange(len(index), 0, -1).to(x)))
    assert compiled.verify(backwards, tuple(tensor.to(device_of(backend)) for tensor in inputs)).ok


# Large tensors of which a call computes little.


def test_a_row_among_many_zeros_is_judged_by_all_its_values():
    """An even sample of this cache has two of the row's values: the only ones far off, or the only right ones."""
    row = 1000

    def cache(values):
        whole = torch.zeros(1 << 15, 64, dtype=torch.bfloat16)
        whole[row] = values
        return whole

    exact = sample(64)

    def run(disturbance):
        return {"cache": cache(exact + 2 * disturbance.sign * exact.sign() if disturbance else exact)}

    expected, sampled = Expected(run), (torch.arange(64) + 64 * row) % 33 == 0
    for values, is_right in ((exact * (1 - 0.9 * sampled), True), (exact * (0.1 + 0.9 * sampled), False)):
        assert expected.difference("cache", cache(values)) is None
        assert expected.is_past_ceiling("cache", cache(values)) != is_right


@pytest.mark.parametrize(("error", "is_right"), [(0, True), (1, False)])
def test_a_sensitive_row_is_not_held_to_the_calm_of_the_rows_around_it(error, is_right):
    """The bundle's row is as noisy as the module's are. Judged by the whole cache's noise, some values would fail."""
    generator = torch.Generator().manual_seed(0)
    exact = sample(160, 4096).bfloat16()

    def noisy(rounding):
        cache = exact * (1 + rounding)
        cache[96] += torch.randn(4096, generator=generator) / 16
        return cache

    expected = Expected(lambda how: {"cache": noisy(how.sign / 128) if how and how.sign else exact})
    ours = noisy(0)
    ours[96, :64] += error
    assert (expected.difference("cache", ours) is None) == is_right


def test_the_typical_magnitude_is_found_among_many_zeros():
    cache = torch.zeros(1 << 22, dtype=torch.float8_e4m3fn)
    cache[1:9] = torch.full((8,), 3.0)
    assert typical(cache) == 3


class Cached(torch.nn.Module):
    def __init__(self, shifted=0, also=None):
        super().__init__()
        self.shifted, self.also = shifted, also
        self.register_buffer("cache", torch.zeros(4096, 64))

    def write(self, x, row):
        self.cache.index_copy_(0, row + self.shifted, scale(x, 2.0))
        if self.also is not None:
            self.cache[self.also, 0] = 1

    def read(self, row):
        return self.cache[row]


@both_backends
def test_only_the_changed_part_of_a_state_is_held_and_no_stray_write_escapes(backend, checked, monkeypatch):
    device, sizes, values = device_of(backend), [], Eager.values

    def noting_sizes(*arguments, **options):
        found = values(*arguments, **options)
        sizes.extend(value.numel() for value in found.values())
        return found

    def compiled(module):
        row = torch.tensor([7], device=device)
        methods = {"write": kl.Method((sample(1, 64).to(device), row)), "read": kl.Method((row,))}
        return kl.compile(module.to(device), methods=methods, backends=backend)

    monkeypatch.setattr(Eager, "values", noting_sizes)
    plain, stray = compiled(Cached()), compiled(Cached(also=4000))
    assert 64 <= max(sizes) <= 128
    for bundle, module in ((plain, Cached(shifted=1)), (plain, Cached(also=4000)), (stray, Cached())):
        with pytest.raises(kl.ValidationError, match="In the state 'cache'"):
            bundle.verify(module.to(device))


@pytest.mark.gpu
def test_a_deep_language_model_with_a_large_cache_passes(caplog):
    """A step writes one of the cache's 65,536 rows."""
    pytest.importorskip("transformers")
    from corpus.language_models import llama

    model = llama(
        num_hidden_layers=12, hidden_size=256, head_dim=64, initializer_range=0.06, max_position_embeddings=1024
    )
    model.to("cuda", torch.bfloat16).eval()
    kl.compile_causal_lm(model, max_batch=64, max_length=1024, backends="onnx")
    assert "not compared" not in caplog.text


# Launches that are not the user's.


@triton.jit
def outer_product(a, b, out, N: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, N)
    tl.store(out + row * N + columns, tl.load(a + row) * tl.load(b + columns))


@pytest.fixture
def launching_bmm(override):
    """From 2.13, PyTorch itself answers such a product with a Triton launch."""

    def bmm(a, b):
        out = a.new_empty(1, 8, 8)
        outer_product[(8,)](a, b, out, 8)
        return out

    override("bmm", bmm)


def after_a_product(amount):
    return lambda a, b: shift(scale(torch.bmm(scale(a, 1.0), b).cos(), 2.0), amount)


@both_backends
def test_a_launch_inside_an_operator_does_not_shift_the_users(backend, checked, launching_bmm, caplog):
    inputs = [sample(1, 8, 1), sample(1, 1, 8)]
    compiled = compile_function(after_a_product(1.0), inputs, backend, optimize=False)
    assert "not compared" not in caplog.text
    with pytest.raises(kl.ValidationError, match=r"launch 2, of 'shift_kernel'.* it writes other values"):
        compiled.verify(Function(after_a_product(1.5)))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["onnx"])
def test_the_launches_after_one_inside_an_operator_are_replayed(backend, launching_bmm, monkeypatch):
    from kl_trace._kernels.launcher import Launcher

    replayed, prepare = [], Launcher.prepare
    monkeypatch.setattr(Launcher, "prepare", lambda *given: replayed.append(given[1].binary.entry) or prepare(*given))
    compile_function(after_a_product(1.0), [sample(1, 8, 1), sample(1, 1, 8)], backend, optimize=False)
    assert replayed == ["scale_kernel", "scale_kernel", "shift_kernel"]


@pytest.mark.gpu
def test_a_launch_that_is_not_replayed_is_reported(caplog):
    def forward(x):
        return scale(x + 1 if is_traced() else shift(x, 1.0), 2.0) + (scale(x, 3.0) if is_traced() else x * 3)

    compile_function(forward, [sample(50)], "onnx")
    assert "1 of 2 launches were not compared with Triton's own, such as that of 'scale_kernel'" in caplog.text


@pytest.mark.gpu
def test_launches_after_a_read_on_the_host_are_replayed_or_reported(caplog, monkeypatch):
    from kl_trace._kernels.launcher import Launcher

    replayed, prepare = [], Launcher.prepare
    monkeypatch.setattr(Launcher, "prepare", lambda *given: replayed.append(given[1].binary.entry) or prepare(*given))
    compile_function(lambda x: scale(x, 2.0) if x.sum() > 0 else shift(x, 1.0).cos(), [torch.ones(50)], "onnx")
    assert "scale_kernel" in replayed and "shift_kernel" not in replayed
    assert "were not compared with PyTorch, since the example's values do not lead there" in caplog.text


# Graphs for sizes far above the example's.


def branching_at(size):
    return lambda x: scale(x, 2.0) if x.shape[0] < size else scale(x, 3.0).cos()


def test_a_graph_for_giant_sizes_is_made_without_giant_tensors(monkeypatch):
    largest, build = [], _build._build_graph

    def noting_size(traced, *arguments, **options):
        largest.append(traced.example.tensors[0].numel())
        return build(traced, *arguments, **options)

    monkeypatch.setattr(_build, "_build_graph", noting_size)
    shapes = ({0: Dim("n", min=2, max=1 << 27)},)
    compiled = compile_function(branching_at(1 << 26), [sample(8)], dynamic_shapes=shapes)
    assert len(compiled.graphs) == 2 and largest == [8, 8]


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "is_compared"), [(1 << 12, True), (1 << 29, False)])
def test_another_graph_is_compared_unless_its_sizes_are_far_above_the_examples(size, is_compared, caplog):
    torch.cuda.reset_peak_memory_stats()
    before, shapes = torch.cuda.memory_allocated(), ({0: Dim("n", min=2, max=1 << 30)},)
    compiled = compile_function(branching_at(size), [sample(8)], "onnx", dynamic_shapes=shapes)
    assert len(compiled.graphs) == 2 and torch.cuda.max_memory_allocated() - before < 1 << 29
    assert ("far above the example's" not in caplog.text) == is_compared


@pytest.mark.gpu
def test_small_images_are_compiled_in_little_memory():
    """PyTorch picks a convolution's kernel by whether its tensors have 2**31 elements."""
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 16, 3, groups=16)
    net, shapes = torch.nn.Sequential(*layers).cuda(), ({0: Dim("n"), 2: Dim("h", min=8), 3: Dim("w", min=8)},)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled = compile_function(
        lambda x: scale(net(x).contiguous(), 1.0), [sample(2, 3, 20, 24)], "onnx", dynamic_shapes=shapes
    )
    assert torch.cuda.max_memory_allocated() - before < 1 << 30
    check(compiled, net, [sample(3, 3, 41, 17)], "onnx", torch.float16)
