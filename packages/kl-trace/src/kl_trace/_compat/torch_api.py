"""Every private name of PyTorch that the tracer uses. Importing it shows that the installed version has them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from kl_trace._compat.versions import TORCH

__all__ = [
    "UNBLOCKED_MASK_SIZE",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "Max",
    "OpOverload",
    "PythonMod",
    "ShapeEnv",
    "TorchDispatchMode",
    "TransformGetItemToIndex",
    "ValueRanges",
    "bound_sympy",
    "decomposition_table",
    "enable_python_dispatcher",
    "no_python_dispatcher",
    "suggest_memory_format",
    "tree_leaves",
]

OWN_NAMESPACE = "kernel_lens"
"""Where the operators that kernel-lens defines are, under `torch.ops`."""

with TORCH.required():
    from torch._decomp import decomposition_table
    from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch._library.custom_ops import OPDEFS, CustomOpDef
    from torch._ops import OpOverload, OpOverloadPacket
    from torch._prims_common import suggest_memory_format
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE as UNBLOCKED_MASK_SIZE
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import tree_leaves
    from torch.utils._sympy.functions import FloorDiv, Max, PythonMod
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    without_function_modes = torch._C.DisableTorchFunction
    without_autocast = torch._C._DisableAutocast
    _without_autograd = torch._C._AutoDispatchBelowADInplaceOrView
    keep_gpu_busy: Callable[[int], None] = torch.cuda._sleep
    """Queues a kernel that spins for so many cycles."""

    _DispatchKey = torch._C.DispatchKey
    _NO_KEYS = torch._C.DispatchKeySet(_DispatchKey.Undefined)
    _resolve_overload = torch._C._jit_resolve_packet
    _python_kernels = torch.library._impls
    _CPU_LIBRARIES = (
        (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
        (torch._C._get_nnpack_enabled, torch._C._set_nnpack_enabled),
    )
    # The functions below read these from their arguments.
    _add = torch.ops.aten.add
    _ = _add._qualified_op_name, _add.Tensor._schema, _add.Tensor._name
    _ = torch.UntypedStorage._cdata


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Step out of the trace."""
    with _disable_current_modes(), without_function_modes():
        yield


@contextlib.contextmanager
def on_meta_tensors(mode: FakeTensorMode) -> Iterator[None]:
    """Run PyTorch's native kernels, to which the fake tensors of `mode` are tensors on the meta device."""
    with in_kernel_invocation_manager(mode), no_python_dispatcher():
        yield


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Call operators as a dispatch mode does: autograd and autocast do not see them."""
    with _without_autograd(), without_autocast():
        yield


@contextlib.contextmanager
def plain_cpu_kernels() -> Iterator[None]:
    """Switch PyTorch's CPU libraries off. It chooses among them by size, and each question would narrow the range."""
    with contextlib.ExitStack() as undo:
        for is_enabled, set_enabled in _CPU_LIBRARIES:
            undo.callback(set_enabled, is_enabled())
            set_enabled(False)
        yield


def expression_of(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """The sympy expression of a symbolic number. `node.expr` would look for replaced symbols, and a trace has none."""
    return number.node._expr


def storage_id(tensor: torch.Tensor) -> int:
    """A number that tensors share if they share a storage. It is that storage's for as long as the storage lives."""
    return int(tensor.untyped_storage()._cdata)


def schema_of(operator: Any) -> torch.FunctionSchema:
    """The arguments and results that one overload of an operator declares."""
    schema: torch.FunctionSchema = operator._schema
    return schema


def is_composite(operator: Any) -> bool:
    """Whether PyTorch defines it by other operators."""
    return bool(operator.has_kernel_for_dispatch_key(_DispatchKey.CompositeImplicitAutograd))


def operator_behind(function: Any) -> Any:
    """The operator that a function from `custom_op` or `triton_op` calls. Anything else is returned as it is."""
    return function._opoverload if isinstance(function, CustomOpDef) else function


def python_kernel(func: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """The Python function behind an operator from `custom_op`, `triton_op` or `Library.impl`."""
    if isinstance(func, OpOverloadPacket) and not func._qualified_op_name.startswith("aten::"):
        names = func.overloads()
        which = names[0] if len(names) == 1 else _resolve_overload(func._qualified_op_name, *args, **kwargs)
        func = getattr(func, which)
    if not isinstance(func, OpOverload) or func.namespace in ("aten", "prims", "prim", "profiler", OWN_NAMESPACE):
        return None
    if (definition := OPDEFS.get(func._name)) is not None:
        return definition._backend_fns.get("cuda") or definition._backend_fns.get(None)  # type: ignore[no-any-return]
    for key in ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd"):
        if f"{func._name.replace('::', '/')}/{key}" in _python_kernels:
            kernel = torch.library.get_kernel(func, "CUDA")  # A GPU runs the first of these that the operator has.
            return functools.partial(kernel.call_boxed, _NO_KEYS)
    return None


def attribute_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts in which an assignment to an attribute of `module` may land."""
    return vars(module), module._parameters, module._buffers, module._modules


def calls_of(additional_inputs: Any) -> list[tuple[Any, Any]]:
    """The (args, kwargs) that were added to a `torch.export.AdditionalInputs`."""
    with TORCH.required():
        return list(additional_inputs._examples)


def onnx_exporter() -> tuple[Any, Any]:
    """The exporter's classes `OpRecorder` and `SymbolicTensor`. They are slow to import, and often not needed."""
    with TORCH.required():
        from torch.onnx._internal.exporter._building import OpRecorder
        from torch.onnx._internal.exporter._tensors import SymbolicTensor
    return OpRecorder, SymbolicTensor


def as_loop(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a `_foreach` operator by PyTorch's general kernel, which calls an ordinary operator for each tensor."""
    return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def scripted_source(script: Any) -> Callable[..., Any] | None:
    """The Python function that `torch.jit.script` made a TorchScript function from.

    It is None for the result of `torch.jit.trace`, which keeps only the branches that its own example took.
    """
    source = getattr(script, "_torchdynamo_inline", None)
    if source is None:
        return None
    is_scripted = torch.jit._state._jit_caching_layer.get(source) == script.qualified_name
    return source if is_scripted else None


def interpret_script(script: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a TorchScript function operator by operator, with none of TorchScript's optimisations."""
    rest = [kwargs.get(one.name, one.default_value) for one in script.schema.arguments[len(args) :]]
    return torch._C._jit_interpret_graph(script.inlined_graph, (*args, *rest))  # type: ignore[attr-defined]
