"""Where engines and timings are kept. TensorRT may crash on a damaged file, so each carries a checksum."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from kl_core import Gpu, cache_dir, logger

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def target_name(trt: Any, gpu: Gpu) -> str:
    """What an engine is tied to, as a file name."""
    return re.sub(r"[^A-Za-z0-9.]+", "_", f"trt{trt.__version__} {gpu.name} {gpu.arch}")


def cache_folder(trt: Any, gpu: Gpu) -> Path:
    """The folder in the cache for the engines of this TensorRT and GPU."""
    return cache_dir() / "engines" / target_name(trt, gpu)


def timings_file(trt: Any, gpu: Gpu) -> Path:
    """The builder's timing cache for this TensorRT and GPU."""
    return cache_folder(trt, gpu) / "timings.cache"


def read_checked(file: Path) -> bytes | None:
    """What `write_checked` wrote, or None if that is missing or damaged."""
    try:
        with file.open("rb") as stream:
            checksum, data = stream.read(_CHECKSUM_BYTES), stream.read()
    except OSError:
        return None
    return data if hashlib.sha256(data).digest() == checksum else None


def write_checked(file: Path, data: Any) -> None:
    """Store a buffer. A cache that cannot be written costs only time, so that is no error."""
    partial = file.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as stream:
            stream.write(hashlib.sha256(data).digest())
            stream.write(data)
        os.replace(partial, file)
    except OSError as error:
        logger.warning("Cannot store %s (%s). Set KERNEL_LENS_CACHE_DIR to a writable folder.", file, error.strerror)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def building(file: Path) -> Iterator[None]:
    """Make other processes wait for this file instead of building it too."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(file.with_suffix(".lock")))
        yield
