"""Describes a bundle's files, and checks them against that description.

SHA-256 names a file's content. A load checks CRC-32s instead, one for each block, since those are
several times quicker and spread over the cores.
"""

from __future__ import annotations

import hashlib
import os
import stat
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kl_core._errors import BundleError
from kl_core._spec.manifest import BLOCK_BYTES, FileRecord
from kl_core._spec.serde import RECOMPILE

_READ_BYTES = 1 << 20


def _pieces(path: Path, block: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(block * BLOCK_BYTES)
        for _ in range(BLOCK_BYTES // _READ_BYTES):
            if not (piece := file.read(_READ_BYTES)):
                return
            yield piece


def _crc32(path: Path, block: int) -> int:
    crc = 0
    for piece in _pieces(path, block):
        crc = zlib.crc32(piece, crc)
    return crc


def describe_file(path: Path) -> FileRecord:
    """The size and the checksums of a file. The SHA-256 and the CRC-32s are computed in two threads at once."""
    size = path.stat().st_size
    digest = hashlib.sha256()
    blocks = range(-(-size // BLOCK_BYTES))
    with ThreadPoolExecutor(1) as pool:
        sums = pool.map(lambda block: _crc32(path, block), blocks)
        for block in blocks:
            for piece in _pieces(path, block):
                digest.update(piece)
        return FileRecord(size, digest.hexdigest(), tuple(sums))


def unreadable(path: Path, error: OSError) -> BundleError:
    """The error for a file of a bundle that cannot be read."""
    remedy = "Give this user the right to read it." if isinstance(error, PermissionError) else RECOMPILE
    return BundleError(f"Cannot read {path}: {error.strerror}.", remedy)


def verify_files(root: Path, files: Mapping[str, FileRecord]) -> None:
    """Raise unless each of these files under `root` matches its record."""
    for name, record in files.items():
        _verify_size(root / name, record.size)
    blocks = [(root / name, *block) for name, record in files.items() for block in enumerate(record.crc32)]
    if sum(record.size for record in files.values()) <= BLOCK_BYTES:
        for block in blocks:
            _verify_block(*block)
        return
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        list(pool.map(lambda block: _verify_block(*block), blocks))


def _verify_size(path: Path, size: int) -> None:
    try:
        found = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    if not stat.S_ISREG(found.st_mode):
        raise BundleError(f"{path} is not a regular file.", RECOMPILE)
    if found.st_size != size:
        raise BundleError(f"{path} has {found.st_size} bytes, not {size}.", RECOMPILE)


def _verify_block(path: Path, block: int, expected: int) -> None:
    try:
        crc = _crc32(path, block)
    except OSError as error:
        raise unreadable(path, error) from None
    if crc != expected:
        raise BundleError(f"{path} does not match its checksum.", RECOMPILE)
