"""Exported programs, and code in the form that Inductor writes."""

import pytest
import torch
import triton
from torch.library import triton_op, wrap_triton

import kernel_lens as kl
from kernels import scale
from support import both_backends, check, device_of

ROWS = ({0: torch.export.Dim("rows", min=2, max=64)},)


@triton_op("exported_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    wrap_triton(scale)[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), 3.0, BLOCK=64)
    return out


class Tripling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)

    def forward(self, x):
        return triple(self.linear(x)) + x


@both_backends
@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program(decomposed, backend):
    module, x = Tripling().to(device_of(backend)), torch.randn(5, 8, device=device_of(backend))
    program = torch.export.export(module, (x,), dynamic_shapes=ROWS)
    if decomposed:
        program = program.run_decompositions(decompose_custom_triton_ops=True)
        assert "triton_kernel_wrapper" in str(program.graph)
    compiled = kl.compile(program, (x,), backends=[backend], dynamic_shapes=ROWS)
    assert [kernel.name for kernel in compiled.kernels] == ["scale"]
    check(compiled, lambda x: module.linear(x) * 3 + x, [torch.randn(33, 8)], backend)
    assert compiled.verify(program, across_range=False).ok


GENERATED = """
import torch
from torch._inductor.select_algorithm import extern_kernels
assert_size_stride = torch._C._dynamo.guards.assert_size_stride
empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda
window = torch._C._dynamo.guards._reinterpret_tensor

def call(x):
    rows = x.size(0)
    assert_size_stride(x, (rows, 8), (8, 1))
    with torch.cuda._DeviceGuard(0):
        torch.cuda.set_device(0)
        first = empty_strided_cuda((rows, 8), (8, 1), torch.float32)
        scale[((8 * rows + 63) // 64,)](x, first, 8 * rows, 2.0, BLOCK=64)
        second = empty_strided_cuda((4, 4), (4, 1), torch.float32)
        left = window(first[:, 1:], (4, rows), (1, 8), 2)
        extern_kernels.mm(left, torch.ops.inductor._reinterpret_tensor(x, (rows, 4), (8, 1)), out=second)
    return second
"""


@both_backends
def test_generated_code_that_is_in_no_module(backend):
    exec(GENERATED, scope := {"scale": scale})
    before, x = dict(scope), torch.randn(5, 8, device=device_of(backend))
    compiled = kl.compile(scope["call"], (x,), backends=[backend], dynamic_shapes=ROWS)
    check(compiled, lambda x: 2 * x[:, 3:7].T @ x[:, :4], [torch.randn(33, 8)], backend)
    assert compiled.verify(scope["call"], across_range=False).ok and scope == before
    with pytest.raises(kl.TraceError, match="expects sizes"):
        kl.compile(scope["call"], (x.T.contiguous().T,), backends=[backend])


def test_inductors_own_launcher_is_refused():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    launcher = object.__new__(CachingAutotuner)
    with pytest.raises(kl.TraceError, match="Inductor's own autotuner"):
        kl.compile(lambda x: launcher.run(x, stream=0), torch.ones(3), backends=["reference"])
