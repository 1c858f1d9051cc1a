"""Keeps a module unchanged while it is traced or run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from kl_trace._capture.python_state.snapshot import Snapshot
from kl_trace._compat.patches import Patches


@contextlib.contextmanager
def frozen_module(module: torch.nn.Module) -> Iterator[Snapshot]:
    """Run the module for inference inside the block, and leave its attributes as they were.

    `requires_grad` is turned off meanwhile, since libraries choose their training kernels by it, even under `no_grad`.
    """
    snapshot = Snapshot(module)
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    with Patches() as patches:
        snapshot.watch_other_threads(patches)
        for parameter in trainable:
            parameter.requires_grad_(False)
            patches.callback(parameter.requires_grad_, True)
        patches.callback(snapshot.restore)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield snapshot
