"""Runs a module with Triton kernels eagerly, wherever its weights are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from kl_trace._capture.shims.no_gpu import pretend_gpu
from kl_trace._compat.patches import WORLD, Patches
from kl_trace._eager.modes import AsTraced
from kl_trace._interpreter.launches import EagerLaunches
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.compiler import Compiler


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Let a module with Triton kernels run eagerly on this device.

    On the CPU, kernels run in Triton's interpreter, and host code is told of a GPU as it is in a trace.
    """
    if device.type == "cuda":
        with WORLD, torch.cuda.device(device):
            yield
        return
    with WORLD, Patches() as patches:
        compiler = Compiler(choose_archs("sm_90", device))
        EagerLaunches({}, compiler, None).install(patches)
        if not torch.cuda.is_available():
            pretend_gpu(patches, compiler.archs[0])
        patches.enter_context(AsTraced(pretend=True))
        yield
