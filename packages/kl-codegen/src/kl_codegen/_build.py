"""Builds a plugin library, once for each content."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from kl_codegen._toolchain import check_compiler, find_compiler, run_phase
from kl_core import KernelSpec, cache_dir, kernel_file, logger, read_checked, require, staging, write_checked

INCLUDE_DIR = Path(__file__).parent / "include"

_COMPILE = (
    "-std=c++17",
    "-O1",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-U_FORTIFY_SOURCE",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-threadsafe-statics",
)
# A runtime may call into the library after it has closed it, so the library is never unloaded.
_LINK = ("-shared", "-nodefaultlibs", "-Wl,-z,defs,-z,nodelete,-z,noexecstack,-Bsymbolic")

# glibc 2.34 moved these three into libc under a new version. Linking against a stand-in for the old
# libdl records the old home and version, which old and new systems both resolve.
_LIBDL = 'extern "C" { void dlopen() {} void dlsym() {} void dlerror() {} }\n'
_OLDEST_GLIBC = {"x86_64": "GLIBC_2.2.5"}.get(platform.machine(), "GLIBC_2.17")


def cubin_files(specs: Sequence[KernelSpec], root: Path) -> list[Path]:
    """The cubins that `tables_source(specs)` embeds, in the bundle at `root`."""
    digests = {variant.binary.digest for spec in specs for variant in spec.variants}
    return [root / kernel_file(digest, "cubin") for digest in sorted(digests)]


def build_library(stem: str, source: str, files: Sequence[Path] = ()) -> Path:
    """Compile `source` into `lib<stem>_<digest>.so` in the cache, unless that is there already.

    `files` are the headers and cubins that it names, beyond the runtime's own. The digest in the name
    keeps the dynamic loader from mistaking a new library for one that it has loaded.
    """
    require([check_compiler()], "build")
    compiler = find_compiler() or []
    parts = {path.name: path.read_bytes() for path in (*sorted(INCLUDE_DIR.glob("*.h")), *files)}
    parts["plugin.cpp"] = source.encode()
    digest = hashlib.sha256(repr((compiler, os.stat(compiler[0]).st_mtime, _COMPILE, _LINK)).encode())
    for name, data in parts.items():
        digest.update(f"{name} {len(data)}\n".encode() + data)
    library = cache_dir() / "libraries" / f"lib{stem}_{digest.hexdigest()[:16]}.so"
    if read_checked(library) is not None:
        logger.info("Reusing the plugin library %s", library.name)
        return library
    logger.info("Building the plugin library %s", library.name)
    with staging() as folder:
        library.parent.mkdir(exist_ok=True)
        for file, data in parts.items():
            (folder / file).write_bytes(data)
        _build(compiler, folder, library.with_suffix(".log"))
        write_checked(library, (folder / "plugin.so").read_bytes(), executable=True)
    return library


def install_library(library: Path, source: str, folder: Path) -> Path:
    """Copy a built library into a backend's `folder`, with its source beside it as `<name>.cpp`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / library.name).with_suffix(".cpp").write_text(source)
    return Path(shutil.copy(library, folder))


def _build(compiler: list[str], folder: Path, log: Path) -> None:
    log.write_bytes(b"")
    run_phase("compile", [*compiler, *_COMPILE, "-c", "plugin.cpp", "-o", "plugin.o"], folder, log)
    (folder / "dl.cpp").write_text(_LIBDL)
    (folder / "dl.map").write_text(f"{_OLDEST_GLIBC} {{ global: dl*; local: *; }};\n")
    stand_in = ["-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libdl.so.2,--version-script,dl.map"]
    run_phase("link", [*compiler, *stand_in, "dl.cpp", "-o", "dl.so"], folder, log)
    libraries = ["./dl.so", "-lm", "-lc", "-lgcc"]
    run_phase("link", [*compiler, *_LINK, "plugin.o", *libraries, "-o", "plugin.so"], folder, log)
    load = "import ctypes; ctypes.CDLL('./plugin.so')"
    run_phase("load", [sys.executable, "-I", "-S", "-c", load], folder, log)
