"""Finds out which GPUs the kernels in ONNX Runtime's CUDA provider run on.

nvcc puts one fat binary for each source file into the library's section `.nv_fatbin`. Each has an entry for each GPU
that the file was compiled for.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kl_core import Finding, arch_number, find_gpu
from kl_ort._runtime import check_runtime, import_runtime

OTHER_BUILD = (
    "Install a build that has code for this GPU, or one with PTX: `pip install 'onnxruntime-gpu[cuda,cudnn]==1.26.*'`. "
    'Or use the backend "tensorrt".'
)
_PROVIDER = "capi/libonnxruntime_providers_cuda.so"
_FAT_BINARY_MAGIC = 0xBA55ED50
_PTX = 1  # The kind of an entry that holds PTX.
_FOR_ONE_ARCH = 1 << 20  # The flag of an entry such as sm_90a.


@dataclass(frozen=True, order=True)
class GpuCode:
    """What some code was compiled for. If it is `exact`, as for sm_90a, it runs on no other GPU."""

    arch: int
    is_ptx: bool
    exact: bool

    def runs_on(self, arch: int) -> bool:
        """Whether this code runs on `arch`. PTX runs on any later GPU, and a cubin on those of its major version."""
        if self.exact:
            return arch == self.arch
        return arch >= self.arch and (self.is_ptx or arch // 10 == self.arch // 10)

    def __str__(self) -> str:
        name = f"sm_{self.arch}a" if self.exact else f"sm_{self.arch}"
        return f"PTX for {name}" if self.is_ptx else name


def check_gpu_code() -> list[Finding]:
    """Whether the provider has code for this GPU. Without that, only a graph that needs none of its kernels runs."""
    if (gpu := find_gpu()) is None or not check_runtime().ok:
        return []
    provider = Path(import_runtime().__path__[0], _PROVIDER)
    if not provider.is_file() or not (targets := usual_targets(provider)):
        return []
    has_code = any(target.runs_on(arch_number(gpu.arch)) for target in targets)
    detail = f"built for {', '.join(map(str, targets))}"
    if not has_code:
        detail = f"it has no code for this GPU, which is {gpu.arch}. It is {detail}"
    return [Finding("ONNX Runtime's GPU code", has_code, detail, "run", OTHER_BUILD)]


def usual_targets(library: Path) -> tuple[GpuCode, ...]:
    """What the library's ordinary kernels were compiled for.

    That is the longest list of any source file. Some kernels, such as attention's, are built for fewer GPUs.
    """
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return max(_targets_of_each_file(data, *_section(data, b".nv_fatbin")), key=len, default=())


def _section(data: mmap.mmap, name: bytes) -> tuple[int, int]:
    """Where that section of an ELF file starts and ends. One that is missing is empty."""
    (table,) = struct.unpack_from("<Q", data, 0x28)  # e_shoff
    row_size, count, names_row = struct.unpack_from("<HHH", data, 0x3A)  # e_shentsize, e_shnum, e_shstrndx
    # Each row of the table of sections gives sh_name, sh_offset and sh_size.
    rows = [struct.unpack_from("<I20xQQ", data, table + row * row_size) for row in range(count)]
    for name_at, start, size in rows:
        text = rows[names_row][1] + name_at
        if data[text : text + len(name) + 1] == name + b"\0":
            return start, start + size
    return 0, 0


def _targets_of_each_file(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[GpuCode, ...]]:
    """The targets of each fat binary between the offsets `at` and `end`."""
    while at < end:
        magic, header_size, size = struct.unpack_from("<I2xHQ", data, at)
        if magic != _FAT_BINARY_MAGIC:
            return
        entry = at + header_size
        at = entry + size
        targets = set()
        while entry < at:
            kind, entry_header_size, code_size, arch, flags = struct.unpack_from("<H2xIQ12xI8xQ", data, entry)
            targets.add(GpuCode(arch, kind == _PTX, bool(flags & _FOR_ONE_ARCH)))
            entry += max(entry_header_size + code_size, 1)
        yield tuple(sorted(targets))
