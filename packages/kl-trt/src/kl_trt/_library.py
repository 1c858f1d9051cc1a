"""The plugin library of a model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

import kl_codegen
from kl_core import Expr, KernelSpec, fold
from kl_trt._api import BRIDGED, Api
from kl_trt._shapes.bounds import upper_bound
from kl_trt._shapes.dims import output_terms

INCLUDE_DIR = Path(__file__).parent / "include"

_WORKSPACE_ALIGNMENT = 128


def plugin_source(specs: Sequence[KernelSpec], api: Api) -> tuple[str, str]:
    """The C++, and the plugins' namespace. Libraries that differ in anything differ in that."""
    lines = [kl_codegen.tables_source(specs), '#include "kl_trt_tables.h"\n', "namespace kl::trt {\n"]
    for index, spec in enumerate(specs):
        lines += _layer_tables(index, spec, api)
    rows = "".join(
        f"  {{kOps[{i}], types_{i}, terms_{i}, sizeof terms_{i} / sizeof(Term), dims_{i}, workspace_{i}}},\n"
        for i in range(len(specs))
    )
    lines.append(f"static const Layer kLayers[] = {{\n{rows}}};")
    digest = hashlib.sha256("\n".join([api.name, *lines]).encode())
    for header in (*sorted(kl_codegen.INCLUDE_DIR.glob("*.h")), *sorted(INCLUDE_DIR.glob("*.h"))):
        digest.update(header.read_bytes())
    namespace = f"kernel_lens_{digest.hexdigest()[:16]}"
    lines += [f'constexpr char kNamespace[] = "{namespace}";\n', "}  // namespace kl::trt\n"]
    return "\n".join([*lines, f'#include "kl_trt_{api.name}.h"\n']), namespace


def build_plugin(specs: Sequence[KernelSpec], api: Api, root: Path, folder: Path | None = None) -> Path:
    """Build the library for the bundle at `root`. It stays in the cache unless a `folder` is given."""
    source, _ = plugin_source(specs, api)
    files = [*sorted(INCLUDE_DIR.glob("*.h")), *kl_codegen.cubin_files(specs, root)]
    library = kl_codegen.build_library(f"kl_trt_{api.name}", source, files)
    return library if folder is None else kl_codegen.install_library(library, source, folder)


def _layer_tables(index: int, spec: KernelSpec, api: Api) -> list[str]:
    terms, outputs = output_terms(spec, api)
    rows = ", ".join(f"{{{op}, {a}, {b}}}" for op, a, b in terms)
    dims = ", ".join(f"{{{', '.join(map(str, output))}}}" for output in outputs)
    workspace = kl_codegen.cpp_expr(_workspace(spec), [symbol.name for symbol in spec.domain.symbols])
    return [
        f"// {spec.op_type}",
        f"static const int types_{index}[] = {{{', '.join(api.types[buffer.dtype] for buffer in spec.buffers)}}};",
        f"static const Term terms_{index}[] = {{{rows}}};",
        f"static const int dims_{index}[][kMaxRank] = {{{dims}}};",
        f"static Int workspace_{index}(Math& m, const Int* s) {{ return {workspace}; }}\n",
    ]


def _workspace(spec: KernelSpec) -> Expr:
    """The bytes of each bridged buffer and of the scratch, with room to align each."""
    parts = [fold("mul", list(buffer.shape)) for buffer in spec.buffers if buffer.dtype in BRIDGED]
    parts += [spec.scratch] if spec.scratch else []
    return fold("add", [Expr.call("add", upper_bound(part, spec.domain), _WORKSPACE_ALIGNMENT) for part in parts])
