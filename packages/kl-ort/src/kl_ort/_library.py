"""The custom-op library of a model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import kl_codegen
from kl_core import KernelSpec

INCLUDE_DIR = Path(__file__).parent / "include"


def build_plugin(specs: Sequence[KernelSpec], root: Path, folder: Path | None = None) -> Path:
    """Build the library for the bundle at `root`. It stays in the cache unless a `folder` is given."""
    source = f'{kl_codegen.tables_source(specs)}\n#include "kl_ort.h"\n'
    files = [*sorted(INCLUDE_DIR.glob("*.h")), *kl_codegen.cubin_files(specs, root)]
    library = kl_codegen.build_library("kl_ort", source, files)
    return library if folder is None else kl_codegen.install_library(library, source, folder)
