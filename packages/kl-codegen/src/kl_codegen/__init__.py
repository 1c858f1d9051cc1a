"""Turns `KernelSpec`s into C++, and C++ into a plugin library."""

from kl_codegen._build import INCLUDE_DIR, build_library, cubin_files, install_library
from kl_codegen._printer import cpp_expr, cpp_string
from kl_codegen._tables import tables_source
from kl_codegen._toolchain import check_compiler, find_compiler

__all__ = [
    "INCLUDE_DIR",
    "build_library",
    "check_compiler",
    "cpp_expr",
    "cpp_string",
    "cubin_files",
    "find_compiler",
    "install_library",
    "tables_source",
]
