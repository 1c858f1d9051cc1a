"""The GPUs that kernels are compiled for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kl_core import UsageError, arch_fits, arch_number, logger
from kl_trace._compat.triton_api import GPUTarget

DEFAULT_ARCH = "sm_90"
TENSOR_CORES = 80
"""The first arch whose tensor cores Triton uses."""
FLOAT8 = 89
"""The first arch on which Triton has float8_e4m3fn."""


class Card(NamedTuple):
    """The GPUs of one architecture: a block's most shared memory, a typical count of SMs, and some of their names."""

    shared_bytes: int
    processors: int
    names: str


CARDS = {
    "sm_75": Card(64 << 10, 40, "T4, RTX 2080"),
    "sm_80": Card(163 << 10, 108, "A100, A30"),
    "sm_86": Card(99 << 10, 84, "A10, A40, RTX 3090"),
    "sm_87": Card(163 << 10, 16, "Jetson Orin"),
    "sm_89": Card(99 << 10, 142, "L4, L40S, RTX 4090"),
    "sm_90": Card(227 << 10, 132, "H100, H200"),
    "sm_100": Card(227 << 10, 148, "B200"),
    "sm_103": Card(227 << 10, 148, "B300"),
    "sm_110": Card(227 << 10, 20, "Jetson Thor"),
    "sm_120": Card(99 << 10, 170, "RTX 5090"),
    "sm_121": Card(99 << 10, 48, "DGX Spark"),
}


@dataclass(frozen=True)
class Arch:
    """A GPU architecture, such as 90 for sm_90, with a typical count of SMs.

    A block may have `own_shared_bytes` of shared memory on this architecture, and `shared_bytes` on every GPU that
    the cubins are meant for. The two differ for sm_80, whose cubins also run on the smaller sm_86 and sm_89.
    """

    number: int
    shared_bytes: int
    own_shared_bytes: int
    processors: int

    @property
    def name(self) -> str:
        return f"sm_{self.number}"

    @property
    def target(self) -> GPUTarget:
        return GPUTarget("cuda", self.number, 32)


def arch_of(device: torch.device) -> int | None:
    """The compute capability of a GPU, such as 90. None for any other device."""
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    return int(10 * card.major + card.minor)


def cards_that_run(arch: str) -> dict[str, Card]:
    """The architectures that accept a cubin for `arch`."""
    return {name: card for name, card in CARDS.items() if arch_fits(arch, name)}


def choose_archs(arch: str | Sequence[str] | None, device: torch.device) -> list[Arch]:
    """The archs that were asked for, or else this host's. The kernels for this host may use all that its GPU has."""
    if arch is None and torch.cuda.is_available():
        card: Any = torch.cuda.get_device_properties(device if device.type == "cuda" else None)
        shared_bytes = card.shared_memory_per_block_optin
        return [Arch(10 * card.major + card.minor, shared_bytes, shared_bytes, card.multi_processor_count)]
    if arch is None:
        logger.warning(
            "There is no GPU here, so the kernels are compiled for %s. Name others with arch= (--arch).", DEFAULT_ARCH
        )
        given: list[Any] = [DEFAULT_ARCH]
    elif isinstance(arch, (list, tuple)):
        given = list(arch)
    else:
        given = [arch]
    names = [str(name).removesuffix("a") for name in given]
    if not names or not set(names) <= CARDS.keys():
        raise UsageError(f"arch={arch!r} is not known.", f"Use any of {', '.join(CARDS)}.")
    return [_arch_named(name) for name in dict.fromkeys(names)]


def _arch_named(name: str) -> Arch:
    everywhere = min(card.shared_bytes for card in cards_that_run(name).values())
    return Arch(arch_number(name), everywhere, CARDS[name].shared_bytes, CARDS[name].processors)
