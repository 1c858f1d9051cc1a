"""Makes the inputs of the cases, and readies a case to be compiled."""

import functools
from typing import NamedTuple

import torch

DEVICE = "cuda"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def normal(*shape, dtype):
    """Numbers from the normal distribution."""
    return torch.randn(shape, device=DEVICE, dtype=dtype)


f16 = functools.partial(normal, dtype=torch.float16)
bf16 = functools.partial(normal, dtype=torch.bfloat16)
f32 = functools.partial(normal, dtype=torch.float32)
f64 = functools.partial(normal, dtype=torch.float64)


def below(limit, *shape, dtype=torch.int64):
    """Whole numbers from 0 to `limit` - 1."""
    return torch.randint(limit, shape, device=DEVICE, dtype=dtype)


def distinct(limit, count):
    """`count` different whole numbers from 0 to `limit` - 1."""
    return torch.randperm(limit, device=DEVICE)[:count].clone()


def steps(count, step, start=0, dtype=torch.int64):
    """`count` numbers, each `step` above the one before."""
    return torch.arange(count, device=DEVICE, dtype=dtype) * step + start


def last(images):
    """The same values, in channels-last order."""
    return images.contiguous(memory_format=_CHANNELS_LAST[images.ndim])


class Varying(NamedTuple):
    """An input whose `axis` is dynamic, up to 8 times its size in the example."""

    tensor: torch.Tensor
    axis: int


def build(case):
    """The case's function, its inputs, and the `dynamic_shapes` to compile it with."""
    torch.manual_seed(0)
    function, *given = case()
    inputs, dynamic_shapes = [], []
    for each in given:
        if isinstance(each, Varying):
            inputs.append(each.tensor)
            dynamic_shapes.append({each.axis: torch.export.Dim("size", min=2, max=8 * each.tensor.shape[each.axis])})
        else:
            inputs.append(each)
            dynamic_shapes.append(None)
    if isinstance(function, torch.nn.Module):
        first = inputs[0]
        function.to(DEVICE, first.dtype).eval().requires_grad_(False)
        if not first.is_contiguous():
            function.to(memory_format=_CHANNELS_LAST[first.ndim])
    return function, tuple(inputs), dynamic_shapes if any(dynamic_shapes) else None
