"""The cache: compiled models by name, and built parts by content."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import platformdirs

from kl_core._bundle import MANIFEST, Bundle
from kl_core._errors import BundleError


def cache_dir() -> Path:
    """`KERNEL_LENS_CACHE_DIR`, or the user's cache folder."""
    chosen = os.environ.get("KERNEL_LENS_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("kernel_lens")


def _model_dir(name: str) -> Path:
    readable = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40]
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
    return cache_dir() / "models" / f"{readable}-{digest}"


@contextlib.contextmanager
def staging() -> Iterator[Path]:
    """An empty folder to build a bundle in. It is removed unless `publish` took it."""
    parent = cache_dir() / "staging"
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(staged: Bundle) -> Bundle:
    """Make a sealed bundle from `staging` the one that its name stands for."""
    home = _model_dir(staged.manifest.name)
    version = hashlib.sha256((staged.path / MANIFEST).read_bytes()).hexdigest()[:16]
    home.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home / "lock"):
        if not (home / version).exists():
            staged.path.rename(home / version)
        (home / "next").write_text(version)
        (home / "next").replace(home / "current")
    return Bundle(home / version, staged.manifest)


def open_bundle(name_or_path: str | os.PathLike[str]) -> Bundle:
    """The bundle that was compiled under this name, or else the one in this folder."""
    if isinstance(name_or_path, str):
        home = _model_dir(name_or_path)
        if (home / "current").exists():
            return Bundle.open(home / (home / "current").read_text())
    if not os.path.isdir(name_or_path):
        raise BundleError(
            f"{os.fspath(name_or_path)!r} is neither a model in {cache_dir()} nor a folder.",
            "Check the name with `kernel-lens cache list`, or compile the model.",
        )
    return Bundle.open(Path(name_or_path))
