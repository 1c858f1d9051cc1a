"""A bundle: a folder that holds a compiled model and never changes."""

from __future__ import annotations

import dataclasses
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kl_core._errors import BackendError, BundleError
from kl_core._manifest import MAX_MANIFEST_BYTES, BackendRecord, FileRecord, Manifest
from kl_core._serde import RECOMPILE
from kl_core._spec import arch_fits

MANIFEST = "manifest.json"
GRAPH = "model.onnx"
WEIGHTS = "weights.bin"


def kernel_file(digest: str, suffix: str) -> str:
    """The path in a bundle of a binary's "cubin", "ptx", "ttir" or "json", or a kernel's "py"."""
    return f"kernels/{digest}.{suffix}"


def state_file(index: int) -> str:
    return f"state/{index}.bin"


def describe_file(path: Path) -> FileRecord:
    digest, size = hashlib.sha256(), 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
            size += len(chunk)
    return FileRecord(size, digest.hexdigest())


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @staticmethod
    def seal(path: Path, manifest: Manifest) -> Bundle:
        """Finish the folder `path`: record its files and write its manifest."""
        found = sorted(file for file in path.rglob("*") if file.is_file() and file != path / MANIFEST)
        with ThreadPoolExecutor() as pool:
            records = list(pool.map(describe_file, found))
        files = {f.relative_to(path).as_posix(): r for f, r in zip(found, records, strict=True)}
        manifest = dataclasses.replace(manifest, files=files)
        (path / MANIFEST).write_text(manifest.to_json())
        return Bundle(path, manifest)

    @staticmethod
    def open(path: Path) -> Bundle:
        """Read the manifest, and check every file against it."""
        file = path / MANIFEST
        try:
            with file.open("rb") as stream:
                text = stream.read(MAX_MANIFEST_BYTES + 1)
        except OSError as error:
            raise BundleError(f"Cannot read {file}: {error.strerror}.", RECOMPILE) from None
        if len(text) > MAX_MANIFEST_BYTES:
            raise BundleError(f"{file} is larger than {MAX_MANIFEST_BYTES >> 20} MiB.", RECOMPILE)
        bundle = Bundle(path.absolute(), Manifest.from_json(text, str(file)))
        for name in bundle.manifest.files:
            bundle._verify(name)
        return bundle

    def _verify(self, name: str) -> None:
        expected = self.manifest.files[name]
        try:
            found = describe_file(self.path / name)
        except OSError as error:
            raise BundleError(f"Cannot read {self.path / name}: {error.strerror}.", RECOMPILE) from None
        if found.size != expected.size:
            raise BundleError(f"{self.path / name} has {found.size} bytes, not {expected.size}.", RECOMPILE)
        if found.sha256 != expected.sha256:
            raise BundleError(f"{self.path / name} does not match its checksum.", RECOMPILE)

    def file(self, name: str) -> Path:
        """The full path of a file that the manifest lists."""
        if name not in self.manifest.files:
            raise BundleError(f"The bundle at {self.path} has no {name}.", RECOMPILE)
        return self.path / name

    def built(self, backend: str) -> BackendRecord:
        """What `backend` stored in the bundle."""
        if backend not in self.manifest.backends:
            raise BackendError(
                f"{self.manifest.name!r} was built for {list(self.manifest.backends)}, not for {backend!r}.",
                f"Compile it again with backends={[*self.manifest.backends, backend]}.",
            )
        return self.manifest.backends[backend]

    def require_device(self, arch: str, driver: int) -> None:
        """Refuse a GPU or a driver that the cubins do not run on."""
        binaries = [binary for binary in self.manifest.binaries if arch_fits(binary.arch, arch)]
        if self.manifest.kernels and not binaries:
            raise BundleError(
                f"{self.manifest.name!r} was compiled for {', '.join(self.manifest.archs)}, and this GPU is {arch}.",
                f"Compile it again with arch={[*self.manifest.archs, arch]}.",
            )
        needed = max((binary.driver for binary in binaries), default=0)
        if driver < needed:
            raise BundleError(
                f"{self.manifest.name!r} needs a driver for CUDA {needed // 1000}.{needed % 1000 // 10}, "
                f"and this one supports {driver // 1000}.{driver % 1000 // 10}.",
                "Upgrade the NVIDIA driver.",
            )
