"""The graph that TensorRT parses. Only `build` imports this module and the passes, since they need onnx-ir."""

from __future__ import annotations

import ast
from pathlib import Path

import onnx_ir as ir

from kl_core import GRAPH, Expr, ExpressionError, Manifest
from kl_trt._api import V2, Api
from kl_trt._edit import Editor, all_values, is_used
from kl_trt._launches import drop_scratch, present_launches
from kl_trt._opset17 import lower_to_opset_17
from kl_trt._profile import Tensor
from kl_trt._rewrites import rewrite_operators
from kl_trt._types import require_graph_types
from kl_trt._uint8 import widen_uint8

_INFIX = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Div: "truediv"}


def tensorrt_graph(root: Path, manifest: Manifest, api: Api, namespace: str) -> tuple[bytes, list[Tensor]]:
    """The serialised graph, whose weights stay in the bundle's own file, and the tensors in it."""
    model = ir.load(root / GRAPH)
    editor = Editor(model.graph)
    drop_scratch(editor, manifest)
    rewrite_operators(editor, api)
    _tidy(model.graph)
    require_graph_types(model.graph, api)
    widen_uint8(editor)
    if api is V2:
        lower_to_opset_17(editor)
    present_launches(editor, manifest, api, namespace)
    _tidy(model.graph)
    return ir.to_proto(model).SerializeToString(), _tensors(model.graph, manifest.signature.domain.names)


def _tidy(graph: ir.Graph) -> None:
    graph.sort()
    for node in reversed(list(graph.all_nodes())):
        if node.graph is not None and not any(map(is_used, node.outputs)):
            node.graph.remove(node, safe=True)
    for name in [name for name, value in graph.initializers.items() if not is_used(value)]:
        del graph.initializers[name]


def _tensors(graph: ir.Graph, symbols: frozenset[str]) -> list[Tensor]:
    """Those whose shapes are expressions of the model's sizes."""
    found = []
    described = ((v.shape, v.dtype) for v in all_values(graph) if v.shape is not None and v.dtype is not None)
    for dims, itemsize in dict.fromkeys((tuple(map(str, shape)), int(dtype.itemsize)) for shape, dtype in described):
        try:
            shape = tuple(_parse(ast.parse(dim, mode="eval").body) for dim in dims)
        except (SyntaxError, ExpressionError):
            continue
        if any(dim.symbols for dim in shape) and all(dim.symbols <= symbols for dim in shape):
            found.append((shape, itemsize))
    return found


def _parse(node: ast.expr) -> Expr:
    if isinstance(node, ast.Name):
        return Expr.of(node.id)
    if isinstance(node, ast.Constant) and isinstance(node.value, (int, float)):
        return Expr.of(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return Expr.call("sub", 0, _parse(node.operand))
    if isinstance(node, ast.BinOp) and type(node.op) in _INFIX:
        return Expr.call(_INFIX[type(node.op)], _parse(node.left), _parse(node.right))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return Expr.call(node.func.id, *map(_parse, node.args))
    raise SyntaxError(ast.dump(node))
