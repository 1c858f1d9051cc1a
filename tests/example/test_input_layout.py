"""A model sees its inputs laid out as the example was, or the example is refused."""

import numpy as np
import onnx
import pytest
import torch
import triton
import triton.language as tl

import kernel_lens as kl
from comparing import Function, assert_matches
from kl_core import GRAPH, HostRunner
from kl_trace import graph_for_cpu
from support import both_backends, check, compile_function, device_of


@triton.jit
def sum_channels(x, out, C: tl.constexpr):
    pixel = tl.program_id(0)
    tl.store(out + pixel, tl.sum(tl.load(x + pixel * C + tl.arange(0, C))))


@triton.jit
def add_position(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + i, mask=i < n)


def channel_sums(x):
    out = x.new_empty(x.shape[0], *x.shape[2:])
    sum_channels[(out.numel(),)](x, out, C=x.shape[1])
    return out


def numbered(x, out=None):
    """Each element plus its position in memory."""
    out = torch.empty_like(x) if out is None else out
    add_position[(1,)](x, out, x.numel(), BLOCK=128)
    return out


def channels_last(*shape, device="cpu"):
    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)


def positions_by_column(rows, columns, device="cpu"):
    return torch.arange(rows * columns, device=device).view(columns, rows).t()


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
def test_a_channels_last_kernel_gets_that_order_from_any_input(backend, optimize):
    def forward(x):
        return channel_sums(x), x * 2

    device, dims = device_of(backend), {0: torch.export.Dim("n", max=4), 3: torch.export.Dim("w", max=6)}
    compiled = compile_function(
        forward, [channels_last(1, 4, 3, 5)], backend, dynamic_shapes=(dims,), optimize=optimize
    )
    for n, w in [(1, 5), (3, 4), (4, 1)]:
        for _ in range(3):  # Later calls skip the checks, and must still tell the layouts apart.
            x = channels_last(n, 4, 3, w, device=device)
            for given in (x, x.contiguous(), x.mT.contiguous().mT, torch.cat([x, x], 2)[:, :, :3]):
                assert_matches(compiled(given), (x.sum(1), x * 2))
    assert_matches(torch.as_tensor(compiled(x.cpu().numpy())[0]), x.sum(1).cpu())
    with pytest.raises(kl.InputError, match=r"expected shape \(n, 4, 3, w\), got \(2, 5, 3, 4\)"):
        compiled(channels_last(2, 5, 3, 4, device=device))
    assert compiled.verify(Function(forward)).ok


@both_backends
@pytest.mark.parametrize("launches", [False, True])
def test_an_update_reaches_each_layout_through_run_and_bind(backend, launches):
    device = device_of(backend)
    step = positions_by_column(3, 4, device) if launches else 1

    def forward(x):
        return (numbered(x, x) if launches else x.add_(1)) * 2

    compiled = compile_function(forward, [torch.randn(4, 3).t()], backend)
    for x in (torch.randn(4, 3, device=device).t(), torch.randn(3, 4, device=device)):
        bound = compiled.bind((x,))
        for call in (bound, lambda x=x: compiled(x)) * 3:
            wanted = x.normal_() + step
            assert_matches((call(), x), (wanted * 2, wanted))
    with pytest.raises(kl.InputError, match="cannot be bound"):
        compiled.bind((torch.randn(3, 8, device=device)[:, ::2],))


def test_only_an_input_that_is_unlike_the_example_is_copied(monkeypatch):
    compiled = compile_function(channel_sums, [channels_last(2, 4, 3, 5)])
    runner, seen = compiled.runner(), []
    execute = runner._execute
    monkeypatch.setattr(runner, "_execute", lambda *args: (seen.append(args[1][0].ctypes.data), execute(*args)))
    like, unlike = channels_last(2, 4, 3, 5), torch.randn(2, 4, 3, 5)
    compiled(like), compiled.bind((like,))(), compiled(unlike)
    assert seen[:2] == [like.data_ptr()] * 2 and seen[2] != unlike.data_ptr()


@both_backends
def test_contiguous_makes_a_copy_of_a_transposed_example(backend):
    def forward(x):
        return x.contiguous().mul_(2) + x

    compiled = compile_function(forward, [torch.ones(2, 3).t()], backend)
    check(compiled, forward, [torch.randn(2, 3).t()], backend)
    assert compiled.verify(Function(forward)).ok


def test_verify_calls_the_module_on_the_layout_that_it_is_given():
    compiled = compile_function(channel_sums, [torch.randn(2, 4, 3, 5)])
    assert compiled.verify(Function(channel_sums), torch.randn(2, 4, 3, 5)).ok
    assert not compiled.verify(Function(channel_sums), channels_last(2, 4, 3, 5), check=False).ok
    assert not compiled.verify(Function(channel_sums), torch.randn(2, 4, 3, 6)[..., :5], check=False).ok


def test_verify_keeps_one_tensor_that_it_is_given_twice():
    x, module = torch.randn(3), Function(lambda q, k: q * 2 if q is k else q - k)
    compiled = kl.compile(Function(lambda q, k: q - k), (x, x + 1), backends="reference")
    assert compiled.verify(module, (x, x + 1)).ok and not compiled.verify(module, (x, x), check=False).ok


def test_a_plain_graph_still_takes_the_users_shape():
    import onnxruntime

    compiled = compile_function(lambda x: x.cumsum(1), [torch.randn(3, 3).t()])
    session = onnxruntime.InferenceSession(compiled.bundle.file(GRAPH), providers=["CPUExecutionProvider"])
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    np.testing.assert_array_equal(session.run(None, {session.get_inputs()[0].name: x})[0], x.cumsum(1))


