"""A bundle: a folder that holds a compiled model and never changes."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import stat
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from kl_core._errors import BackendError, BundleError
from kl_core._spec.kernel import arch_fits
from kl_core._spec.manifest import MAX_MANIFEST_BYTES, BackendRecord, Manifest
from kl_core._spec.serde import RECOMPILE
from kl_core._store.checksums import describe_file, unreadable, verify_files
from kl_core._store.files import sync
from kl_core._store.shared import Shared

MANIFEST = "manifest.json"
GRAPH = "model.onnx"
MEMORY_GRAPH = "memory_order.onnx"
WEIGHTS = "weights.bin"
WEIGHT_PROGRAM = "weight_program.json"


def kernel_file(digest: str, suffix: str) -> str:
    """The path in a bundle of a binary's "cubin", "ptx", "ttir" or "json", or a kernel's "py"."""
    return f"kernels/{digest}.{suffix}"


def state_file(index: int) -> str:
    """The path in a bundle of the first value of state number `index`."""
    return f"state/{index}.bin"


def _is_common(name: str) -> bool:
    """Whether a file belongs to all graphs of its bundle."""
    return name in (WEIGHTS, WEIGHT_PROGRAM) or name.startswith(("kernels/", "state/"))


def graph_folder(number: int) -> str:
    """The folder in a bundle that has a graph's ONNX files and its backends' folders. Graph 0 is at the top."""
    return f"graphs/{number}/" if number else ""


class Hold:
    """A folder's open manifest, under a shared lock. While this lives, the cache keeps the folder."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / MANIFEST
        try:
            descriptor = os.open(self.file, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, descriptor)
            with contextlib.suppress(OSError):  # Where nothing can be locked, nothing is collected either.
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            self._status = os.fstat(descriptor)
            if not stat.S_ISREG(self._status.st_mode):
                raise BundleError(f"{self.file} is not a regular file.", RECOMPILE)
            if self._status.st_size > MAX_MANIFEST_BYTES:
                raise BundleError(f"{self.file} is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB.", RECOMPILE)
            self.text = os.pread(descriptor, self._status.st_size, 0)
        except OSError as error:
            raise unreadable(self.file, error) from None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()[:32]

    def manifest(self) -> Manifest:
        return Manifest.from_json(self.text, str(self.file))

    def is_in_place(self) -> bool:
        """Whether the folder still has this bundle, or an equal copy of it."""
        try:
            return os.path.samestat(self.file.stat(), self._status) or self.file.read_bytes() == self.text
        except OSError:
            return False


