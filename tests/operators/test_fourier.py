"""Fourier transforms in one kernel, and those that are split around it."""

import pytest
import torch

from generated import generate, randn
from kl_trace._generate.templates.fourier import radices_of
from support import both_backends


def single(*shape):
    return randn(*shape, dtype=torch.float32)


def fft_of_pairs(x, dim=-1):
    return torch.view_as_real(torch.fft.fft(torch.view_as_complex(x), dim=dim, norm="ortho"))


def test_the_radices_need_the_fewest_passes_and_the_least_padding():
    found = {length: radices_of(length) for length in (1, 31, 37, 256, 400, 1024, 2048, 16384)}
    assert found == {
        **dict.fromkeys((1, 37, 16384)),
        31: (31,),
        256: (16, 16),
        400: (25, 16),
        1024: (32, 32),
        2048: (16, 16, 8),
    }


@both_backends
@pytest.mark.parametrize(("shape", "dim"), [((3, 35), 1), ((2, 48, 3), 1)])
def test_two_passes_with_idle_lanes_are_one_kernel(shape, dim, backend):
    generate(lambda x: fft_of_pairs(x, dim), [single(*shape, 2)], backend, kernels=1)


@both_backends
def test_three_passes_and_a_dynamic_number_of_lines(backend, monkeypatch):
    for module in ("_generate.templates", "_operators"):
        monkeypatch.setattr(f"kl_trace.{module}.fourier.radices_of", lambda length: (5, 3, 2))
    shapes = ({0: torch.export.Dim("lines", max=64)},)
    generate(fft_of_pairs, [single(2, 30, 2)], backend, kernels=1, others=[[single(9, 30, 2)]], dynamic_shapes=shapes)


@both_backends
def test_real_images_there_and_back(backend):
    def filtered(x):
        return torch.fft.irfft2(torch.fft.rfft2(x) * 2j, x.shape[1:])

    generate(filtered, [randn(2, 5, 6, dtype=torch.float64)], backend)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [400, 512, 1024, 2048])
def test_spectrograms(length):
    def spectrogram(x, window):
        return torch.stft(x, length, length // 4, window=window, normalized=True, return_complex=True).abs()

    generate(spectrogram, [single(7, 48_000), torch.hann_window(length)], "onnx")


@pytest.mark.gpu
def test_large_images_there_and_back():
    generate(lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2), [single(3, 5, 256, 256)], "onnx")
