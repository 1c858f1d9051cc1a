"""Files in the cache that native code loads. A damaged one could crash it, so each has a checksum beside it."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator
from pathlib import Path

from kl_core._store.files import locked, scratch


def read_checked(file: Path) -> bytes | None:
    """What `write_checked` wrote, or None if that is missing or damaged."""
    try:
        checksum = file.with_suffix(".sha256").read_bytes()
        data = file.read_bytes()
    except OSError:
        return None
    return data if checksum == _checksum(data) else None


def write_checked(file: Path, data: bytes | memoryview, *, executable: bool = False) -> None:
    """Store `data` and its checksum. A process that has the old file open goes on seeing the old contents."""
    with scratch(file.parent) as folder:
        new = folder / "data"
        checksum = folder / "checksum"
        new.touch(0o777 if executable else 0o666)
        new.write_bytes(data)
        checksum.write_bytes(_checksum(data))
        new.replace(file)
        checksum.replace(file.with_suffix(".sha256"))


@contextlib.contextmanager
def building(file: Path) -> Iterator[None]:
    """Make other processes wait for this file instead of building it too, if its folder can be written."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(file.with_suffix(".lock"), fcntl.LOCK_EX))
        yield


def _checksum(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
