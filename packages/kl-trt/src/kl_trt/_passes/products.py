"""Hands 16-bit matrix products to cuBLAS: see `kl_trt_product.h`."""

from __future__ import annotations

import onnx_ir as ir

from kl_core import ONNX_DOMAIN, Domain, Expr, fold
from kl_trt._layers import CublasProduct, MatrixLayout
from kl_trt._passes.edit import Editor, attribute, dtype_name, operand, optional
from kl_trt._passes.plugins import Plugin, PluginNodes
from kl_trt._shapes.bounds import upper_bound
from kl_trt._shapes.forms import Form
from kl_trt._shapes.sizes import shape_of


def find_products(editor: Editor, plugins: PluginNodes, domain: Domain) -> bool:
    """Gives whether there was one."""
    count = len(plugins)
    for node in editor.nodes("Gemm", "MatMul"):
        dtype, sides = dtype_name(operand(node, 0)), [_matrices(node, position, domain) for position in (0, 1)]
        if dtype not in ("float16", "bfloat16") or optional(node, 2) is not None or attribute(node, "alpha", 1) != 1:
            continue
        if sides[0] is None or sides[1] is None:
            continue
        (_, _, (*batch, rows, depth), left), (_, _, (*same, _, columns), right) = sides[0], sides[1]
        if batch != same or _may_be_empty(depth, domain):
            continue
        inputs = []
        for position, (value, stored, _, _) in enumerate((sides[0], sides[1])):
            node.replace_input_with(position, value)
            inputs.append((("left", "right")[position], Form(dtype, stored)))
        product = CublasProduct(dtype, fold("mul", batch), rows, columns, depth, left, right)
        outputs = [("product", Form(dtype, (*batch, rows, columns)))]
        plugins[node] = Plugin(product, inputs, outputs, node.doc_string or "a matrix product")
        node.domain, node.op_type = ONNX_DOMAIN, "KernelLensProduct"
        node.attributes.clear()
    return len(plugins) > count


def _matrices(
    node: ir.Node, position: int, domain: Domain
) -> tuple[ir.Value, tuple[Expr, ...], list[Expr], MatrixLayout] | None:
    """The value that holds an operand, its shape, the operand's sizes, and its layout. None if cuBLAS has no such."""
    value, order = operand(node, position), None
    if (source := value.producer()) is not None and source.op_type == "Transpose" and "perm" in source.attributes:
        permutation = list(attribute(source, "perm"))
        if len(permutation) - 1 in permutation[-2:]:
            value, order = operand(source, 0), permutation
    stored = shape_of(value, domain)
    if stored is None or len(stored) not in (2, 3):
        return None
    order = order or list(range(len(stored)))
    if attribute(node, ("transA", "transB")[position], 0):
        order.reverse()
    strides = [fold("mul", list(stored[axis + 1 :])) for axis in order]
    transposed = order[-1] != len(stored) - 1
    layout = MatrixLayout(transposed, strides[-1 if transposed else -2], strides[0])
    return value, stored, [stored[axis] for axis in order], layout


def _may_be_empty(size: Expr, domain: Domain) -> bool:
    highest = {symbol.name: symbol.high for symbol in domain.symbols}
    return upper_bound(Expr.call("sub", 0, size), domain).evaluate(highest) >= 0
