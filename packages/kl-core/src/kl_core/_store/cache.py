"""The cache: compiled models by name, and built parts by content.

`models/<name>/` holds a name's bundles, each under the digest of its manifest, and the file `current`, which says
which bundle the name stands for. A process that changes those holds the file `lock`. It does nothing but rename files
while it holds it, so that others do not wait long.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from kl_core._errors import BundleError, UsageError
from kl_core._store.bundle import MANIFEST, Bundle, Hold
from kl_core._store.checksums import unreadable, verify_files
from kl_core._store.files import locked, scratch, swap_in, sync, sync_tree, writing

_CURRENT = "current"
_ELSEWHERE = "point KERNEL_LENS_CACHE_DIR at another folder"


def cache_dir() -> Path:
    """The cache's folder: `KERNEL_LENS_CACHE_DIR`, or else one in the user's own cache folder."""
    chosen = os.environ.get("KERNEL_LENS_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("kernel_lens")


def folder_name(name: str) -> str:
    """A short, plain file name, which no other model's name gives."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40] or "model"
    return f"{readable}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:16]}"


def _home(name: str) -> Path:
    return cache_dir() / "models" / folder_name(name)


@contextlib.contextmanager
def staging() -> Iterator[Path]:
    """An empty folder in the cache, removed afterwards. An `OSError` meanwhile becomes a `BundleError`."""
    # The inner `writing` sees whether the disk is full before `scratch` removes the folder, which frees space.
    with writing(cache_dir(), _ELSEWHERE), scratch(cache_dir() / "staging") as folder, writing(cache_dir(), _ELSEWHERE):
        yield folder


def publish(staged: Bundle) -> Bundle:
    """Make a sealed bundle from `staging` the one that its name stands for."""
    home = _home(staged.manifest.name)
    version = home / Hold(staged.path).digest
    with staging() as aside:
        sync_tree(staged.path)
        (aside / _CURRENT).write_text(json.dumps({"name": staged.manifest.name, "version": version.name}))
        sync(aside / _CURRENT)
        seen = _whole_copy(version, staged)
        with locked(cache_dir() / "lock", fcntl.LOCK_EX):
            home.mkdir(parents=True, exist_ok=True)
            # An equal copy stays where it is, since other processes may hold it.
            if not ((seen and seen.is_in_place()) or _whole_copy(version, staged)):
                swap_in(staged.path, version)
            hold = Hold(version)
            (aside / _CURRENT).replace(home / _CURRENT)
            sync(home)
            _collect(home, aside)
    return Bundle(version, staged.manifest, hold)


def _whole_copy(version: Path, staged: Bundle) -> Hold | None:
    """A hold on the folder `version` if it is an undamaged copy of `staged`, and otherwise None."""
    try:
        hold = Hold(version)
        verify_files(version, staged.manifest.files)
    except BundleError:
        return None
    return hold if hold.digest == version.name else None


def _collect(home: Path, trash: Path) -> None:
    """Move the bundles that no process holds to `trash`."""
    for version in filter(Path.is_dir, list(home.iterdir())):
        with contextlib.suppress(OSError), locked(version / MANIFEST, fcntl.LOCK_EX | fcntl.LOCK_NB):
            version.rename(trash / version.name)


def _read_current(home: Path) -> tuple[str, Path]:
    """The name that `home` is for, and its bundle."""
    file = home / _CURRENT
    try:
        record = json.loads(file.read_bytes())
        if isinstance(record["name"], str) and re.fullmatch("[0-9a-f]{32}", record["version"]):
            return record["name"], home / record["version"]
    except OSError as error:
        raise unreadable(file, error) from None
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise BundleError(f"{file} is damaged.", "Compile the model again.")


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A cache that was copied without its lock can still be read.
            stack.enter_context(locked(cache_dir() / "lock", fcntl.LOCK_SH))
        yield


