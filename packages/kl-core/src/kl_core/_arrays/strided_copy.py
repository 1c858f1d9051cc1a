"""Copies between a strided array on the GPU and a dense one."""

from __future__ import annotations

import math
import struct

from kl_core._arrays.views import View
from kl_core._cuda.copy_kernels import KernelArguments, helper_function
from kl_core._cuda.driver import cuda_call
from kl_core._errors import InputError

_MAX_AXES = 8
_THREADS = 256


def strided_copy(view: View, dense: int, stream: int, *, gather: bool) -> None:
    """Copy `view` to the dense array at the address `dense` if `gather` is set, and otherwise the other way."""
    if view.is_dense:
        if gather:
            cuda_call("cuMemcpyDtoDAsync", dense, view.address, view.nbytes, stream)
        else:
            cuda_call("cuMemcpyDtoDAsync", view.address, dense, view.nbytes, stream)
        return
    # Each thread copies `width` bytes: a whole element, or less if the elements are not aligned.
    width = math.gcd(view.itemsize, view.address, *view.strides)
    # The size and the stride of each axis, innermost first. Axes that continue each other are merged.
    axes = [(view.itemsize // width, width)]
    for size, stride in reversed(list(zip(view.shape, view.strides, strict=True))):
        inner_size, inner_stride = axes[-1]
        if inner_size == 1:
            axes[-1] = (size, stride)
        elif stride == inner_size * inner_stride:
            axes[-1] = (size * inner_size, inner_stride)
        elif size > 1:
            axes.append((size, stride))
    if len(axes) > _MAX_AXES:
        raise InputError(f"An input is strided along more than {_MAX_AXES} axes.", "Make it contiguous.")
    count = view.nbytes // width
    layout = b"".join(struct.pack("<qq", *axis) for axis in axes).ljust(16 * _MAX_AXES, b"\0")
    scalars = (view.address, dense, count, width, len(axes), int(gather))
    arguments = KernelArguments([*(struct.pack("<Q", scalar) for scalar in scalars), layout])
    function = helper_function("strided_copy", view.device or 0)
    cuda_call("cuLaunchKernel", function, -(-count // _THREADS), 1, 1, _THREADS, 1, 1, 0, stream, arguments.address, 0)
