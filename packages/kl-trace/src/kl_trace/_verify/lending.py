"""Lets the check run a bundle on the module's own weights, where the GPU has no room for a second copy of them."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np
import torch

from kl_core import WEIGHT_PROGRAM, WEIGHTS, Bundle, WeightProgram, logger
from kl_trace._onnx.weights.named_weights import NamedWeights

_ALIGNMENT = 512  # A runner gives the weights that it uploads this alignment, and so does PyTorch.
_PIECE_BYTES = 64 << 20


def is_short_of_memory(weight_bytes: int, device: torch.device) -> bool:
    """Whether a copy of the weights would take over half of the GPU's free memory. The runs need some too."""
    return device.type == "cuda" and 2 * weight_bytes > torch.cuda.mem_get_info(device)[0]


def on_own_weights(staged: Bundle, module: torch.nn.Module, device: torch.device) -> Bundle:
    """The bundle to check. If GPU memory is short, it borrows the module's tensors and does not upload copies.

    A tensor is lent only if the file has the same bytes, so a fault in writing that file still fails the check.
    """
    files = staged.manifest.files
    if WEIGHT_PROGRAM not in files or not is_short_of_memory(files[WEIGHTS].size, device):
        return staged
    logger.info("The GPU has little room for a copy of the weights, so the check uses the module's own")
    program = WeightProgram.from_json(staged.file(WEIGHT_PROGRAM).read_bytes(), WEIGHT_PROGRAM)
    lent: dict[tuple[int, int], int] = {}
    for block, storage in zip(program.blocks, NamedWeights(module).storages, strict=False):
        if block.stored_at is None or storage.device != device or storage.data_ptr() % _ALIGNMENT:
            continue
        if storage.nbytes() == block.nbytes and _is_stored(storage, staged.file(WEIGHTS), block.stored_at):
            lent[block.stored_at, block.nbytes] = storage.data_ptr()
    return dataclasses.replace(staged, lent={device.index: lent})


def _is_stored(storage: torch.UntypedStorage, file: Path, offset: int) -> bool:
    """Whether `file` has the storage's bytes at `offset`. They are compared in pieces, to save memory."""
    for piece in torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).split(_PIECE_BYTES):
        stored = torch.from_numpy(np.fromfile(file, np.uint8, len(piece), offset=offset))
        if not torch.equal(piece, stored.to(piece.device)):
            return False
        offset += len(piece)
    return True