def test_a_backend_that_knows_no_layouts_gets_the_users_shapes():
    import kl_ort
    from kernel_lens._reference.driver import attach_driver

    def forward(x):
        return numbered(x, x) * 2

    shapes = ({1: torch.export.Dim("n", min=2, max=6)},)
    bundle = compile_function(forward, [torch.randn(4, 3).t()], dynamic_shapes=shapes).bundle
    library = bundle.file(bundle.built("reference").libraries[0])
    attach_driver(library, bundle)
    runner = HostRunner(bundle, kl_ort.SessionExecutor(bundle, library, None))
    for x in (torch.randn(3, 3), torch.randn(3, 5), torch.randn(5, 3).t()):
        wanted = x + positions_by_column(*x.shape)
        assert_matches((runner.run((x,)), x), (wanted * 2, wanted))


@pytest.mark.parametrize("optimize", [False, True])
def test_an_update_of_part_of_a_permuted_input_at_any_size(optimize):
    def forward(x, y):
        x[:, 1].mul_(2)
        y.copy_(x.sum(0))
        return channel_sums(x), x

    def inputs(n):
        return channels_last(n, 4, 3, 2), torch.randn(2, 3, 4).permute(2, 1, 0)

    shapes = ({0: torch.export.Dim("n", max=5)}, None)
    compiled = compile_function(forward, inputs(2), dynamic_shapes=shapes, optimize=optimize)
    for n in (1, 5):
        x, y = inputs(n)
        wanted = x * torch.tensor([1, 2, 1, 1]).view(4, 1, 1)
        assert_matches((compiled(x, y), y), ((wanted.sum(1), wanted), wanted.sum(0)))


def test_a_difference_is_traced_to_its_stage_on_the_examples_layout():
    compiled = compile_function(lambda x: numbered(x).sin(), [torch.randn(4, 3).t()])
    (found,) = compiled.verify(Function(lambda x: numbered(x).cos()), check=False).checks
    assert (found.status, found.launch, found.stage) == ("differs", None, "optimiser")


IRREGULAR = {
    "slices": lambda x: (x[:, :3], x[:, 3:]),
    "steps": lambda x: (x[:, ::2], x[:, 1::2].clone()),
    "expanded": lambda x: (x[:1, :3].expand(4, 3), x[:, :1].expand(4, 3)),
    "twice": lambda x: (x[:, :3].clone(),) * 2,
    "overlapping": lambda x: (x.view(8, 3)[:4], x.view(8, 3)[2:6]),
}


@both_backends
@pytest.mark.parametrize("kind", IRREGULAR)
def test_a_model_that_cannot_tell_compiles_on_gaps_and_overlaps(backend, kind):
    def operators(a, b):
        return (a @ b.t()).softmax(-1), a.reshape(-1) + b.flatten(), a

    def with_kernel(a, b):
        return numbered(a.contiguous()) - b

    example = IRREGULAR[kind](torch.randn(4, 6, device=device_of(backend)))
    for forward, reference in [
        (operators, operators),
        (with_kernel, lambda a, b: a + torch.arange(12, device=a.device).view(4, 3) - b),
    ]:
        compiled = kl.compile(Function(forward), example, backends=backend)
        assert_matches(compiled(*example), reference(*example))
        assert compiled.verify(Function(forward), example).ok


@pytest.mark.parametrize(
    ("kind", "forward", "cause"),
    [
        ("slices", lambda a, b: numbered(a) + b, "kernel 'add_position' at .* would see dense memory"),
        ("expanded", lambda a, b: numbered(a) + b, "would see dense memory"),
        ("steps", lambda a, b: numbered(*[a.contiguous()] * 2) + a, "would see dense memory"),
        ("steps", lambda a, b: a.contiguous().mul_(2) + a, "does something else"),
        ("slices", lambda a, b: a.as_strided((2, 2), (3, 1)) * 2, "does something else"),
        ("expanded", lambda a, b: a + b.stride(0), "does something else"),
        ("twice", lambda a, b: a * 2 if a is b else a - b, "does something else"),
        ("twice", lambda a, b: numbered(a * 2 if a.data_ptr() == b.data_ptr() else a), "launch 0 is given other"),
        ("twice", lambda a, b: numbered(a) if a is b else a + b, "makes other launches"),
        ("slices", lambda a, b: a.view(-1) * 2, "Tracing failed"),
    ],
)
def test_a_model_that_can_tell_is_refused(kind, forward, cause):
    with pytest.raises(kl.TraceError, match=cause):
        kl.compile(Function(forward), IRREGULAR[kind](torch.randn(4, 6)), backends="reference")


def test_an_example_of_zeros_hides_no_difference():
    with pytest.raises(kl.TraceError, match="does something else"):
        kl.compile(Function(lambda q, k: q * 2 if q is k else q - k), (torch.zeros(3),) * 2, backends="reference")


def test_an_update_of_shared_memory_is_refused_at_the_call():
    def forward(a, b):
        return a.add_(1) * b

    x = torch.randn(3)
    compiled = kl.compile(Function(forward), (x, x), backends="reference")
    check(compiled, forward, [x, x + 1])
    with pytest.raises(kl.InputError, match="overlaps"):
        compiled(x, x)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16], ids=str)
def test_the_graph_for_plain_hosts_names_each_cast_once(dtype):
    """Narrow types get casts around the model's own nodes, and again around the transposes for those hosts."""

    def forward(x):
        return x.copy_(torch.where(x.float() > 0, x, x[:1])).float().cos()

    compiled = compile_function(forward, [channels_last(2, 4, 3, 5).to(dtype)], optimize=False)
    onnx.checker.check_model(graph_for_cpu(compiled.path / GRAPH))
