"""Complex tensors inside a model, and Fourier transforms."""

import pytest
import torch

import kernel_lens as kl
from comparing import dynamic_shapes
from corpus.field import run_softsign
from generated import generate, randn
from support import both_backends, check, compile_function, device_of

SHAPES = dynamic_shapes([{0: "batch", 1: "seq"}])


def single(*shape):
    return randn(*shape, dtype=torch.float32)


def on_pairs(function):
    """The function takes and gives complex tensors."""

    def forward(x):
        results = function(torch.view_as_complex(x))
        return [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in results]

    return forward


def in_place(z):
    result = torch.zeros_like(z)
    result[..., :2] = z[..., 2:] * 2
    result[..., 2] = z.real[..., 0]
    result[0] *= z[-1].conj()
    result.imag[..., 3] = 5
    z += 1j
    return result, torch.empty_like(z.real).copy_(z.imag)


CASES = {
    "arithmetic": lambda z: (z * z.flip(-1), z * 1j - 2, 3 - z, z / z.roll(1, -1), z / 2j, 1 / z, z.real * z, z**2),
    "scaled": lambda z: (torch.add(z, z.real, alpha=2j), z * 1e25 / (z.flip(0) * 1e25), z.to(torch.complex128) - z),
    "functions": lambda z: (z.abs(), z.angle(), z.exp(), torch.exp(1j * z.real), torch.polar(z.real.abs(), z.imag)),
    "conjugates": lambda z: (
        z.conj(),
        z * z.flip(-1).conj(),
        z.mH @ z,
        z.conj().real,
        z.conj_physical(),
        z.conj().sum(1),
    ),
    "moves": lambda z: (
        torch.cat([z, z.real], -1),
        z[..., torch.tensor([3, 0], device=z.device)].mean(0),
        torch.where(z.real > 0, z, 2j),
        torch.nn.functional.pad(z, (1, 2)).cumsum(-1),
        z.mT.clone().mT.flatten(1),
    ),
    "made": lambda z: (z + torch.tensor([1j, 2, 3 - 1j, 0], device=z.device), torch.full_like(z, 2 - 1j), z.bool()),
    "in_place": in_place,
}


@both_backends
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow(keep_every=4)
def test_operators(name, backend):
    options = {"others": [[single(3, 2, 4, 2)]], "dynamic_shapes": dynamic_shapes([{0: "batch"}])}
    generate(on_pairs(CASES[name]), [single(2, 2, 4, 2)], backend, dtype=torch.float32, **options)


@both_backends
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_table_of_rotations_on_the_module(is_cached, backend):
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", None if is_cached else self.rotations("cpu"))

        def rotations(self, device):
            angles = torch.outer(torch.arange(512.0, device=device), 0.1 ** torch.arange(4.0, device=device))
            return torch.polar(torch.ones_like(angles), angles)

        def forward(self, x):
            if self.table is None:
                self.table = self.rotations(x.device)
            z = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(z * self.table[: x.shape[1]]).flatten(2).type_as(x)

    module, x = Rotary().to(device_of(backend)), randn(2, 5, 8).to(device_of(backend))
    compiled = kl.compile(module, x, backends=backend, dynamic_shapes=SHAPES)
    assert compiled.verify(module, x, across_range=False).ok
    check(compiled, module, [randn(3, 70, 8)], backend)


@both_backends
@pytest.mark.parametrize("rebinds", [False, True])
def test_a_complex_state(rebinds, backend):
    class Oscillator(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.tensor([1j, 2, 3 - 1j]))

        def forward(self, x):
            if rebinds:
                self.state = self.state * 1j + x
            else:
                self.state.mul_(1j).add_(x)
            return self.state.real * 2

    module, x = Oscillator().to(device_of(backend)), single(3).to(device_of(backend))
    compiled = kl.compile(module, x, backends=backend)
    for _ in range(3):
        check(compiled, module, [x], backend)
    assert compiled.verify(module, x).ok


@both_backends
def test_transforms_of_fixed_lengths(backend):
    """Lengths that are one sum, that split into small factors, and that have a large prime factor."""

    def transforms(z):
        inverses = torch.fft.ifft(z, norm="ortho"), torch.fft.irfft(z), torch.fft.irfft(z, 9, norm="forward")
        return torch.fft.rfft(z.real, 40), torch.fft.fft(z, 74), *inverses

    generate(on_pairs(transforms), [single(6, 2)], backend)


@both_backends
@pytest.mark.slow
def test_transforms_of_a_dynamic_length(backend):
    def transforms(z):
        there_and_back = torch.fft.irfft2(torch.fft.rfft2(z.imag) * 2j, z.shape)
        return torch.fft.fftshift(torch.fft.fft(z, dim=0), 0), there_and_back

    shapes = dynamic_shapes([{0: "seq"}])
    generate(on_pairs(transforms), [single(3, 3, 2)], backend, others=[[single(4, 3, 2)]], dynamic_shapes=shapes)


@both_backends
@pytest.mark.slow
def test_a_spectrogram_of_any_length_and_its_inverse(backend):
    def spectrum(x):
        return torch.stft(x, 8, 4, window=torch.hann_window(8, device=x.device), return_complex=True)

    def there_and_back(x):
        return torch.istft(spectrum(x) * 2, 8, 4, window=torch.hann_window(8, device=x.device))

    shapes = ({0: torch.export.Dim("samples", min=8, max=16_000)},)
    generate(lambda x: spectrum(x).abs() ** 2, [single(20)], backend, others=[[single(13)]], dynamic_shapes=shapes)
    generate(there_and_back, [single(12)], backend)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [400, 4093, 65536])
def test_long_transforms(length):
    generate(on_pairs(lambda z: (torch.fft.ifft(z), torch.fft.rfft(z.real))), [single(3, length, 2)], "onnx")


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x * 1j, "tensor of complex64 goes into or out of the model"),
        (lambda x: x * len(torch.tensor([1j]).tolist()), "tensor of complex64 goes .* to the host"),
        (lambda x: (x * 1j).tanh().real, r"test_complex_numbers.py:\d+ calls aten.tanh.default on complex numbers"),
        (lambda x: (x * 1j).conj().imag + 1, "imaginary part of a conjugated view"),
        (lambda x: (x * 1j).conj().add_(1j).real, "conjugated view"),
        (lambda x: run_softsign(x * 1j).real, "tensor of complex64 goes .* to a Triton kernel"),
    ],
)
def test_what_is_refused(forward, message):
    with pytest.raises(kl.TraceError, match=message):
        compile_function(forward, [single(3)])
