"""What tests need to give a function its inputs and to compare its results. It needs only torch."""

import torch
from torch.utils._pytree import tree_leaves

RANGES = {"batch": (1, 8), "seq": (1, 512), "tokens": (1, 4096), "offsets": (2, 9)}
# A few roundings of each type, relative to an element or to the typical one, whichever is larger.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def dynamic_shapes(axes):
    dims = {name: torch.export.Dim(name, min=low, max=high) for name, (low, high) in RANGES.items()}
    return tuple({axis: dims[name] for axis, name in each.items()} for each in axes)


def clones(tensors):
    return tuple(tensor.clone() for tensor in tensors)


def parts(tensor):
    """Measuring a difference takes many times the tensor's memory."""
    return tensor.flatten().split(1 << 24) if tensor.numel() > 1 << 24 else [tensor]


def typical_magnitude(tensor):
    """The size of the terms that an element near 0 may be the sum of. A few large elements do not raise it.

    It is four times the median magnitude (2.7 standard deviations of a normal distribution), and at most the maximum.
    """
    magnitudes = tensor[tensor.isfinite() & (tensor != 0)].abs()
    if not magnitudes.numel():
        return 0
    return min(4 * magnitudes.median().item(), magnitudes.max().item())


def assert_each_element_is_close(found, wanted, tolerance):
    assert found.dtype == wanted.dtype
    assert found.device == wanted.device
    found, wanted = found.double(), wanted.double()
    scale = wanted.nan_to_num(0, 0, 0).abs().clamp(min=typical_magnitude(wanted))
    close = ((found - wanted).abs() <= tolerance * scale) | (found == wanted) | (found.isnan() & wanted.isnan())
    found, wanted = found[~close], wanted[~close]
    assert close.all(), f"{len(found)} of {close.numel()} differ: {found[:4].tolist()} for {wanted[:4].tolist()}"


def assert_matches(actual, expected, dtype=None):
    """`dtype` is the narrowest type on the way to the result, if that is not the result's own."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        if ours.dtype == theirs.dtype and ours.element_size() > 1 and torch.equal(ours, theirs):
            continue
        assert ours.shape == theirs.shape
        tolerance = TOLERANCES.get(dtype or theirs.dtype, 0) if theirs.is_floating_point() else 0
        for found, wanted in zip(parts(ours), parts(theirs), strict=True):
            if tolerance:
                assert_each_element_is_close(found, wanted, tolerance)
            else:
                torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)
