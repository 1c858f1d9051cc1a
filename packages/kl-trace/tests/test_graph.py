"""The graph holds nothing that the launches do not need, and its cubins are the JIT's."""

import re

import pytest
import torch
import triton
import triton.language as tl

from comparing import dynamic_shapes
from corpus import workloads
from kernels import scaled
from kl_trace._kernels.pdl import add_wait
from tracing import operators_in, write


def test_a_chain_is_only_its_launches(tmp_path):
    manifest = write(lambda x: scaled(scaled(x)), [torch.ones(4, 4)], tmp_path)
    assert operators_in(tmp_path) == {"launch": 2}
    assert [len(spec.inputs) for spec in manifest.kernels] == [1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_decoder_has_no_fill_copy_or_transpose(dynamic, tmp_path):
    shapes = dynamic_shapes([{0: "batch", 1: "seq"}]) if dynamic else None
    module, x = workloads.Decoder(1).half(), torch.randn(2, 16, 1024).half()
    write(module, [x], tmp_path, shapes, optimize=False)
    found = operators_in(tmp_path)
    assert (found.pop("launch"), found.pop("Gemm"), found.pop("Add")) == (4, 4, 1)
    assert found.keys() <= {"Reshape", *["Shape", "Concat"] * dynamic}


def test_an_update_of_an_input_needs_no_copy(tmp_path):
    manifest = write(lambda x: scaled(x, out=x), [torch.ones(4)], tmp_path)
    assert operators_in(tmp_path) == {"launch": 1}
    assert [update.in_place for update in manifest.signature.updates] == [True]


@pytest.mark.parametrize(("example", "size"), [(64, 64), (64, 80), (7, 7), (7, 32), (64, 7), (1, 1)])
def test_a_variant_assumes_what_the_jit_would(example, size, tmp_path):
    manifest = write(scaled, [torch.ones(example)], tmp_path, dynamic_shapes=dynamic_shapes([{0: "seq"}]))
    (spec,) = manifest.kernels
    aligned = {param.name: param.aligned for param in spec.select("sm_90", {"seq": size}).params}
    count = {} if size == 1 else {"n": size % 16 == 0}
    assert aligned == {"x": True, "out": True, **count, "factor": False}


@pytest.mark.parametrize(("between", "overlaps"), [(lambda x: x, True), (torch.relu, False)])
def test_only_launches_that_follow_each_other_overlap(between, overlaps, tmp_path):
    manifest = write(lambda x: scaled(between(scaled(x))), [torch.ones(4)], tmp_path, optimize=False)
    (binary,) = manifest.binaries
    assert binary.pdl == overlaps
    assert ("griddepcontrol.wait" in (tmp_path / f"kernels/{binary.digest}.ptx").read_text()) == overlaps


def test_a_load_that_may_move_above_the_wait_prevents_overlap():
    ptx = ".visible .entry k()\n{\n\t.reg .b32 %r<2>;\n\tld.global.b32 %r1, [%rd1];\n}"
    small, large = add_wait(ptx, 48 << 10), add_wait(ptx, 64 << 10)
    assert all(text.index("griddepcontrol.wait") < text.index("ld.global") for text in (small, large))
    assert "launch_dependents" in small and "launch_dependents" not in large
    assert add_wait(ptx.replace("ld.global", "ld.global.nc"), 0) is None


def test_cached_ptx_for_a_newer_ptxas_gives_the_same_cubin(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))

    def binary(folder):
        folder.mkdir()
        (spec,) = write(lambda x: scaled(scaled(x)), [torch.ones(4, 4)], folder).kernels
        return spec.variants[0].binary

    first = binary(tmp_path / "first")
    (cached,) = (tmp_path / "triton").rglob("*.ptx")
    cached.write_text(re.sub(r"\.version .*", ".version 9.99", cached.read_text()))
    assert first.pdl and binary(tmp_path / "second") == first


@triton.jit
def put_into(target, value):
    tl.store(target, value)


@triton.jit
def roles(source, either, other, counter, through_helper):
    value = tl.load(source)
    tl.store(tl.where(value > 0, either, other), value)
    tl.atomic_add(counter, 1.0)
    put_into(through_helper, value)


def test_writes_are_found_through_selects_atomics_and_helpers(tmp_path):
    def forward(*tensors):
        roles[(1,)](*tensors)
        return tensors[0] + 1

    manifest = write(forward, [torch.ones(1) for _ in range(5)], tmp_path)
    assert [update.target for update in manifest.signature.updates] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("function", "on_gpu", "on_cpu"),
    [
        (lambda x: torch.nn.functional.pad(x, (1, 2)), torch.float32, torch.int64),
        (lambda x: x.clamp(1, 5), torch.int64, torch.int32),
        (lambda x: x > x.flip(0), torch.int32, torch.uint8),
        (lambda x: x.repeat(2, 3), torch.int64, torch.bool),
    ],
)
def test_a_plain_graph_is_kept_only_for_types_that_stay_on_the_gpu(function, on_gpu, on_cpu, tmp_path):
    for dtype in (on_gpu, on_cpu):
        manifest = write(function, [torch.ones(4, 3, dtype=dtype)], tmp_path)
        assert bool(manifest.generated) == (dtype == on_cpu)


@pytest.mark.parametrize(("factor", "tables"), [(2.0, 0), (1.5, 0), (0.6, 0), (0.29, 1)])
def test_a_scaled_size_needs_a_table_only_where_rounding_matters(factor, tables, tmp_path):
    """In floats, 0.29 * 100 is less than 29."""

    def resized(x):
        return torch.nn.functional.interpolate(x, scale_factor=factor)

    write(resized, [torch.ones(1, 2, 40)], tmp_path, ({2: torch.export.Dim("n", min=8, max=512)},), optimize=False)
    assert operators_in(tmp_path)["Gather"] == 1 + tables
