"""Arguments and sizes at which an operator's usual translation goes wrong, or would narrow the range."""

import math

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import dynamic_shapes
from generated import operators
from support import both_backends, check, compile_function

SHAPES = dynamic_shapes([{0: "batch", 1: "seq"}])


def integers(x):
    return (x * 9).long()


def division(x):
    large, small, seq = integers(x) * 100_000_007, integers(x).int(), x.shape[1]
    rounded = [torch.div(top, -7, rounding_mode=mode) for top in (large, small) for mode in ("floor", "trunc")]
    return *rounded, small // 3, large % seq, torch.div(small, seq, rounding_mode="trunc"), small.round()


def large_integers(x):
    """Float64 holds neither these nor the differences between the close ones. Their sums wrap around."""
    large, close = integers(x) * 250_000_000_000_000_003 + 1, integers(x) * 300_007 - 2**60
    extremes = [(y.amax(-1), y.amin((0, 2), True), y.min(), y.max(1).values, y.argmax(2)) for y in (large, close)]
    sums = large.sum(1), close.sum(), large.sum(-1, True), large.int().sum(2), large.int().sum(2, dtype=torch.int32)
    return extremes, sums, close.maximum(close.flip(-1)), close.minimum(close[0]), large.fmod(1_000_003)


def integer_powers(x):
    small, places = integers(x), torch.arange(12, device=x.device)
    fixed = small**0, small**1, small**13, small.int() ** 7, small.to(torch.int8) ** 3, small ** x.shape[1]
    return fixed, 131**places, 3 ** small.abs(), small ** small.flip(-1), small.int() ** (small.int() % 9)


def integer_products(x):
    odd = integers(x) * 200 + 1
    return odd.prod(2), odd.prod(1, True), odd.prod(), odd.int().prod(0, dtype=torch.int32), (x > -2).prod(1)


def scatters(x):
    sides = (x > 0).long()
    means = [x.scatter_reduce(2, sides, x * 2, "mean", include_self=own) for own in (True, False)]
    marked = x.bfloat16().scatter(2, sides[..., :1], 3.0)
    return *means, marked, x.scatter(2, x.argsort(-1)[..., :3], x * 2), x.scatter_add(2, sides[:, :1, :5], x)


def masked_columns(x):
    y = x.clone()
    y[:, x[0, :, 0] > 0] = 1.5
    return y


