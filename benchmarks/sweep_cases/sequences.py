"""Fourier transforms and recurrent layers."""

import torch
from torch import fft, nn

from sweep_cases.tensors import Varying, f16, f32


class Outputs(nn.Sequential):
    """A recurrent layer's outputs, without its last state."""

    def forward(self, x):
        return self[0](x)[0]


def hann(size):
    return torch.hann_window(size, device=f32().device)


def spectrogram(size, hop):
    return lambda x, window: torch.stft(x, size, hop, window=window, return_complex=True).abs()


def waveform(pairs, window):
    is_inner = torch.arange(513, device=pairs.device)[:, None] % 512 != 0  # A real signal's two ends are real.
    return torch.istft(torch.complex(pairs[..., 0], pairs[..., 1] * is_inner), 1024, 256, window=window)


def long_convolution(x, filters):
    return fft.irfft(fft.rfft(x, 16384) * fft.rfft(filters, 16384))[..., :8192] * 2


def complex_fft(pairs):
    return torch.view_as_real(fft.fft(torch.view_as_complex(pairs)))


def bidirectional_lstm():
    return Outputs(nn.LSTM(512, 512, batch_first=True, bidirectional=True))


CASES = {
    "recurrent_lstm": lambda: (bidirectional_lstm(), f16(16, 200, 512)),
    "fft_stft": lambda: (spectrogram(1024, 256), f32(16, 240000), hann(1024)),
    "fft_2d": lambda: (lambda x: fft.irfft2(fft.rfft2(x) * 2), f32(8, 32, 256, 256)),
    "recurrent_lstm_dynamic": lambda: (bidirectional_lstm(), Varying(f16(16, 200, 512), 1)),
    "recurrent_lstm_one_sequence": lambda: (Outputs(nn.LSTM(64, 128, 2)), f32(500, 1, 64)),
    "recurrent_gru": lambda: (Outputs(nn.GRU(256, 256)), f32(100, 64, 256)),
    "recurrent_gru_wide": lambda: (Outputs(nn.GRU(1024, 1024)), f16(50, 128, 1024)),
    "recurrent_plain": lambda: (Outputs(nn.RNN(128, 128)), f16(64, 1024, 128)),
    "fft_stft_400": lambda: (spectrogram(400, 160), f32(8, 480000), hann(400)),
    "fft_istft": lambda: (waveform, f32(8, 513, 800, 2), hann(1024)),
    "fft_convolution": lambda: (long_convolution, f32(2, 256, 8192), f32(256, 8192)),
    "fft_one_row": lambda: (complex_fft, f32(1 << 20, 2)),
    "fft_short_rows": lambda: (complex_fft, f32(65536, 64, 2)),
    "fft_prime": lambda: (complex_fft, f32(1024, 1009, 2)),
    "fft_columns": lambda: (lambda x: fft.rfft(x, dim=1).abs(), f32(32, 720, 256)),
}
