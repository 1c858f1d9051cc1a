"""Faults that exporters of Triton kernels are known for. The patterns cover those about strides and `None`."""

import dataclasses
import threading

import pytest
import torch
import triton
import triton.language as tl

import kernel_lens as kl
from comparing import Function, assert_matches, dynamic_shapes
from corpus import patterns
from kernels import as_tensor, scale, scaled
from kl_trace._kernels import launch_group
from support import both_backends, check, compile_function, device_of


@triton.jit
def numbered(nothing, one, first, second, out):
    tl.store(out + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, first, second) * one)


def run_numbered(x):
    out = x.new_empty(2)
    numbered[(1,)](None, 1, 7, 9, out)
    return out + x


@both_backends
def test_arguments_after_a_none_and_a_one(backend):
    compiled = compile_function(run_numbered, [torch.randn(2)], backend)
    check(compiled, lambda x: x + x.new_tensor([7, 9]), [torch.randn(2)], backend)


@both_backends
def test_an_empty_grid_is_skipped(backend):
    def forward(x):
        out = torch.zeros_like(x)
        scale[(x.shape[0] // 64,)](x, out, x.shape[0], 2.0, BLOCK=64)
        return out

    compiled = compile_function(forward, [torch.randn(9)], backend, dynamic_shapes=dynamic_shapes([{0: "seq"}]))
    check(compiled, torch.zeros_like, [torch.randn(63)], backend)
    check(compiled, lambda x: x * 2, [torch.randn(128)], backend)


@both_backends
def test_a_size_of_zero_is_right_or_refused(backend):
    check(
        compile_function(lambda x: scaled(x), [torch.randn(0, 3)], backend),
        lambda x: x * 2,
        [torch.randn(0, 3)],
        backend,
    )
    compiled = compile_function(scaled, [torch.randn(9)], backend, dynamic_shapes=dynamic_shapes([{0: "seq"}]))
    with pytest.raises(kl.InputError, match=r"1\.\.512"):
        compiled.run(torch.randn(0, device=device_of(backend)), backend=backend)


@both_backends
def test_more_than_48_kb_of_shared_memory(backend):
    inputs = [torch.randn(16, 256).half(), torch.randn(256, 384).half()]
    compiled = compile_function(patterns.run_matmul, inputs, backend)
    assert min(binary.shared_bytes for binary in compiled.bundle.manifest.binaries) > 48 << 10
    check(compiled, torch.matmul, inputs, backend)


@both_backends
def test_a_float_is_passed_in_32_bits(backend):
    compiled = compile_function(lambda x: as_tensor(0.1, x, torch.float64), [torch.randn(1)], backend)
    assert compiled.run(torch.randn(1, device=device_of(backend)), backend=backend).item() == torch.tensor(0.1).item()


@pytest.mark.gpu
def test_a_view_that_starts_past_2_to_the_31_elements():
    x = torch.zeros(2**31 + 64, dtype=torch.int8, device="cuda")
    x[-64:] = torch.arange(64)
    compiled = kl.compile(Function(lambda x: scaled(x[-64:], -1)), x, backends=["onnx"])
    assert compiled.run(x).tolist() == list(range(0, -64, -1))


@both_backends
def test_an_integer_widens_past_2_to_the_31(backend):
    shapes = dynamic_shapes([{0: "batch"}])
    compiled = compile_function(
        lambda x: as_tensor(x.shape[0] * 2**29, x), [torch.randn(2)], backend, dynamic_shapes=shapes
    )
    for size in (3, 4, 8):
        assert compiled.run(torch.randn(size, device=device_of(backend)), backend=backend).item() == size * 2**29


@triton.jit
def write_both(first, second):
    tl.store(first, tl.load(first) + 1)
    tl.debug_barrier()
    tl.store(second, tl.load(second) * 10)


def run_write_both(a, b):
    write_both[(1,)](a, b)
    return a + b


@both_backends
def test_one_tensor_as_two_written_arguments(backend):
    compiled = compile_function(lambda x: run_write_both(y := x * 2, y), [torch.randn(1)], backend)
    check(compiled, lambda x: (x * 2 + 1) * 20, [torch.randn(1)], backend)
    compiled = compile_function(run_write_both, [torch.randn(4), torch.randn(4)], backend)
    with pytest.raises(kl.InputError, match="overlaps"):
        compiled.run((torch.randn(4, device=device_of(backend)),) * 2, backend=backend)


@both_backends
def test_a_new_thread_needs_no_context(backend):
    x, results = torch.randn(70, device=device_of(backend)), []
    compiled = kl.load(compile_function(scaled, [x], backend).path)
    for _ in range(4):
        thread = threading.Thread(target=lambda: results.append(compiled.run(x, backend=backend)))
        thread.start()
        thread.join()
    assert_matches(results, [x * 2] * 4)


@triton.jit
def along_z(x, out):
    tl.store(out + tl.program_id(2), tl.load(x + tl.program_id(2)))


def run_along_z(x):
    out = torch.empty_like(x)
    along_z[1, 1, x.shape[0]](x, out)
    return out


def test_grid_z_ends_at_65535(caplog):
    with pytest.raises(kl.TraceError, match=r"'along_z'.*\(1, 1, 65536\)"):
        compile_function(run_along_z, [torch.randn(65536)])
    shapes = ({0: torch.export.Dim("n", min=1, max=70_000)},)
    compiled = compile_function(run_along_z, [torch.randn(5)], dynamic_shapes=shapes)
    assert "no graph takes some sizes, such as n=65536." in caplog.text
    with pytest.raises(kl.InputError, match="65535"):
        compiled.run(torch.randn(65536), backend="reference")


def test_a_hidden_parameter_that_a_new_triton_adds_is_noticed(monkeypatch):
    real = launch_group.check_against_ptx
    added = ",\n\t.param .u64 .ptr .global .align 1 hidden\n)"
    monkeypatch.setattr(launch_group, "check_against_ptx", lambda n, p, ptx: real(n, p, ptx.replace("\n)", added, 1)))
    with pytest.raises(kl.ValidationError, match=r"'scale' takes 7 parameters"):
        compile_function(scaled, [torch.randn(5)])


def plant_swap(monkeypatch, first, second):
    real = launch_group.Variant

    def swapped(*fields):
        variant = real(*fields)
        params = list(variant.params)
        params[first], params[second] = params[second], params[first]
        return dataclasses.replace(variant, params=tuple(params))

    monkeypatch.setattr(launch_group, "Variant", swapped)


def test_a_pointer_in_the_place_of_a_scalar_is_caught_with_no_gpu(monkeypatch):
    real = launch_group.lay_out
    monkeypatch.setattr(launch_group, "lay_out", lambda *arguments: real(*arguments)[::-1])
    with pytest.raises(kl.ValidationError, match="'numbered'"):
        compile_function(run_numbered, [torch.randn(2)])


@pytest.mark.gpu
def test_two_swapped_scalars_are_caught_by_the_replay(monkeypatch):
    plant_swap(monkeypatch, 0, 1)
    with pytest.raises(kl.ValidationError, match=r"Launch 0, of kernel 'numbered'.* when the compiled model makes it"):
        compile_function(run_numbered, [torch.randn(2)], "onnx")


@pytest.mark.gpu
def test_a_cubin_never_runs_on_another_arch():
    other = "sm_75" if torch.cuda.get_device_capability() != (7, 5) else "sm_90"
    compiled = compile_function(scaled, [torch.randn(5)], "onnx", arch=other)
    with pytest.raises(kl.BundleError, match=other):
        compiled.run(torch.randn(5, device="cuda"))
