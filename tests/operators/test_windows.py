"""Operators on the windows of an image: unfolding, folding, and pooling over large ones."""

import pytest
import torch
import torch.nn.functional as F

from generated import generate, operators, randn
from support import both_backends

SETTINGS = {
    "overlapping": {"kernel_size": 3, "padding": 1},
    "strided": {"kernel_size": (5, 2), "stride": (2, 3), "padding": (1, 0)},
    "dilated": {"kernel_size": (2, 3), "stride": (2, 1), "dilation": (3, 2), "padding": 2},
}


@both_backends
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow(keep_every=2)
def test_unfolding_and_folding(name, backend):
    def forward(x):
        patches = F.unfold(x, **SETTINGS[name])
        return patches, F.fold(patches.sin(), x.shape[2:], **SETTINGS[name]), F.unfold(x[0], **SETTINGS[name])

    shapes = ({0: torch.export.Dim("batch", max=4), 3: torch.export.Dim("width", min=6, max=30)},)
    x, other = randn(2, 3, 7, 9, dtype=torch.float32), randn(3, 3, 7, 14, dtype=torch.float32)
    other[0, 0, 3, 3] = torch.nan
    compiled = generate(forward, [x], backend, others=[[other]], dynamic_shapes=shapes)
    assert not {"Col2Im", "Gather", "Pad"} & operators(compiled).keys()


@both_backends
def test_large_windows_that_overlap_are_pooled_one_axis_at_a_time(backend):
    def forward(x):
        greatest, places = F.max_pool2d(x, (5, 7), 1, (2, 3), return_indices=True)
        return greatest, places, F.avg_pool2d(x, 7, 1, 3, count_include_pad=False)

    x = randn(1, 2, 9, 12, dtype=torch.float32)
    x[0, 0, 1, 2], x[0, 1, 8, 11] = torch.nan, -torch.inf
    generate(forward, [x], backend)
    generate(lambda x: F.avg_pool2d(x, 7, 1, 3), [x], backend, kernels=2)


@both_backends
@pytest.mark.parametrize(("size", "step"), [(16, 4), (16, 6)])
def test_an_inverse_spectrogram_of_a_batch_takes_few_launches(size, step, backend):
    def forward(pairs):
        window = torch.hann_window(size, device=pairs.device)
        return torch.istft(torch.view_as_complex(pairs), size, step, window=window)

    def spectrogram(batch, frames):
        pairs = randn(batch, size // 2 + 1, frames, 2, dtype=torch.float32)
        pairs[:, [0, -1], :, 1] = 0  # As in the spectrum of a real signal.
        return pairs

    shapes = ({0: torch.export.Dim("batch", max=4), 2: torch.export.Dim("frames", min=4, max=40)},)
    generate(forward, [spectrogram(1, 5)], backend)
    compiled = generate(forward, [spectrogram(2, 5)], backend, others=[[spectrogram(3, 8)]], dynamic_shapes=shapes)
    assert len(compiled.generated_kernels) <= 6


@both_backends
@pytest.mark.parametrize(("dim", "size", "step"), [(0, 3, 1), (-2, 2, 3), (2, 4, 2)])
def test_overlapping_windows_are_added_along_any_axis(dim, size, step, backend):
    def forward(windows):
        return torch.ops.aten.unfold_backward(windows, (5, 7, 9), dim, size, step)

    shape = torch.empty(5, 7, 9).unfold(dim, size, step).shape
    generate(forward, [randn(*shape, dtype=torch.float32)], backend, kernels=1)