def sizes_as_indices(x):
    (batch, seq, _), y = x.shape, x * 2
    y[batch - 1, ..., None, seq % 12] = 7.0
    return y, x[:, seq - 1], x[batch // 2, :, torch.arange(2, device=x.device)], x.roll(seq // 2, 1), x.roll(-batch)


def tensors_of_sizes(x):
    batch, seq, _ = x.shape
    ends = torch.tensor([0, seq, batch * seq], dtype=torch.int32, device=x.device)
    return ends, x.new_tensor([[seq, 1], [0.5, batch]]), x / torch.tensor(seq * 0.5, device=x.device)


def nan_in_order(x):
    """Some rows have no NaN, and some have infinities. Equal keys have no set order, so only values are sorted."""
    y = torch.where(x > 1.7, math.inf, torch.where(x < -1.5, math.nan, torch.where(x < -1, -math.inf, x)))
    places = y.argmax(-1), y.argmin(-1), y.argmax(), y.half().argmin(2, keepdim=True), *y.max(2), *y.min(1)
    ranked = y.topk(3), y.topk(11), y.topk(11, largest=False), y.half().sort(-1), (y * 1e38).sort(-1, True)
    return *places, *(each.values for each in ranked), y.gather(2, y.argsort(2))


def nan_in_pools(x):
    y = (x + 1.5).sqrt().masked_fill(x > 0, -math.inf)
    values, places = F.max_pool1d(y, 3, 2, 1, return_indices=True)
    return F.max_pool2d(y[:, None], (1, 3)), F.max_pool1d(y.half(), 2), values, y.gather(2, places), y.relu()


CASES = {
    "division": division,
    "multiples": lambda x: (integers(x) // 0.7, integers(x) % 0.7, x // -0.3, x % -0.3, 5 % x, x.half() // x.shape[1]),
    "tensors_of_sizes": tensors_of_sizes,
    "literals": lambda x: (x.erfc(), F.softplus(x * 9, 2, 5), x.log().nan_to_num(1.0), x.addcdiv(x, x.exp(), value=2)),
    "tiny": lambda x: ((x * 1e-6).expm1(), x.expm1(), x.abs() ** x.shape[0]),
    "tiny_logarithms": lambda x: (
        (x * 1e-6).log1p(),
        (x.tanh() / 5).log1p(),
        x.abs().log1p(),
        (x.double() / 30).log1p(),
    ),
    "nan_in_extremes": lambda x: (x.log().amax(-1), x[..., :2].log().amin(2), x.log().max(), x.log().half().amax(1)),
    "nan_in_order": nan_in_order,
    "nan_in_pools": nan_in_pools,
    "large_integers": large_integers,
    "integer_powers": integer_powers,
    "integer_products": integer_products,
    "axes": lambda x: (torch.atan2(x * 0, x), torch.atan2(x, x * 0), x.atan2(x.flip(-1)), torch.atan2(x * 0, -x * 0)),
    "extremes": lambda x: (x.amax(), (x > 1).max(), (x > 1).amin(1), x.argmax(keepdim=True)),
    "narrow_integers": lambda x: (torch.where(x > 0, integers(x).to(torch.int8), 0), integers(x).short().amax(1)),
    "unread_bias": lambda x: torch.baddbmm(x[..., :1] * math.nan, x, x.mT, beta=0, alpha=0.5),
    "divisor": lambda x: F.avg_pool2d(x[:, None], 3, 2, 1, divisor_override=4),
    "scatters": scatters,
    "masked_columns": masked_columns,
    "sizes_as_indices": sizes_as_indices,
    "logarithms_of_sums": lambda x: (torch.logaddexp(x * 90, x - 1), (x * 90).logcumsumexp(1), (x * 90).logsumexp(2)),
    "infinite_bounds": lambda x: ((x / 0).clamp(max=50), (x / 0).clamp(min=-1), x.log().flatten(0, 1).diag()),
    "squeezes": lambda x: (x[:, -1:].squeeze(1), x.sum(-1, keepdim=True).squeeze(-1), F.max_pool1d(x, 2)),
}


@both_backends
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow(keep_every=8)
def test_at_all_sizes(name, backend):
    torch.manual_seed(0)
    compiled = compile_function(CASES[name], [torch.randn(2, 10, 12)], backend, dynamic_shapes=SHAPES)
    for batch, seq in [(3, 7), (1, 5), (4, 1)]:
        check(compiled, CASES[name], [torch.randn(batch, seq, 12)], backend)


@both_backends
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_a_sample_outside_the_image_reads_no_pixel(mode, backend):
    def forward(image, grid):
        return F.grid_sample(image, grid, mode, align_corners=False)

    image, grid = torch.randn(1, 2, 9, 9), torch.tensor([[[[3.0, 3.0], [0.9, 0.95], [0.1, 0.2], [1.05, -0.3]]]])
    image[..., 0, 0] = math.nan
    assert forward(image, grid).isfinite().all()
    check(compile_function(forward, [image.nan_to_num(), grid], backend), forward, [image, grid], backend)


@both_backends
def test_the_sampling_that_pytorch_leaves_to_cudnn(backend):
    def forward(image, grid):
        return F.grid_sample(image, grid, align_corners=True)

    inputs = [torch.randn(2, 3, 5, 7), torch.randn(2, 4, 6, 2)]
    called = torch.cudnn_grid_sampler if backend == "reference" else forward
    check(compile_function(called, inputs, backend), forward, inputs, backend)


def test_a_mean_of_many_scattered_halves_is_taken_in_float32():
    def forward(x, index):
        return x.new_zeros(2).scatter_reduce(0, index, x, "mean", include_self=False)

    inputs = [torch.tensor([3e4, 1, -3e4, *[2] * 597]).bfloat16(), torch.zeros(600, dtype=torch.int64)]
    for optimize in (False, True):
        compiled = compile_function(forward, inputs, optimize=optimize)
        check(compiled, lambda x, index: forward(x.double(), index).bfloat16(), inputs)


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
def test_float16_is_rounded_after_each_operator(optimize, backend):
    def forward(x):
        return (x * 9).int(), (x + 2048 - 2048).int()

    inputs = [torch.tensor([1.444, 0.75, 3.0]).half()]
    assert [part.tolist() for part in forward(*inputs)] == [[13, 6, 27], [2, 0, 4]]
    check(compile_function(forward, inputs, backend, optimize=optimize), forward, inputs, backend)


@pytest.mark.parametrize(
    "name", ["division", "nan_in_order", "nan_in_pools", "large_integers", "axes", "unread_bias", "divisor"]
)
def test_what_the_graph_would_get_wrong_is_refused_without_generated_kernels(name):
    with pytest.raises(
        kl.TraceError, match=r"(?s)test_operator_corners\.py:\d+ calls .*(ONNX|only a generated kernel).*optimize=False"
    ):
        compile_function(CASES[name], [torch.randn(2, 10, 12)], optimize=False)


def test_a_long_dynamic_product_of_integers_wraps_around():
    shapes = ({0: torch.export.Dim("n", max=100_000)},)
    compiled = compile_function(lambda x: x.prod(0), [torch.ones(5, dtype=torch.int64)], dynamic_shapes=shapes)
    check(compiled, lambda x: x.prod(0), [torch.arange(1, 600, 2)])


@pytest.mark.parametrize("example", [2, 10])
def test_a_shifted_slice_may_have_one_element(example):
    def steps(x):
        y = x * 2
        y[:, 1:] = x[:, :-1].clone()
        return y, x[:, 1:] - x[:, :-1]

    compiled = compile_function(steps, [torch.randn(2, example, 12)], dynamic_shapes=SHAPES)
    for batch, seq in [(3, 2), (1, 2), (2, 5)]:
        check(compiled, steps, [torch.randn(batch, seq, 12)])


@pytest.mark.parametrize("example", [5, 16])
def test_a_slice_of_a_table_may_take_all_of_it(example):
    table = torch.randn(16, 16)

    def forward(x):
        part, padded = table[: x.shape[1], : x.shape[1]], x.new_zeros(2, 16, 3)
        padded[:, : x.shape[1]] = x
        return part @ x, part.reshape(-1), (x @ x.mT).masked_fill(part > 0, 1.0), padded

    shapes = ({1: torch.export.Dim("seq", max=16)},)
    compiled = compile_function(forward, [torch.randn(2, example, 3)], dynamic_shapes=shapes)
    for seq in (1, 7, 16):
        check(compiled, forward, [torch.randn(2, seq, 3)])


def test_a_view_that_only_the_layout_of_the_example_allows():
    def forward(x):
        return x.t().view(-1) * 2

    check(compile_function(forward, [torch.randn(4, 3).t()]), forward, [torch.randn(4, 3).t()])


def test_a_translation_that_loops_is_refused():
    with pytest.raises(kl.TraceError, match=r"test_operator_corners\.py:\d+ calls aten\._embedding_bag"):
        compile_function(lambda x, i: torch.embedding_bag(x, i, i)[0], [torch.randn(4, 3), torch.arange(3)])


def test_a_copy_that_is_none_at_a_size_of_one_is_not_changed_unseen():
    def forward(x):
        y = x * 2
        return y.transpose(0, 1).contiguous().add_(1), y

    compiled = compile_function(forward, [torch.randn(2, 10, 12)], dynamic_shapes=SHAPES)
    check(compiled, forward, [torch.randn(3, 2, 12)])
    with pytest.raises(kl.KernelLensError, match=r"test_operator_corners\.py:\d+ \(it copies only at some sizes"):
        compiled.run((torch.randn(1, 5, 12),), backend="reference")
    with pytest.raises(kl.TraceError, match=r"clone\(\)"):
        compile_function(forward, [torch.randn(1, 10, 12)], dynamic_shapes=SHAPES)


def test_such_a_copy_may_change_if_only_other_parts_are_read():
    def forward(x):
        first, second = (x * 2).chunk(2, -1)
        return first.contiguous().add_(1) + second

    compiled = compile_function(forward, [torch.randn(2, 10, 12)], dynamic_shapes=SHAPES)
    check(compiled, forward, [torch.randn(1, 1, 12)])


def test_autocast_for_the_gpu_is_not_lost_on_the_cpu():
    def forward(x):
        with torch.autocast("cuda", torch.float16):
            return x @ x

    with pytest.raises(kl.TraceError, match=r"test_operator_corners\.py:\d+ turns on autocast"):
        compile_function(forward, [torch.randn(3, 3)])


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
def test_masked_scatters_and_bounded_embeddings_need_no_count_on_the_host(optimize, backend):
    def forward(table, tokens, source):
        rows = F.embedding(tokens, table, max_norm=1.5)
        return rows.masked_scatter(tokens[..., None] == 2, source)

    def inputs(*tokens):
        return [torch.randn(5, 4), torch.tensor([tokens]), torch.randn(3, 4)]

    shapes = (None, {1: torch.export.Dim("seq", max=9)}, None)
    compiled = compile_function(forward, inputs(2, 0, 2, 4), backend, optimize=optimize, dynamic_shapes=shapes)
    assert operators(compiled).keys().isdisjoint({"NonZero", "Unique"})
    for tokens in [(1, 1), (2, 3, 2, 3, 2), (4, 2, 0)]:
        check(compiled, forward, inputs(*tokens), backend)
    if optimize and backend == "reference":
        with pytest.raises(kl.RunError, match="out of range"):
            compiled.run(tuple(inputs(2, 2, 2, 2)))


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
def test_masks_are_added_and_sorted(optimize, backend):
    def function(x):
        mask = x > 0
        ordered, order = mask.sort(0, descending=True)
        sums = [torch.add(x > 1, mask, alpha=alpha) for alpha in (False, True)]
        return sums, ordered, mask.gather(0, order)

    compiled = compile_function(function, [torch.randn(6, 5)], backend, optimize=optimize)
    check(compiled, function, [torch.randn(6, 5)], backend)


@both_backends
def test_a_type_that_onnx_does_not_define_an_operator_for_is_generated_or_refused(backend):
    x = torch.arange(250, 256, dtype=torch.uint8)
    check(compile_function(torch.neg, [x], backend), torch.neg, [x], backend)
    with pytest.raises(kl.TraceError, match="needs Neg on uint8, which ONNX does not define"):
        compile_function(torch.neg, [x], backend, optimize=False)


@both_backends
def test_scaled_sizes_and_single_results_in_a_plain_graph(backend):
    def function(x):
        return [F.interpolate(x, scale_factor=by) for by in (2.0, 0.6, 0.29)], torch.linalg.norm(x, keepdim=True)

    shapes = ({2: torch.export.Dim("n", min=8, max=512)},)
    compiled = compile_function(function, [torch.randn(1, 2, 40)], backend, dynamic_shapes=shapes, optimize=False)
    for length in (8, 100, 333):
        check(compiled, function, [torch.randn(1, 2, length)], backend)


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
def test_nearest_resizing_picks_eagers_pixels_at_every_size(optimize, backend):
    def function(x):
        rows = [F.interpolate(x[0], scale_factor=1.1, mode=mode) for mode in ("nearest", "nearest-exact")]
        return rows, F.interpolate(x, scale_factor=(1.1, 0.6))  # The first axis keeps its size.

    shapes = ({3: torch.export.Dim("width", min=8, max=128)},)
    compiled = compile_function(function, [torch.randn(1, 2, 6, 40)], backend, dynamic_shapes=shapes, optimize=optimize)
    for width in (14, 17, 31, 100):
        check(compiled, function, [torch.randn(1, 2, 6, width)], backend)


@both_backends
@pytest.mark.parametrize("optimize", ["auto", True])
def test_results_whose_sizes_pytorch_clamps_or_merges(optimize, backend):
    def function(x):
        return F.unfold(x, 3), torch.diagonal_copy(x, -2, 2, 3), x.var(), torch.std_mean(x)

    shapes = ({2: torch.export.Dim("height", min=3, max=24), 3: torch.export.Dim("width", min=3, max=24)},)
    compiled = compile_function(function, [torch.randn(2, 1, 5, 6)], backend, dynamic_shapes=shapes, optimize=optimize)
    for sizes in ((5, 6), (9, 4), (4, 4), (4, 24)):
        check(compiled, function, [torch.randn(2, 1, *sizes)], backend)
