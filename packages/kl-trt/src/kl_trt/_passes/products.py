"""Hands 16-bit matrix products to cuBLAS: see `kl_trt_product.h`."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from kl_core import ONNX_DOMAIN, Domain, Expr, fold
from kl_trt._layers import CublasProduct, MatrixLayout
from kl_trt._passes.edit import Editor, attribute, dtype_name, operand, optional
from kl_trt._passes.plugins import Plugin, PluginNodes
from kl_trt._shapes.bounds import upper_bound
from kl_trt._shapes.forms import Form
from kl_trt._shapes.sizes import shape_of


@dataclass(frozen=True)
class _Operand:
    """One factor of a product.

    `value` holds it in the shape `stored`. `sizes` are those that the product sees, after any transpose.
    """

    value: ir.Value
    stored: tuple[Expr, ...]
    sizes: list[Expr]
    layout: MatrixLayout


def find_products(editor: Editor, plugins: PluginNodes, domain: Domain) -> bool:
    """Turn each product that cuBLAS can run into a plugin. Returns whether there was one."""
    count = len(plugins)
    for node in editor.nodes("Gemm", "MatMul"):
        dtype = dtype_name(operand(node, 0))
        left = _matrices(node, 0, domain)
        right = _matrices(node, 1, domain)
        if dtype not in ("float16", "bfloat16") or optional(node, 2) is not None or attribute(node, "alpha", 1) != 1:
            continue
        if left is None or right is None:
            continue
        *batch, rows, depth = left.sizes
        *right_batch, _, columns = right.sizes
        if batch != right_batch or _may_be_empty(depth, domain):
            continue
        node.replace_input_with(0, left.value)
        node.replace_input_with(1, right.value)
        inputs = [("left", Form(dtype, left.stored)), ("right", Form(dtype, right.stored))]
        product = CublasProduct(dtype, fold("mul", batch), rows, columns, depth, left.layout, right.layout)
        outputs = [("product", Form(dtype, (*batch, rows, columns)))]
        plugins[node] = Plugin(product, inputs, outputs, node.doc_string or "a matrix product")
        node.domain = ONNX_DOMAIN
        node.op_type = "KernelLensProduct"
        node.attributes.clear()
    return len(plugins) > count


def _matrices(node: ir.Node, position: int, domain: Domain) -> _Operand | None:
    """A product's operand at this position. None if cuBLAS cannot read it."""
    value = operand(node, position)
    order = None
    if (source := value.producer()) is not None and source.op_type == "Transpose" and "perm" in source.attributes:
        permutation = list(attribute(source, "perm"))
        # cuBLAS can read through a transpose whose innermost stored axis becomes the rows or the columns.
        if len(permutation) - 1 in permutation[-2:]:
            value = operand(source, 0)
            order = permutation
    stored = shape_of(value, domain)
    if stored is None or len(stored) not in (2, 3):
        return None
    order = order or list(range(len(stored)))
    if attribute(node, "transA" if position == 0 else "transB", 0):
        order.reverse()
    strides = [fold("mul", list(stored[axis + 1 :])) for axis in order]
    transposed = order[-1] != len(stored) - 1
    leading = strides[-1] if transposed else strides[-2]
    layout = MatrixLayout(transposed, leading, batch_stride=strides[0])
    return _Operand(value, stored, [stored[axis] for axis in order], layout)


def _may_be_empty(size: Expr, domain: Domain) -> bool:
    """Whether `size` may be 0. Its least value is found as the upper bound of its negation."""
    highest = {symbol.name: symbol.high for symbol in domain.symbols}
    return upper_bound(Expr.call("sub", 0, size), domain).evaluate(highest) >= 0