@dataclass(frozen=True)
class Bundle:
    """A folder and its manifest.

    `graphs` splits a bundle into one `Bundle` for each graph, and `number` then says which graph this is. If a call
    starts with that graph and reads values on the host, `later_stages` has the graphs that may follow.

    `lent` has the weights that are on a GPU already: for its ordinal, each one's address by its offset in `weights.bin`
    and its size. A runner may read those in place of uploading its own. It never writes them.
    """

    path: Path
    manifest: Manifest
    hold: Hold | None = field(default=None, compare=False, repr=False)
    number: int = 0
    shared: Shared | None = field(default=None, compare=False, repr=False)
    later_stages: tuple[Bundle, ...] = field(default=(), compare=False, repr=False)
    lent: Mapping[int, Mapping[tuple[int, int], int]] = field(default_factory=dict, compare=False, repr=False)

    @staticmethod
    def seal(path: Path, manifest: Manifest) -> Bundle:
        """Finish the folder `path`: record its files and write its manifest."""
        found = sorted(file for file in path.rglob("*") if file.is_file() and file != path / MANIFEST)
        # The weights must reach the disk anyway. That takes as long as the checksums, so both go on at once.
        with ThreadPoolExecutor(1) as disk:
            flushed = disk.map(sync, {path / WEIGHTS}.intersection(found))
            files = {file.relative_to(path).as_posix(): describe_file(file) for file in found}
            list(flushed)
        try:
            (path / MANIFEST).write_text(dataclasses.replace(manifest, files=files).to_json())
            # Reading it back keeps a bundle that is past the format's limits from replacing a good one.
            return Bundle(path, Hold(path).manifest())
        except (ValueError, BundleError) as error:
            raise BundleError(
                f"{manifest.name!r} does not fit the bundle format. {getattr(error, 'cause', error)}",
                "Compile the model in several parts, or simplify what this names.",
            ) from None

    @staticmethod
    def open(path: Path, hold: Hold | None = None) -> Bundle:
        """Read the manifest, and check every file against it."""
        path = path.absolute()
        hold = hold or Hold(path)
        bundle = Bundle(path, hold.manifest(), hold)
        try:
            verify_files(path, bundle.manifest.files)
        finally:
            bundle.require_in_place()
        return bundle

    def graphs(self) -> list[Bundle]:
        """Each graph as a bundle with nothing else. Runners that are loaded from one such list share their state."""
        if not self.manifest.more_graphs:
            return [self]
        files = self.manifest.files
        shared = Shared()
        common = {name: record for name, record in files.items() if _is_common(name)}
        views = []
        for number, manifest in enumerate(self.manifest.graphs):
            folder = graph_folder(number)
            own = {name.removeprefix(folder): record for name, record in files.items() if name.startswith(folder)}
            alone = dataclasses.replace(manifest, files=common | own, more_graphs=())
            views.append(Bundle(self.path, alone, self.hold, number, shared, lent=self.lent))
        return [dataclasses.replace(view, later_stages=_stages_after(view, views)) for view in views]

    @property
    def graph_in_memory_order(self) -> Path:
        """The graph that takes each input with its axes as the example had them in memory."""
        return self.file(MEMORY_GRAPH if MEMORY_GRAPH in self.manifest.files else GRAPH)

    def require_in_place(self) -> None:
        """Refuse to go on if the folder's files are now another bundle's."""
        if self.hold is not None and not self.hold.is_in_place():
            raise BundleError(
                f"The bundle at {self.path} was replaced or removed after it was opened.",
                "Load it again. To keep old and new side by side, export each to a folder of its own.",
            )

    def file(self, name: str) -> Path:
        """The full path of a file that the manifest lists."""
        if name not in self.manifest.files:
            raise BundleError(f"The bundle at {self.path} has no {name}.", RECOMPILE)
        self.require_in_place()
        if _is_common(name):
            return self.path / name
        return self.path / graph_folder(self.number) / name

    def built(self, backend: str) -> BackendRecord:
        """What `backend` stored in the bundle."""
        if backend not in self.manifest.backends:
            raise BackendError(
                f"{self.manifest.name!r} was built for {list(self.manifest.backends)}, not for {backend!r}.",
                f"Compile it again with backends={[*self.manifest.backends, backend]} (one --backend for each).",
            )
        return self.manifest.backends[backend]

    def require_device(self, arch: str, driver: int, shared_limit: int | None = None) -> None:
        """Refuse a GPU or a driver that the cubins do not run on.

        `shared_limit` is the most shared memory, in bytes, that the GPU gives a block.
        """
        binaries = [binary for binary in self.manifest.binaries if arch_fits(binary.arch, arch)]
        if self.manifest.kernels and not binaries:
            raise BundleError(
                f"{self.manifest.name!r} was compiled for {', '.join(self.manifest.archs)}, and this GPU is {arch}.",
                f"Compile it again with arch={[*self.manifest.archs, arch]} (one --arch for each).",
            )
        for kernel in self.manifest.kernels:
            if shared_limit is not None and (variant := kernel.too_large_for(arch, shared_limit)) is not None:
                raise BundleError(
                    f"In {self.manifest.name!r}, the kernel {kernel.name!r} needs {variant.binary.shared_bytes:,} "
                    f"bytes of shared memory as compiled for {variant.binary.arch}. This GPU is {arch}, and gives a "
                    f"block {shared_limit:,}.",
                    f"Compile it again with arch={list(dict.fromkeys([*self.manifest.archs, arch]))} (one --arch for "
                    "each). If the kernel is yours, give it a config with smaller blocks or a lower num_stages.",
                )
        needed = max((binary.driver for binary in binaries), default=0)
        if driver < needed:
            raise BundleError(
                f"{self.manifest.name!r} needs a driver for CUDA {needed // 1000}.{needed % 1000 // 10}, "
                f"and this one supports {driver // 1000}.{driver % 1000 // 10}.",
                "Upgrade the NVIDIA driver.",
            )


def _stages_after(entry: Bundle, graphs: list[Bundle]) -> tuple[Bundle, ...]:
    """The graphs that may run after `entry`, if a call starts with it."""
    if entry.manifest.stage is None or not entry.manifest.is_entry:
        return ()
    reached = {entry.manifest.stage.number}
    found = []
    for graph in graphs:
        stage = graph.manifest.stage
        if graph.manifest.method == entry.manifest.method and stage is not None and stage.follows in reached:
            reached.add(stage.number)
            found.append(graph)
    return tuple(found)
