"""A plugin library loads on distributions much older than the one that built it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import handmade
import kl_ort
from kl_codegen import find_compiler

OLDEST = (2, 17)

LOADER = """
extern "C" { void* dlopen(const char*, int); void* dlsym(void*, const char*); char* dlerror(); int puts(const char*); }
int main(int, char** argv) {
  void* library = dlopen(argv[1], 2);  // RTLD_NOW
  puts(library && dlsym(library, "RegisterCustomOps") ? "loaded" : dlerror());
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Its spec uses the operators that call into libm."""
    bundle = handmade.seal(tmp_path_factory.mktemp("bundle"))
    return kl_ort.build_plugin(bundle.manifest.kernels, bundle.path)


def test_it_needs_only_an_old_glibc(library):
    text = subprocess.check_output(["readelf", "--wide", "--dynamic", "--version-info", library], text=True)
    assert set(re.findall(r"NEEDED.*\[(.*)\]", text)) == {"libc.so.6", "libdl.so.2", "libm.so.6"}
    versions = set(re.findall(r"Name: (\S+)", text))
    assert versions
    assert all(re.fullmatch(r"GLIBC_[\d.]+", version) for version in versions), versions
    assert max(tuple(map(int, version[6:].split("."))) for version in versions) <= OLDEST, versions


def test_an_old_glibc_loads_it(library, tmp_path):
    if not (sysroot := os.environ.get("KL_TEST_SYSROOT")):
        pytest.skip("set KL_TEST_SYSROOT to the root of an old x86-64 glibc")
    lib, start = Path(sysroot, "lib64"), Path(sysroot, "usr/lib64")
    (tmp_path / "loader.cpp").write_text(LOADER)
    (tmp_path / "new.cpp").write_text("#include <dlfcn.h>\nvoid* f() { return dlopen(0, 0); }")
    parts = [start / "crt1.o", start / "crti.o", "loader.cpp", lib / "libdl.so.2", lib / "libc.so.6"]
    parts += [start / "libc_nonshared.a", lib / "ld-linux-x86-64.so.2", start / "crtn.o"]
    subprocess.run([*find_compiler(), "-nostdlib", "-no-pie", *parts, "-o", "loader"], cwd=tmp_path, check=True)
    subprocess.run([*find_compiler(), "-shared", "-fPIC", "new.cpp", "-o", "new.so"], cwd=tmp_path, check=True)

    def load(path):
        command = [lib / "ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", lib, tmp_path / "loader", path]
        return subprocess.check_output(command, text=True)

    assert load(library) == "loaded\n"
    assert "GLIBC_2.34' not found" in load(tmp_path / "new.so"), "an ordinary library should be too new for it"
