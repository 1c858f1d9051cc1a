"""Where engines and timings are kept."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from kl_core import Gpu, cache_dir, logger, write_checked


def target_name(trt: Any, gpu: Gpu) -> str:
    """What an engine is tied to, as a file name."""
    return re.sub(r"[^A-Za-z0-9.]+", "_", f"trt{trt.__version__} {gpu.name} {gpu.arch}")


def cache_folder(trt: Any, gpu: Gpu) -> Path:
    """The folder in the cache for the engines of this TensorRT and GPU."""
    return cache_dir() / "engines" / target_name(trt, gpu)


def timings_file(trt: Any, gpu: Gpu) -> Path:
    """The builder's timing cache for this TensorRT and GPU."""
    return cache_folder(trt, gpu) / "timings.cache"


def keep(file: Path, buffer: Any) -> None:
    """Store what TensorRT has serialised. A cache that cannot be written costs only time, so that is no error."""
    try:
        write_checked(file, memoryview(buffer))
    except OSError as error:
        logger.warning("Cannot store %s (%s). Set KERNEL_LENS_CACHE_DIR to a writable folder.", file, error.strerror)
