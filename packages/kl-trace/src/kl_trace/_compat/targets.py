"""Every attribute of PyTorch, Triton and Python that a trace patches. Importing it shows that they exist.

What takes each one's place is with the code that needs it. `interpreter` patches Triton's interpreter by itself.
"""

from __future__ import annotations

import ast
import builtins
import math
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from kl_trace._compat.patches import PatchTarget
from kl_trace._compat.versions import TORCH, TRITON


def _existing(owner: Any, name: str) -> PatchTarget:
    getattr(owner, name)
    return PatchTarget(owner, name)


PARSE = _existing(ast, "parse")
MIN, MAX = _existing(builtins, "min"), _existing(builtins, "max")
SQRT, LOG2 = _existing(math, "sqrt"), _existing(math, "log2")
NUMPY_FUNCTIONS = [
    _existing(np, name) for name in ("array", "asarray", "cumprod", "cumsum", "max", "mean", "min", "prod", "sum")
]
HOST_DRAWS = [
    _existing(module, name)
    for module in (random, np.random)
    for name in module.__all__
    if isinstance(getattr(getattr(module, name), "__self__", None), (random.Random, np.random.RandomState))
    and not name.endswith(("seed", "state"))
] + [_existing(torch, "seed")]

with TRITON.required():
    import triton
    from triton.compiler import CompiledKernel
    from triton.runtime import Autotuner, JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    LAUNCH = _existing(JITFunction, "run")
    LAUNCH_INTERPRETED = _existing(InterpretedFunction, "run")
    LAUNCH_COMPILED = _existing(CompiledKernel, "__getitem__")
    TIME_CONFIG = _existing(Autotuner, "_bench")
    ACTIVE_DRIVER = _existing(triton.runtime.driver, "_active")
    # Libraries import this function by name, so the patch goes inside it.
    NEXT_POWER_OF_2 = _existing(triton.next_power_of_2, "fn")

with TORCH.required():
    from torch._higher_order_ops import triton_kernel_wrap
    from torch._subclasses import fake_tensor
    from torch.nn.attention.flex_attention import flex_attention

    SIZE_ARRAYS = [PatchTarget(kind, "__array__") for kind in (torch.SymInt, torch.SymFloat, torch.SymBool)]
    SIZE_UFUNCS = [PatchTarget(kind, "__array_ufunc__") for kind in (torch.SymInt, torch.SymFloat, torch.SymBool)]
    SIZE_OPERATORS = [
        _existing(kind, f"__{name}__")
        for kind in (torch.SymInt, torch.SymFloat)
        for name in (
            *(side + name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow") for side in ("", "r")),
            *("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"),
        )
    ]
    SIZE_BIT_LENGTH = PatchTarget(torch.SymInt, "bit_length")
    SIZE_DIVMOD = PatchTarget(torch.SymInt, "__divmod__")
    SIZE_FORMATS = [_existing(kind, "__format__") for kind in (torch.SymInt, torch.SymFloat)]
    SIZE_HASH = _existing(torch.SymInt, "__hash__")
    SIZE_REPRS = [_existing(kind, "__repr__") for kind in (torch.SymInt, torch.SymFloat, torch.SymBool)]
    POOLING_DIVISION = _existing(torch._meta_registrations, "div_rtn")
    FAKE_TOLIST = _existing(fake_tensor.FakeTensor, "tolist")
    FAKE_ERROR_LOG = _existing(fake_tensor.log, "exception")
    CONVERT_MODULE = _existing(torch.nn.Module, "_apply")
    SET_MODULE_ATTRIBUTE = _existing(torch.nn.Module, "__setattr__")
    CREATE_AUTOCAST = _existing(torch.autocast, "__init__")
    ATTENTION = _existing(torch.nn.functional, "scaled_dot_product_attention")
    EMBEDDING_BAG = _existing(torch, "embedding_bag")
    ENCODER_FORWARD = _existing(torch.nn.TransformerEncoder, "forward")
    SCRIPT_CALLS = [_existing(kind, "__call__") for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod)]
    LINEAR_RESIZES = [
        _existing(torch._C._nn, name) for name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
    ]
    CUBIC_RESIZE = _existing(torch._C._nn, "upsample_bicubic2d")
    NEAREST_RESIZES = [_existing(torch._C._nn, f"upsample_nearest{rank}d") for rank in (1, 2, 3)]
    EXACT_NEAREST_RESIZES = [_existing(torch._C._nn, f"_upsample_nearest_exact{rank}d") for rank in (1, 2, 3)]
    CUDA_DEVICE_GUARDS = [_existing(torch.cuda, name) for name in ("device", "_DeviceGuard", "device_of")]
    CUDA_COMMANDS = [_existing(torch.cuda, name) for name in ("set_device", "synchronize")]
    CUDA_DEVICE = _existing(torch.cuda, "current_device")
    CUDA_STREAM = _existing(torch.cuda, "current_stream")
    CUDA_CAPABILITY = _existing(torch.cuda, "get_device_capability")
    CUDA_NAME = _existing(torch.cuda, "get_device_name")
    CUDA_PROPERTIES = _existing(torch.cuda, "get_device_properties")
    CUDA_IS_CAPTURING = _existing(torch.cuda, "is_current_stream_capturing")

    # Models import these by name, so they are rerouted.
    IS_COMPILING, COND, FLEX_ATTENTION = torch.compiler.is_compiling, torch.cond, flex_attention
    IS_SCRIPTING = torch._jit_internal.is_scripting

    EXPORTED_LAUNCHES: dict[PatchTarget, Callable[..., Any]] = {
        _existing(triton_kernel_wrap.TritonKernelWrapperMutation, "__call__"): (
            triton_kernel_wrap.triton_kernel_wrapper_mutation_dense
        ),
        _existing(triton_kernel_wrap.TritonKernelWrapperFunctional, "__call__"): (
            triton_kernel_wrap.triton_kernel_wrapper_functional_dense
        ),
    }
    """The operators by which an exported program launches a kernel, each with the function that does so directly."""

    INDUCTOR_HELPERS: dict[str, Callable[..., Any]] = {
        name.lstrip("_"): helper
        for name in (
            *("_empty_strided_cuda", "_empty_strided_cpu", "_reinterpret_tensor"),
            *("assert_size_stride", "assert_alignment", "copy_if_misaligned"),
        )
        if (helper := getattr(torch._C._dynamo.guards, name, None))
    }
    """The native functions that Inductor's output calls, as far as this version has them."""


def tuner_runs(root: Any = Autotuner) -> Iterator[PatchTarget]:
    """The `run` of `Autotuner`, and of each subclass that has one of its own."""
    if "run" in vars(root):
        yield PatchTarget(root, "run")
    for subclass in root.__subclasses__():
        yield from tuner_runs(subclass)


def best_config(tuner: Autotuner) -> PatchTarget:
    """The attribute in which host code reads what an autotuner has chosen."""
    return PatchTarget(tuner, "best_config")


def inductor_tuner_runs() -> list[PatchTarget]:
    """The `run` of Inductor's own autotuner, if anything has imported that."""
    heuristics = sys.modules.get("torch._inductor.runtime.triton_heuristics")
    with TORCH.required():
        return [_existing(heuristics.CachingAutotuner, "run")] if heuristics else []
