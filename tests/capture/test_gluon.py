"""Kernels in Gluon, which is Triton with explicit layouts."""

import pytest
import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

import kernel_lens as kl
from support import check, compile_function

ROWS = ({0: torch.export.Dim("rows", max=500)},)
# Triton 3.9 has other names for these than 3.6.
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store_tile = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def add_one(x, out, count, BLOCK: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    places = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout=layout)
    gl.store(out + places, gl.load(x + places, mask=places < count) + 1, mask=places < count)


@gluon.jit
def double_by_tma(source, target):
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    tile = gl.allocate_shared_memory(source.dtype, source.block_type.shape, source.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    row = gl.program_id(0) * source.block_type.shape[0]
    mbarrier.init(arrived, count=1)
    mbarrier.expect(arrived, source.block_type.nbytes)
    load_tile(source, [row, 0], arrived, tile)
    mbarrier.wait(arrived, phase=0)
    mbarrier.invalidate(arrived)
    tile.store(tile.load(layout) * 2)
    fence_async_shared()
    store_tile(target, [row, 0], tile)
    tma.store_wait(0)


def forward(x):
    raised, doubled = torch.empty_like(x), torch.empty_like(x)
    add_one[(triton.cdiv(x.numel(), 256),)](x, raised, x.numel(), BLOCK=256)
    layout = gl.NVMMASharedLayout.get_default_for([32, 64], gl.float32)
    descriptors = (TensorDescriptor.from_tensor(tensor, [32, 64], layout) for tensor in (raised, doubled))
    double_by_tma[(triton.cdiv(x.shape[0], 32),)](*descriptors)
    return doubled.sin()


def test_they_compile_with_no_gpu_and_write_only_their_results():
    x = torch.randn(70, 64)
    compiled = compile_function(forward, [x], dynamic_shapes=ROWS)
    written = [(kernel.name, len(kernel.spec.outputs)) for kernel in compiled.kernels]
    assert written == [("add_one", 1), ("double_by_tma", 1)]
    with pytest.raises(kl.RunError, match="'add_one' is a Gluon kernel"):
        compiled(x)


@pytest.mark.gpu
def test_they_run_at_any_size():
    compiled = compile_function(forward, [torch.randn(70, 64)], "onnx", dynamic_shapes=ROWS)
    for rows in (70, 1, 333):
        check(compiled, lambda x: (2 * (x + 1)).sin(), [torch.randn(rows, 64)], "onnx")


@pytest.mark.gpu
def test_they_run_at_a_fixed_size():
    inputs = [torch.randn(70, 64)]
    check(compile_function(forward, inputs, "onnx"), lambda x: (2 * (x + 1)).sin(), inputs, "onnx")
