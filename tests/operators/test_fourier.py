"""Fourier transforms in one kernel, and those that are split around it."""

import pytest
import torch

from comparing import Function, assert_matches
from generated import generate, randn
from kl_trace._generate.templates.fourier import radices_of
from support import both_backends, compile_function, device_of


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


@both_backends
@pytest.mark.slow
def test_a_large_prime_is_a_convolution(backend):
    def forward(x):
        spectrum = torch.fft.rfft(x, dim=0)
        return torch.view_as_real(spectrum), torch.fft.irfft(spectrum * 2, 37, 0), torch.fft.ifft(x.t()).real

    compiled = generate(forward, [torch.randn(37, 3)], backend)
    assert not any("sum" in kernel.name for kernel in compiled.generated_kernels)


@both_backends
def test_the_check_ignores_the_imaginary_parts_that_a_real_signal_cannot_have(backend):
    def forward(pairs):
        return torch.fft.irfft(torch.view_as_complex(pairs))

    pairs = torch.randn(2, 513 if backend == "onnx" else 9, 2)
    compiled = compile_function(forward, [pairs], backend, optimize=True)
    assert_matches(compiled(pairs.to(device_of(backend))).cpu(), forward(pairs))
    assert compiled.verify(Function(forward), (pairs.to(device_of(backend)),)).ok
