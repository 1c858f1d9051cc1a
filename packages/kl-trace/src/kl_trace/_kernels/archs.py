"""The GPUs that kernels are compiled for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kl_core import UsageError, logger
from kl_trace._compat.triton_api import GPUTarget

DEFAULT_ARCH = "sm_90"

# The most shared memory that one block may have, in KiB, and the processors of a typical card.
_KNOWN = {
    75: (64, 40),
    80: (163, 108),
    86: (99, 84),
    87: (163, 16),
    89: (99, 142),
    90: (227, 132),
    100: (227, 148),
    103: (227, 148),
    110: (227, 20),
    120: (99, 170),
    121: (99, 48),
}


@dataclass(frozen=True)
class Arch:
    """A GPU architecture, such as 90 for sm_90, with a block's most shared memory and a typical count of SMs."""

    number: int
    shared_bytes: int
    processors: int

    @property
    def name(self) -> str:
        return f"sm_{self.number}"

    @property
    def target(self) -> GPUTarget:
        return GPUTarget("cuda", self.number, 32)


def choose_archs(arch: str | Sequence[str] | None, device: torch.device) -> list[Arch]:
    """The archs that were asked for, or else this host's."""
    if arch is None and torch.cuda.is_available():
        card: Any = torch.cuda.get_device_properties(device if device.type == "cuda" else None)
        return [Arch(10 * card.major + card.minor, card.shared_memory_per_block_optin, card.multi_processor_count)]
    if arch is None:
        logger.warning("There is no GPU here, so the kernels are compiled for %s. Choose with arch=.", DEFAULT_ARCH)
    names = [DEFAULT_ARCH] if arch is None else list(arch) if isinstance(arch, (list, tuple)) else [arch]
    numbers = [int(found[1]) if (found := re.fullmatch(r"sm_(\d{2,3})a?", str(name))) else 0 for name in names]
    if not numbers or not set(numbers) <= _KNOWN.keys():
        raise UsageError(f"arch={arch!r} is not known.", f"Use any of {', '.join(f'sm_{n}' for n in _KNOWN)}.")
    return [Arch(number, _KNOWN[number][0] << 10, _KNOWN[number][1]) for number in dict.fromkeys(numbers)]
