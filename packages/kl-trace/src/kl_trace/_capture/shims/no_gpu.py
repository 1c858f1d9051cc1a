"""Answers what host code asks about the GPU, where there is none."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._example.origin import refusal
from kl_trace._ir.tape import map_leaves
from kl_trace._kernels.archs import Arch

_CPU = torch.device("cpu")
_PRETENDED = {"is_cuda": True, "is_cpu": False, "device": torch.device("cuda", 0), "get_device": 0}


def pretended_answer(name: str, args: Any) -> Any:
    """What the method or attribute `name` of a CPU tensor would give on a GPU, such as True for `is_cuda`.

    Returns `NotImplemented` if the device makes no difference to it.
    """
    if args and isinstance(args[0], torch.Tensor) and name in ("cuda", *_PRETENDED):
        return _PRETENDED.get(name, args[0])
    return NotImplemented


def kept_on_cpu(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of the function `name`, with the CPU in place of the device that they ask for."""
    if name == "to":
        args = map_leaves(args, (torch.device, str), lambda where: _CPU if str(where).startswith("cuda") else where)
    if name != "device" and kwargs.get("device") is not None:
        kwargs = {**kwargs, "device": _CPU}
    return args, kwargs


def refuse_cuda_autocast(patches: Patches) -> None:
    """Refuse autocast for the GPU while the example is on the CPU.

    Autocast would pass over the CPU tensors that stand in for the GPU's, and the graph would keep float32.
    """

    def create(
        original: Callable[..., Any],
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *a: Any,
        **k: Any,
    ) -> None:
        if device_type == "cuda" and enabled:
            raise refusal(
                "turns on autocast for the GPU, and the example is on the CPU",
                "Compile on a GPU, or cast the model and its inputs instead.",
            )
        original(self, device_type, dtype, enabled, *a, **k)

    patches.wrap(targets.CREATE_AUTOCAST, create)


def pretend_gpu(patches: Patches, arch: Arch) -> None:
    """Make `torch.cuda` and Triton's driver describe a GPU of this arch."""
    major, minor = divmod(arch.number, 10)
    properties = SimpleNamespace(
        name=f"NVIDIA {arch.name}",
        major=major,
        minor=minor,
        multi_processor_count=arch.processors,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block_optin=arch.shared_bytes,
        shared_memory_per_multiprocessor=arch.shared_bytes + 1024,
        total_memory=80 << 30,
        warp_size=32,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )
    answers = {
        **dict.fromkeys(targets.CUDA_DEVICE_GUARDS, contextlib.nullcontext()),
        **dict.fromkeys(targets.CUDA_COMMANDS),
        targets.CUDA_DEVICE: 0,
        targets.CUDA_STREAM: SimpleNamespace(cuda_stream=0, synchronize=lambda: None),
        targets.CUDA_CAPABILITY: (major, minor),
        targets.CUDA_NAME: properties.name,
        targets.CUDA_PROPERTIES: properties,
        targets.CUDA_IS_CAPTURING: False,
    }
    for target, answer in answers.items():
        patches.wrap(target, lambda *_, answer=answer, **__: answer)
    limits = {
        "max_shared_mem": arch.shared_bytes,
        "max_num_regs": 65536,
        "multiprocessor_count": arch.processors,
        "warpSize": 32,
    }
    driver = SimpleNamespace(
        get_current_target=lambda: arch.target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_active_torch_device=lambda: torch.device("cuda", 0),
        utils=SimpleNamespace(get_device_properties=lambda device: limits),
    )
    patches.set(targets.ACTIVE_DRIVER, driver)
