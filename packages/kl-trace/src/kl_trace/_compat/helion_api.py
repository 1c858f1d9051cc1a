"""Every private name of Helion that the tracer uses. Helion is optional, so nothing here imports it."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kl_trace._compat.patches import Patches, PatchTarget
from kl_trace._compat.versions import Requirement

HELION = Requirement("Helion", "helion", ("1.5", "1.6"))


def _kernel_module() -> Any:
    return sys.modules.get("helion.runtime.kernel")


def is_imported() -> bool:
    """Whether anything in this process has imported Helion."""
    return _kernel_module() is not None


def kernel_calls() -> tuple[PatchTarget, PatchTarget]:
    """The call of a `helion.Kernel`, and that of one which `bind` has specialised for some arguments."""
    return PatchTarget(_kernel_module().Kernel, "__call__"), PatchTarget(_kernel_module().BoundKernel, "__call__")


def constexpr_type() -> Any:
    """`hl.constexpr`, which marks a parameter or wraps an argument."""
    return _kernel_module().ConstExpr


def constexpr_parameters(kernel: Any) -> list[bool]:
    """For each parameter of a kernel, whether it is annotated as `hl.constexpr`."""
    return [annotation is constexpr_type() for annotation in kernel._annotations]


def chosen_config(bound: Any) -> Any:
    """The config that a bound kernel runs with. None if Helion would first search for one."""
    return bound._implicit_config()


def needs_exact_sizes(bound: Any) -> bool:
    """Whether the kernel's code is right only for the sizes and strides that it was bound for."""
    return bool(bound.settings.static_shapes or "input_tensor_metadata" in bound.env.compiler_fact_specialization_facts)


def facts_relied_on(bound: Any, args: Sequence[Any]) -> Any:
    """What the kernel's code assumes of these arguments beyond their types, such as that two sizes are equal.

    Helion reuses the code for all arguments that give the same answer. With symbolic sizes, asking leaves guards.
    """
    module = _kernel_module()
    name = "tensor_property_value" if hasattr(module, "tensor_property_value") else "_tensor_property"  # As in 1.5.
    read = getattr(module, name)
    # That function makes each size a plain int, which would fix it.
    read_symbolic = types.FunctionType(read.__code__, {**read.__globals__, "int": torch.sym_int})
    with Patches() as patches:
        patches.wrap(PatchTarget(module, name), lambda _, *args: read_symbolic(*args))
        return bound.kernel._stable_specialization_extra_results(args, bound._base_spec_key)


def default_launcher() -> Callable[..., Any]:
    """The function by which Helion's generated host code launches a Triton kernel."""
    return sys.modules["helion.runtime"].default_launcher  # type: ignore[no-any-return]
