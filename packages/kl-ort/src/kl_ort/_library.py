"""The native code that goes into a bundle: the model's custom-op library, and the sources of the C++ host."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

import kl_codegen
from kl_core import KernelSpec

INCLUDE_DIR = Path(__file__).parent / "include"
HOST_DIR = Path(__file__).parent / "cpp"


def build_plugin(specs: Sequence[KernelSpec], root: Path, folder: Path | None = None) -> Path:
    """Build the library for the bundle at `root`. It stays in the cache unless a `folder` is given."""
    source = f'{kl_codegen.tables_source(specs)}\n#include "kl_ort.h"\n'
    files = [*sorted(INCLUDE_DIR.glob("*.h")), *kl_codegen.cubin_files(specs, root)]
    library = kl_codegen.build_library("kl_ort", source, files)
    return library if folder is None else kl_codegen.install_library(library, source, folder)


def write_cpp_host(folder: Path) -> Path:
    """Write the CMake project of the C++ host into `folder/cpp`, and return that."""
    project = folder / "cpp"
    places = {file: project / file.relative_to(HOST_DIR) for file in HOST_DIR.rglob("*") if file.is_file()}
    places[kl_codegen.INCLUDE_DIR / "kl_math.h"] = project / "kernel_lens/kl_math.h"
    for file, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, place)  # It leaves out the file's mode, which a read-only install would pass on.
    return project
