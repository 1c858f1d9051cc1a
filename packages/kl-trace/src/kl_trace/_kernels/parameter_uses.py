"""How a kernel's own source uses its integer parameters."""

from __future__ import annotations

import ast
import functools

from kl_trace._compat.triton_api import JITFunction
from kl_trace._kernels.source import body_nodes

_TAKE_ANY_INTEGER = {"range", "minimum", "maximum", "cdiv"}


def may_be_demoted(kernel: JITFunction, name: str) -> bool:
    """Whether this constexpr means the same as an ordinary argument.

    Among constexprs, arithmetic is Python's: it floors, and never overflows. So each use must meet a run-time value.
    """
    plain = frozenset(param.name for param in kernel.params if not param.is_constexpr)
    return name in kernel.arg_names and name not in _needed_as_constants(kernel.src, plain)


def strides_of(kernel: JITFunction) -> frozenset[str]:
    """The parameters that the kernel uses only as strides, so that they bound no index.

    Each use of one is a factor outside any comparison or loop range, as in `row * stride`, or is among the strides of
    a block pointer or a descriptor.
    """
    return frozenset(kernel.arg_names) - _not_only_factors(kernel.src)


@functools.lru_cache(256)
def _not_only_factors(source: str) -> frozenset[str]:
    nodes = body_nodes(source)
    factors: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            factors.update([node.left, node.right])
        elif isinstance(node, ast.Call) and _called(node) in ("make_block_ptr", "make_tensor_descriptor"):
            strides = [*node.args[2:3], *(keyword.value for keyword in node.keywords if keyword.arg == "strides")]
            factors.update(*map(ast.walk, strides))
    for node in nodes:
        if isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and _called(node) in _TAKE_ANY_INTEGER):
            factors.difference_update(ast.walk(node))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name) and node not in factors)


@functools.lru_cache(256)
def _needed_as_constants(source: str, plain: frozenset[str]) -> frozenset[str]:
    """The names with a use whose meaning might change if they were no constexprs.

    The names in `plain`, and most of those that the body assigns, are run-time values.
    """
    nodes = body_nodes(source)
    constant: list[ast.AST] = [node.target for node in nodes if isinstance(node, ast.AnnAssign)]
    constant += [node.target for node in nodes if isinstance(node, ast.For) and _called(node.iter) != "range"]
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    at_run_time = (plain | assigned) - {getattr(node, "id", "") for target in constant for node in ast.walk(target)}

    def varies(node: ast.AST) -> bool:
        if isinstance(node, ast.BinOp):
            return varies(node.left) or varies(node.right)
        if isinstance(node, ast.Call):
            return _called(node) in ("arange", "program_id", "load")
        if isinstance(node, ast.Subscript):
            return varies(node.value)
        return getattr(node, "id", None) in at_run_time

    safe: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, ast.Call) and _called(node) in _TAKE_ANY_INTEGER:
            if _called(node) == "range" or any(map(varies, node.args)):
                safe.update(node.args)
        elif isinstance(node, (ast.BinOp, ast.Compare)):
            operands = [node.left, *(node.comparators if isinstance(node, ast.Compare) else [node.right])]
            if len(operands) == 2 and any(map(varies, operands)):
                safe.update(operands)
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name) and node not in safe)


def _called(node: ast.AST) -> str:
    """The name that `node` calls, if that is `range` or a function of Triton's language. Otherwise it is empty."""
    if not isinstance(node, ast.Call):
        return ""
    owner, _, name = ast.unparse(node.func).rpartition(".")
    return name if owner in ("tl", "triton.language") or (not owner and name == "range") else ""
