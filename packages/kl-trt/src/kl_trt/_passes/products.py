"""Hands float16 matrix products to the plugin that calls cuBLAS: see `kl_trt_product.h`."""

from __future__ import annotations

import onnx_ir as ir

from kl_core import ONNX_DOMAIN, Domain, Expr
from kl_trt._api import V2
from kl_trt._passes.edit import Editor, attribute, operand, optional
from kl_trt._passes.launches import label_plugin
from kl_trt._shapes.bounds import upper_bound
from kl_trt._shapes.sizes import shape_of

_OP_TYPE = "KernelLensProduct"


def present_products(editor: Editor, domain: Domain, namespace: str) -> bool:
    """Gives whether there was one."""
    found = False
    for node in editor.nodes("Gemm", "MatMul"):
        if not _fits_plugin(node, domain):
            continue
        flips = ""
        for position, name in enumerate(("transA", "transB")):
            value, flipped = _untransposed(operand(node, position))
            node.replace_input_with(position, value)
            flips += "01"[flipped != bool(attribute(node, name, 0))]
        node.domain, node.op_type, found = ONNX_DOMAIN, _OP_TYPE, True
        node.attributes.clear()
        label_plugin(node, V2, namespace, transposed=flips)
    return found


def _fits_plugin(node: ir.Node, domain: Domain) -> bool:
    """It has no bias, factor or broadcasting, and the inner size is never 0."""
    left, right = (shape_of(operand(node, position), domain) for position in (0, 1))
    if operand(node, 0).dtype != ir.DataType.FLOAT16 or left is None or right is None:
        return False
    if optional(node, 2) is not None or attribute(node, "alpha", 1) != 1:
        return False
    if len(left) != len(right) or len(left) not in (2, 3) or left[:-2] != right[:-2]:
        return False
    negated = Expr.call("sub", 0, left[-2 if attribute(node, "transA", 0) else -1])
    return upper_bound(negated, domain).evaluate({symbol.name: symbol.high for symbol in domain.symbols}) < 0


def _untransposed(value: ir.Value) -> tuple[ir.Value, bool]:
    node = value.producer()
    if node is not None and node.op_type == "Transpose" and tuple(attribute(node, "perm", ())) in ((1, 0), (0, 2, 1)):
        return operand(node, 0), True
    return value, False
