"""What a kernel's Python source tells."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
from collections.abc import Iterable
from typing import Any

from kl_trace._compat.compile_worker import load_kernel
from kl_trace._compat.triton_api import JITCallable, JITFunction, tl

_GENERATED = "__generated_source__"


@functools.lru_cache(1024)
def _parse(source: str) -> ast.FunctionDef:
    function = ast.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    return function


def body_nodes(source: str) -> list[ast.AST]:
    """Every node of the syntax tree of a function's body."""
    return [node for statement in _parse(source).body for node in ast.walk(statement)]


@functools.lru_cache(1024)
def _mentioned(source: str) -> frozenset[str]:
    return frozenset(node.id for node in body_nodes(source) if isinstance(node, ast.Name))


def unused_parameters(kernel: JITFunction) -> set[str]:
    """The parameters that a kernel's body never mentions."""
    return set(kernel.arg_names) - _mentioned(kernel.src)


def _resolve(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _resolve(node.value, scope)
        return getattr(owner, node.attr, None) if inspect.ismodule(owner) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def source_text(kernels: Iterable[Any]) -> str:
    """The kernels, then the helpers and the global constexprs that they use."""
    queue = list(dict.fromkeys(kernels))
    constants = {}
    if all(map(generated_source, queue)):
        return "\n\n".join(map(generated_source, queue))
    for kernel in queue:
        scope = kernel.get_capture_scope()
        for node in ast.walk(_parse(kernel.src)):
            value = _resolve(node, scope)
            if isinstance(value, JITCallable):
                if not value.__module__.startswith("triton.") and not any(value is seen for seen in queue):
                    queue.append(value)
            elif isinstance(value, tl.constexpr) and isinstance(value.value, (int, float, str)):
                constants[ast.unparse(node)] = value.value
    header = "".join(f"{name} = tl.constexpr({value!r})\n" for name, value in constants.items())
    return "\n\n".join([*filter(None, [header]), *(f"@triton.jit\n{kernel.src}" for kernel in queue)])


@functools.lru_cache(4096)
def kernel_from_source(text: str) -> Any:
    """The last function of a generated module."""
    return load_kernel(f"kernel_lens_generated_{digest(text)}", text, **{_GENERATED: text})


def generated_source(kernel: JITFunction) -> str:
    """The text that `kernel_from_source` made `kernel` from. It is empty for a user's kernel."""
    return str(kernel.fn.__globals__.get(_GENERATED, ""))


def digest(*parts: str | bytes) -> str:
    """A short hash of these texts or bytes."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hashed.hexdigest()[:24]
