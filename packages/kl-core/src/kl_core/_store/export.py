"""Copies a bundle, or its libraries, out of the cache."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from kl_core._errors import BundleError, UsageError
from kl_core._store.bundle import MANIFEST, Bundle, Hold
from kl_core._store.checksums import verify_files
from kl_core._store.files import scratch, swap_in, sync, sync_tree, writing

_ELSEWHERE = "export to another place"


def export_bundle(bundle: Bundle, folder: Path) -> Path:
    """Copy a bundle to `folder`, in place of an earlier export."""
    with replacing(bundle, folder, "a bundle", lambda old: {MANIFEST, *Hold(old).manifest().files}) as staged:
        copy_bundle(bundle, staged)
    return folder


def copy_bundle(bundle: Bundle, folder: Path) -> None:
    """Copy a bundle's files and its manifest into an empty `folder`."""
    if bundle.shared is not None:
        raise UsageError("This is one graph of a bundle.", "Export the whole model.")
    copy_files(bundle, {name: name for name in bundle.manifest.files}, folder)
    (folder / MANIFEST).write_text(bundle.manifest.to_json())


def export_libraries(bundle: Bundle, folder: Path, backends: Sequence[str]) -> list[Path]:
    """Copy these backends' plugin libraries into `folder`."""
    libraries = {Path(name).name: name for backend in backends for name in bundle.built(backend).libraries}
    return [_copy_library(bundle, name, folder / file) for file, name in libraries.items()]


def export_library(bundle: Bundle, path: Path, backend: str | None) -> Path:
    """Copy a bundle's one plugin library, or that of `backend`, to the file `path`."""
    backends = list(bundle.manifest.backends) if backend is None else [backend]
    libraries = {Path(name).name: name for each in backends for name in bundle.built(each).libraries}
    if len(libraries) != 1:
        remedy = "It needs no plugin. Export the whole bundle instead."
        if libraries:
            remedy = "Name one backend with backend= (--backend). For all, export the bundle or call extract_libs."
        raise UsageError(
            f"{bundle.manifest.name!r} has {len(libraries)} plugin libraries for {backends}, and {path} is one file.",
            remedy,
        )
    (name,) = libraries.values()
    return _copy_library(bundle, name, path)


def _copy_library(bundle: Bundle, name: str, path: Path) -> Path:
    with writing(path.parent, _ELSEWHERE):
        target = _outside(bundle, path)
        if target.exists() and not _is_library(target):
            raise BundleError(f"{path} exists and is not a library.", "Give the path of a new file, such as lib.so.")
        with scratch(target.parent) as staged:
            copy_files(bundle, {name: "library"}, staged)
            sync(staged / "library")
            # A rename, because writing over a library crashes the processes that have it loaded.
            (staged / "library").replace(target)
    return path


def _is_library(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def copy_files(bundle: Bundle, places: Mapping[str, str], folder: Path) -> None:
    """Copy each of the bundle's files in `places` to its place in `folder`, and check the copies."""
    records = {}
    try:
        for name, place in places.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(bundle.file(name), folder / place)
            records[place] = bundle.manifest.files[name]
        verify_files(folder, records)
    except (BundleError, FileNotFoundError):
        Bundle.open(bundle.path, bundle.hold)  # If the original is damaged, this names its file.
        raise


@contextlib.contextmanager
def replacing(bundle: Bundle, folder: Path, what: str, files_of: Callable[[Path], Collection[str]]) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` once it is filled.

    `folder` may hold only an earlier export, whose files `files_of(folder)` lists. `what` names such an export in
    errors, as in "a bundle".
    """
    with writing(folder, _ELSEWHERE):
        target = _outside(bundle, folder)
        _require_replaceable(target, what, files_of)
        with scratch(target.parent) as staged:
            yield staged
            sync_tree(staged)
            _require_replaceable(target, what, files_of)
            if target.exists():
                shutil.copymode(target, staged)
            swap_in(staged, target)


def _outside(bundle: Bundle, path: Path) -> Path:
    """The real path of `path`. It refuses one that lies inside the bundle."""
    try:
        target = Path(os.path.realpath(path))
    except ValueError as error:
        raise UsageError(f"{str(path)!r} is not a path: {error}.", "Choose another.") from None
    if bundle.path.resolve() in target.parents:
        raise BundleError(f"{path} is inside the bundle, which never changes.", "Export to another place.")
    return target


def _require_replaceable(folder: Path, what: str, files_of: Callable[[Path], Collection[str]]) -> None:
    if not folder.exists():
        return
    remedy = "Export to a new or empty folder, or move this one away."
    if not folder.is_dir():
        raise BundleError(f"{folder} exists and is not a folder.", remedy)
    if os.path.ismount(folder) or folder.samefile(os.curdir):
        raise BundleError(
            f"{folder} is a mount point or the working directory, so it cannot be replaced.",
            "Export to a folder inside it.",
        )
    if not any(folder.iterdir()):
        return
    try:
        known = files_of(folder)
    except BundleError as error:
        raise BundleError(f"{folder} is not {what}, so it is left as it is. {error.cause}", remedy) from None
    for path in folder.rglob("*"):
        if (path.is_symlink() or not path.is_dir()) and path.relative_to(folder).as_posix() not in known:
            raise BundleError(f"{path} is no part of {what}, and an export would delete it.", remedy)
