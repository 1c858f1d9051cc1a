"""Checksums of tensors, which are computed on the tensors' own devices."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from kl_trace._example.layout import span
from kl_trace._interpreter.memory import bytes_of

_WORD_BYTES = 8
# It is odd, so that flipping the top bit of each word in a row changes the row's sum.
_ROW_WORDS = 1021


def checksums(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """A checksum of each tensor's memory. All are queued on the current stream, and then waited for."""
    queued = list(map(_checksum, tensors))
    return [checksum.cpu().numpy().tobytes() for checksum in queued]


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The memory is read as a matrix of words. This gives the sum of each row and column, and the bytes left over."""
    plain = tensor.detach()
    start = int(plain.storage_offset()) * plain.itemsize
    data = bytes_of(plain)[start : start + span(plain).nbytes]
    if start % _WORD_BYTES or data.data_ptr() % _WORD_BYTES:
        data = data.clone()
    end = len(data) - len(data) % (_ROW_WORDS * _WORD_BYTES)
    if not end:
        return data
    words = data[:end].view(torch.int64).view(-1, _ROW_WORDS)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), data[end:]])
