"""The plugin library of a model."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import kl_codegen
from kl_core import Expr, KernelSpec, fold
from kl_trt._api import BRIDGED, Api
from kl_trt._layers import CublasProduct, Layer
from kl_trt._shapes.bounds import upper_bound
from kl_trt._shapes.dims import output_terms

INCLUDE_DIR = Path(__file__).parent / "include"

_WORKSPACE_ALIGNMENT = 256
_PRODUCT_WORKSPACE = 32 << 20


def plugin_source(layers: Sequence[Layer], api: Api) -> tuple[str, str]:
    """The library's C++, and its plugins' namespace. That is a digest, so each different library has its own."""
    kernels = _kernels(layers)
    ops = [*(layer.ports for layer in layers), *kernels.values()]
    lines = [kl_codegen.tables_source(ops), '#include "kl_trt_tables.h"\n', "namespace kl::trt {\n"]
    rows = ""
    for i, layer in enumerate(layers):
        lines += _layer_tables(i, layer, api)
        work = layer.work
        kernel = "nullptr"
        if isinstance(work, KernelSpec):
            kernel = f"kOps[{len(layers) + list(kernels).index(work.op_type)}]"
        product = f"product_{i}" if isinstance(work, CublasProduct) else "nullptr"
        rows += (
            f"  {{kOps[{i}], {kernel}, {product}, types_{i}, homes_{i}, terms_{i}, "
            f"sizeof terms_{i} / sizeof(Term), dims_{i}, workspace_{i}}},\n"
        )
    lines += [f"static const Layer kLayers[] = {{\n{rows}}};", f"constexpr int kLayerCount = {len(layers)};"]
    digest = hashlib.sha256("\n".join([api.name, *lines]).encode())
    for header in (*sorted(kl_codegen.INCLUDE_DIR.glob("*.h")), *sorted(INCLUDE_DIR.glob("*.h"))):
        digest.update(header.read_bytes())
    namespace = f"kernel_lens_{digest.hexdigest()[:16]}"
    lines += [f'constexpr char kNamespace[] = "{namespace}";\n', "}  // namespace kl::trt\n"]
    return "\n".join([*lines, f'#include "kl_trt_{api.name}.h"\n']), namespace


def build_plugin(layers: Sequence[Layer], api: Api, root: Path, folder: Path) -> tuple[Path, Path]:
    """Build the library for the bundle at `root`. Gives its copy in the cache, and that in `folder`."""
    source, _ = plugin_source(layers, api)
    files = [*sorted(INCLUDE_DIR.glob("*.h")), *kl_codegen.cubin_files(list(_kernels(layers).values()), root)]
    library = kl_codegen.build_library(f"kl_trt_{api.name}", source, files)
    return library, kl_codegen.install_library(library, source, folder)


def _kernels(layers: Sequence[Layer]) -> dict[str, KernelSpec]:
    return {layer.work.op_type: layer.work for layer in layers if isinstance(layer.work, KernelSpec)}


def _braced(items: Iterable[object]) -> str:
    """A C++ initializer list, such as `{1, 2}`."""
    return "{" + ", ".join(map(str, items)) + "}"


def _layer_tables(index: int, layer: Layer, api: Api) -> list[str]:
    """The lines of C++ that define what row `index` of `kLayers` points to."""
    ports = layer.ports
    terms, outputs = output_terms(ports, api)
    types = [api.types[buffer.dtype] for buffer in ports.buffers]
    symbols = [symbol.name for symbol in ports.domain.symbols]
    workspace = kl_codegen.cpp_expr(_workspace(layer), symbols)
    lines = [
        f"// {ports.op_type}",
        f"static const int types_{index}[] = {_braced(types)};",
        f"static const int homes_{index}[] = {_braced(layer.homes)};",
        f"static const Term terms_{index}[] = {_braced(map(_braced, terms))};",
        f"static const int dims_{index}[][kMaxRank] = {_braced(map(_braced, outputs))};",
        f"static Int workspace_{index}(Math& m, const Int* s) {{ return {workspace}; }}",
    ]
    if isinstance(product := layer.work, CublasProduct):
        sizes = [Expr.of(product.dtype == "bfloat16"), product.count, product.rows, product.columns, product.depth]
        for operand in (product.left, product.right):
            sizes += [Expr.of(operand.transposed), operand.leading, operand.batch_stride]
        cells = _braced(kl_codegen.cpp_expr(size, symbols) for size in sizes)
        lines.append(f"static Product product_{index}(Math& m, const Int* s) {{ return {cells}; }}")
    return [*lines, ""]


def _workspace(layer: Layer) -> Expr:
    """A bound on a plugin's workspace: the bytes of each bridged port and of the scratch, with room to align each."""
    parts = [fold("mul", list(buffer.shape)) for buffer in layer.ports.buffers if buffer.dtype in BRIDGED]
    if isinstance(layer.work, CublasProduct):
        parts.append(Expr.of(_PRODUCT_WORKSPACE))
    elif layer.work is not None and layer.work.scratch:
        parts.append(layer.work.scratch)
    bounds = (upper_bound(part, layer.ports.domain) for part in parts)
    return fold("add", [Expr.call("add", bound, _WORKSPACE_ALIGNMENT) for bound in bounds])