def open_bundle(name_or_path: str | os.PathLike[str]) -> Bundle:
    """The bundle that was compiled under this name, or the one in this folder.

    A text that is both a cached model's name and the folder of another bundle is refused.
    """
    if not isinstance(name_or_path, (str, os.PathLike)) or not isinstance(os.fspath(name_or_path), str):
        raise UsageError(
            f"Expected a model's name or a bundle's folder, got {name_or_path!r:.60}.",
            "Pass the name= that it was compiled under, or the path that it was exported to.",
        )
    if isinstance(name_or_path, str) and os.path.exists(_home(name_or_path) / _CURRENT):
        with _reading():
            _, version = _read_current(_home(name_or_path))
            hold = Hold(version)
        _require_no_other_folder(name_or_path, hold)
        return Bundle.open(version, hold)
    if not os.path.isdir(name_or_path):
        raise BundleError(
            f"{os.fspath(name_or_path)!r} is neither a model in {cache_dir()} nor a folder.",
            "Check the name with `kernel-lens cache list`, and that KERNEL_LENS_CACHE_DIR is what it was when "
            "compiling. For an export, give its folder and no file in it. A Hugging Face model needs "
            "`kernel-lens compile` first.",
        )
    folder = Path(name_or_path)
    if not os.path.exists(folder / MANIFEST) and os.path.exists(folder / "config.json"):
        raise BundleError(
            f"{folder} is a checkpoint, and not a compiled model.",
            "Compile it with `kernel-lens compile`, and then give the name or the folder of the result.",
        )
    return Bundle.open(folder)


def _require_no_other_folder(name: str, cached: Hold) -> None:
    """Refuse a cached model's name if it is also the path of another bundle.

    A folder with no manifest, such as the checkpoint that the model was compiled from, does not count.
    """
    if os.path.isdir(name) and os.path.lexists(Path(name, MANIFEST)) and Hold(Path(name)).digest != cached.digest:
        raise BundleError(
            f"{name!r} is both a model in the cache and the folder {Path(name).absolute()}, which holds another one.",
            f"For the folder, give {name + os.sep!r}. For the cached model, give {str(cached.file.parent)!r}.",
        )


@dataclass(frozen=True)
class CachedModel:
    """One model in the cache.

    `size` is in bytes. If the manifest cannot be read, `problem` says why.
    """

    name: str
    path: Path
    size: int = 0
    backends: tuple[str, ...] = ()
    archs: tuple[str, ...] = ()
    problem: str | None = None


def cached_models() -> list[CachedModel]:
    """The models in the cache, by name. Only their manifests are checked."""
    with _reading():
        found = [_describe(file.parent) for file in cache_dir().glob(f"models/*/{_CURRENT}")]
    return sorted(found, key=lambda model: model.name)


def _describe(home: Path) -> CachedModel:
    name = home.name  # These two are shown if `current` cannot be read.
    path = home
    try:
        name, path = _read_current(home)
        manifest = Hold(path).manifest()
    except BundleError as error:
        return CachedModel(name, path, problem=error.cause)
    size = sum(record.size for record in manifest.files.values())
    return CachedModel(name, path, size, tuple(manifest.backends), manifest.archs)


def remove_cached(name: str) -> None:
    """Forget a name that `cached_models` lists. A bundle that is loaded stays until a later removal or compile."""
    with staging() as trash, locked(cache_dir() / "lock", fcntl.LOCK_EX):
        homes = list(cache_dir().glob("models/*/"))
        home = _home(name)
        if home not in homes:
            # A model whose `current` is damaged is listed under the name of its folder.
            home = cache_dir() / "models" / name
            if home not in homes or home.name != name:
                raise BundleError(
                    f"There is no model named {name!r} in {cache_dir()}.",
                    "Check the name with `kernel-lens cache list`.",
                )
        (home / _CURRENT).unlink(missing_ok=True)
        _collect(home, trash)
        with contextlib.suppress(OSError):
            home.rmdir()
