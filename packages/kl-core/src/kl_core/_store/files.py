"""File operations that survive a kill, a race or a full disk."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kl_core._errors import BundleError

_SCRATCH = ".kernel-lens-"
_LOCK = ".lock"
# Linux's constants for `renameat2`.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def disk_is_full(folder: Path) -> bool:
    """Whether the disk is full. It explains failures with no error number, such as a compiler's or numpy's."""
    try:
        return shutil.disk_usage(folder).free < 1 << 20
    except OSError:
        return False


@contextlib.contextmanager
def writing(folder: Path, elsewhere: str) -> Iterator[None]:
    """Turn an `OSError` into a `BundleError`. `elsewhere` tells the user how to choose another folder."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or (error.errno is None and disk_is_full(folder)):
            raise BundleError(
                f"The disk is full while writing to {folder}: {error}.", f"Free some space, or {elsewhere}."
            ) from error
        raise BundleError(
            f"A file operation failed while writing to {folder}: {error}.",
            f"Check that path and its permissions, or {elsewhere}.",
        ) from error


@contextlib.contextmanager
def locked(file: Path, flags: int) -> Iterator[None]:
    """Hold `flock(flags)` on `file`. A shared lock needs no right to write, and creates nothing."""
    mode = os.O_RDONLY if flags & fcntl.LOCK_SH else os.O_RDWR | os.O_CREAT
    descriptor = os.open(file, mode, 0o666)
    try:
        fcntl.flock(descriptor, flags)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may still have the descriptor.
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """An empty folder in `parent`, removed afterwards. It first removes those that killed processes left there."""
    parent.mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{_SCRATCH}*{_LOCK}"):
        with contextlib.suppress(OSError), locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB):
            _remove_scratch(lock)
    while True:
        descriptor, name = tempfile.mkstemp(_LOCK, _SCRATCH, parent)
        lock = Path(name)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Before we locked the file, another process may have taken it for a leftover and removed it. Then retry.
            if os.fstat(descriptor).st_nlink:
                lock.with_suffix("").mkdir()
                yield lock.with_suffix("")
                return
        finally:
            _remove_scratch(lock)
            os.close(descriptor)


def _remove_scratch(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    if not lock.with_suffix("").exists():
        lock.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    """Wait until a folder and all that it holds are on the disk."""
    for path in (*folder.rglob("*"), folder):
        sync(path)


def swap_in(new: Path, target: Path) -> None:
    """Move the folder `new` to `target`. What was at `target` ends up at `new`."""
    try:
        new.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        if not _exchange(new, target):
            # A kill between these steps leaves the old folder under a name that nothing collects.
            aside = target.with_name(f"{target.name}.previous-{os.urandom(4).hex()}")
            target.rename(aside)
            try:
                new.rename(target)
            except OSError:
                aside.rename(target)
                raise
            aside.rename(new)
    sync(target.parent)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two paths in one step. False where the file system (NFS, for one) or libc cannot."""
    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if call is None:
        return False
    if call(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), str(other))
