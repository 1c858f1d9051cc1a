"""Triton takes any object with `data_ptr()` and `dtype` for a tensor, and libraries use that for odd views."""

import pytest
import torch
import triton
import triton.language as tl

import kernel_lens as kl
from comparing import Function, dynamic_shapes
from support import both_backends, check, compile_function, device_of


@triton.jit
def stepping(x, out, n, step, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i * step, mask=i < n), mask=i < n)


class Window:
    def __init__(self, held, start=0, dtype=None):
        self._held, self.dtype = held, dtype or held.dtype
        self._address = held.data_ptr() + start * self.dtype.itemsize

    def data_ptr(self):
        return self._address


class Slotted:
    __slots__ = ("dtype", "other", "tensor")

    def __init__(self, tensor):
        self.other, self.tensor, self.dtype = torch.zeros_like(tensor), tensor, tensor.dtype

    def data_ptr(self):
        return self.tensor.data_ptr()


def gather(source, like, step=1, dtype=None):
    out = torch.empty_like(like, dtype=dtype)
    stepping[(triton.cdiv(len_of(like), 32),)](source, Window(out), len_of(like), step, BLOCK=32)
    return out


def len_of(x):
    return x.shape[0]


@both_backends
def test_each_is_followed_to_its_tensor(backend):
    table = torch.arange(600.0, device=device_of(backend))
    made_before = Window(table, 3)

    def forward(x):
        y = x + 1
        backwards = gather(Window(y, len_of(x) - 1), x, -1)
        nested = gather(Window(Window(torch.cat([x, y]), 1), len_of(x) - 1), x)
        bits = gather(Window(x, dtype=torch.int32), x, dtype=torch.int32)
        return backwards, nested, bits, gather(Slotted(y), x), gather(made_before, x)

    def expected(x):
        return (x + 1).flip(0), x + 1, x.view(torch.int32), x + 1, table[3 : 3 + len(x)]

    compiled = compile_function(forward, [torch.randn(40)], backend, dynamic_shapes=dynamic_shapes([{0: "seq"}]))
    for size in (40, 1, 77):
        check(compiled, expected, [torch.randn(size)], backend)
    assert compiled.verify(Function(forward), torch.randn(40, device=device_of(backend)), across_range=False).ok


def dropping_its_tensor(x):
    window = Window(x)
    window._held = x * 2
    return gather(window, x)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (dropping_its_tensor, "Window as a pointer, and it points into no tensor that it holds"),
        (lambda x: gather(Window(x, 1, torch.uint8), x), "middle of an element of float32"),
        (lambda x: gather(x.data_ptr() + 4, x), "address as a number"),
        (lambda x: x * (x[1:].data_ptr() - (x + 1).data_ptr()), "address as a number"),
    ],
)
def test_what_cannot_be_followed_is_refused(forward, cause):
    with pytest.raises(kl.TraceError, match=rf"test_stand_ins.py:\d+ .*{cause}"):
        compile_function(forward, [torch.randn(8)])
