"""Resizing and `grid_sample`, in each of the layouts that their kernel has."""

import pytest
import torch
import torch.nn.functional as F

from generated import generate, randn, source
from kl_trace._operators import resizing
from support import both_backends


def single(*shape):
    return randn(*shape, dtype=torch.float32)


@both_backends
@pytest.mark.parametrize(("channels", "kernels"), [(3, 1), (12, 2)])
def test_grid_sample_reads_many_channels_from_a_channels_last_copy(channels, kernels, backend):
    def warped(image, grid):
        return F.grid_sample(image, grid, align_corners=False).relu()

    generate(warped, [single(2, channels, 5, 7), single(2, 6, 3, 2)], backend, kernels=kernels)


@both_backends
def test_grid_sample_of_a_volume_of_dynamic_sizes(backend):
    def warped(volume, grid):
        return F.grid_sample(volume, grid, padding_mode="reflection", align_corners=True)

    shapes = ({2: torch.export.Dim("depth", min=2, max=9)}, {1: torch.export.Dim("points", min=2, max=9)})
    others = [[single(1, 2, 5, 3, 4), single(1, 7, 2, 2, 3)]]
    generate(warped, [single(1, 2, 3, 3, 4), single(1, 4, 2, 2, 3)], backend, others=others, dynamic_shapes=shapes)


@both_backends
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_resizing_up_along_one_axis_and_down_along_the_other(mode, channels_last, backend):
    def resized(x):
        return F.interpolate(x.permute(0, 3, 1, 2) if channels_last else x, size=(7, 3), mode=mode)

    generate(resized, [single(2, 3, 5, 4)], backend)


@both_backends
@pytest.mark.parametrize("unrolled", [0, 48])
def test_antialiasing_with_and_without_a_loop(unrolled, backend, monkeypatch):
    monkeypatch.setattr(resizing, "_MAX_UNROLLED", unrolled)

    def resized(x):
        return F.interpolate(x.permute(0, 3, 1, 2), size=(3, 4), mode="bilinear", antialias=True)

    generate(resized, [single(1, 5, 7, 4)], backend)


@both_backends
@pytest.mark.parametrize(("factor", "has_tables"), [(3, False), (1.5, True)])
def test_nearest_resizing_by_a_whole_factor_reads_no_table(factor, has_tables, backend):
    compiled = generate(lambda x: F.interpolate(x, scale_factor=factor), [single(1, 2, 4, 6)], backend, kernels=1)
    assert (source(compiled).count("tl.load") > 1) == has_tables


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_large_images(mode, layout):
    def forward(image, grid):
        image = image.contiguous(memory_format=layout)
        return F.interpolate(image, scale_factor=(2, 4), mode=mode), F.grid_sample(
            image, grid, mode, align_corners=False
        )

    generate(forward, [single(2, 40, 64, 64), single(2, 201, 150, 2)], "onnx")
