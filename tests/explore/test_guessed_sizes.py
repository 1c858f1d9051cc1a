"""`dynamic_shapes=True` varies only what the launches allow, and says what it chose."""

import pytest
import torch
import triton
import triton.language as tl

import kernel_lens as kl
import kl_trace
from kernels import scaled
from kl_trace._verify import validate
from support import both_backends, check, compile_function


def shapes_of(function, inputs, caplog, backend="reference"):
    compiled = compile_function(function, inputs, backend, dynamic_shapes=True, dynamic_max=512)
    assert "dynamic_shapes=True chose" in caplog.text
    shapes = [
        [str(size).removeprefix("inputs_") for size in one.shape] for one in compiled.bundle.manifest.signature.inputs
    ]
    return compiled, [" ".join(shape) for shape in shapes]


@triton.jit
def add(x, y, out, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def added(x, y):
    out = torch.empty_like(x)
    add[(triton.cdiv(x.numel(), 64),)](x, y, out, x.numel())
    return out


@both_backends
def test_a_tensor_that_the_kernel_takes_to_be_alike_must_be(backend, caplog):
    compiled, shapes = shapes_of(added, [torch.randn(4, 4), torch.randn(4, 4)], caplog, backend)
    assert shapes == ["0_0 0_1", "0_0 0_1"]
    check(compiled, torch.add, [torch.randn(7, 30), torch.randn(7, 30)], backend)
    with pytest.raises(kl.InputError):
        check(compiled, lambda x, y: x, [torch.randn(7, 30), torch.randn(4, 4)], backend)


@triton.jit
def weigh(x, weight, out, step, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.program_id(0) * step + i
    tl.store(out + row, tl.load(x + row, i < n) * tl.load(weight + i, i < n), i < n)


def weighed(x, weight):
    out = torch.empty_like(x)
    weigh[(x.shape[0],)](x, weight, out, x.stride(0), x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


def test_a_width_varies_with_an_input_and_not_against_a_weight(caplog):
    x, weight = torch.randn(3, 24), torch.randn(24)
    compiled, shapes = shapes_of(weighed, [x, weight], caplog)
    assert shapes == ["0_0 0_1", "0_1"]
    check(compiled, torch.mul, [torch.randn(2, 300), torch.randn(300)])
    assert shapes_of(lambda x: weighed(x, weight), [x], caplog)[1] == ["0_0 24"]
    assert "inputs_0_1 = 24 stays fixed: kernel 'weigh'" in caplog.text


@triton.jit
def look_up(cache, table, out, step, slot_step, GROUP: tl.constexpr, HEAD: tl.constexpr):
    i = tl.arange(0, HEAD)
    slot = tl.load(table + tl.program_id(0))
    tl.store(out + tl.program_id(0) * step + i, tl.load(cache + slot * slot_step + i) * GROUP)


def looked_up(cache, table, group=1):
    out = cache.new_empty(table.shape[0], cache.shape[1])
    look_up[(table.shape[0],)](cache, table, out, out.stride(0), cache.stride(0), group, cache.shape[1])
    return out


def test_indices_vary_only_into_a_fixed_table(caplog):
    cache, table = torch.randn(9, 16), torch.tensor([8, 0, 3])
    assert shapes_of(looked_up, [cache, table], caplog)[1] == ["9 16", "3"]
    assert "takes the size as a constexpr" in caplog.text and "may be indices" in caplog.text
    compiled, shapes = shapes_of(lambda table: looked_up(cache, table), [table], caplog)
    assert shapes == ["0_0"]
    check(compiled, lambda table: cache[table], [torch.tensor([1, 2, 8, 8, 4])])


def test_a_ratio_of_head_counts_stays(caplog):
    def forward(queries, keys):
        return scaled(queries, 16 // (queries.shape[1] // keys.shape[1]))

    assert shapes_of(forward, [torch.randn(5, 8), torch.randn(3, 2)], caplog)[1] == ["0_0 8", "1_0 2"]


@triton.jit
def gram(x, out, n, BLOCK: tl.constexpr):
    rows, i = tl.arange(0, 16)[:, None], tl.arange(0, BLOCK)[None, :]
    tile = tl.load(x + (tl.program_id(0) * 16 + rows) * n + i, i < n, 0)
    tl.store(out + tl.program_id(0), tl.sum(tl.dot(tile, tl.trans(tile))))


def test_the_tile_of_a_product_does_not_grow(caplog):
    def forward(x):
        out = x.new_empty(x.shape[0])
        gram[(x.shape[0],)](x, out, x.shape[2], max(16, triton.next_power_of_2(x.shape[2])))
        return out

    assert shapes_of(forward, [torch.randn(3, 16, 24)], caplog)[1] == ["0_0 16 24"]


@triton.jit
def unmasked(x, out):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + i, -tl.load(x + i))


@pytest.mark.parametrize(("checks", "shape"), [(False, "16"), (True, "0_0")])
def test_whole_blocks_vary_only_if_the_host_checks_them(checks, shape, caplog):
    def forward(x):
        assert not checks or x.shape[0] % 8 == 0
        out = torch.empty_like(x)
        unmasked[(triton.cdiv(x.shape[0], 8),)](x, out)
        return out

    assert shapes_of(forward, [torch.randn(16)], caplog)[1] == [shape]


def test_launches_that_the_first_trace_does_not_reach_get_no_other_size(caplog):
    compiled, _ = shapes_of(lambda x: scaled(x) if x.shape[0] > 20 else x.cos(), [torch.randn(5)], caplog)
    with pytest.raises(kl.InputError):
        compiled(torch.randn(21))
    assert shapes_of(lambda x: scaled(x) if x.sum() > 0 else x.cos(), [torch.ones(5)], caplog)[1] == ["5"]


@both_backends
def test_the_check_runs_no_kernel_past_the_example(backend, monkeypatch, empty_cache):
    if backend == "reference":
        monkeypatch.setattr(
            kl_trace, "validate_bundle", lambda staged, graphs: validate.compare_graphs(staged, graphs, [backend])
        )
    compared, compare = [], validate.compare
    monkeypatch.setattr(validate, "compare", lambda *given: compared.extend(given[2].values()) or compare(*given))
    compile_function(scaled, [torch.randn(40)], backend, dynamic_shapes=True)
    assert compared[0] == 40 > compared[1] and len(compared) == 2
