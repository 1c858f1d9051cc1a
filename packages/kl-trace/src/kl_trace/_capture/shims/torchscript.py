"""Traces a TorchScript function through its Python source, or else through its graph.

The source comes first, since the graph makes plain numbers of the dynamic sizes that it reads. An ordinary call would
not do: after a few of them, TorchScript folds constants and fuses operators out of the recorder's sight.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import interpret_script, scripted_source
from kl_trace._example.origin import is_users, refusal


def patch_torchscript(patches: Patches) -> None:
    """Trace each call of a TorchScript function. Refuse a module's method, which may change the module unseen."""
    for target in targets.SCRIPT_CALLS:
        patches.wrap(target, _trace_call)


def _trace_call(original: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(script, torch.ScriptMethod):
        raise refusal(
            f"calls {script.name!r} of a TorchScript module",
            "Call the module as it was before torch.jit.trace, torch.jit.script or torch.jit.save.",
        )
    source = scripted_source(script)
    if source is None:
        return interpret_script(script, args, kwargs)
    with Patches() as patches:
        # The model's code takes the branches that TorchScript has kept.
        patches.wrap_function(targets.IS_SCRIPTING, lambda _: is_users(sys._getframe(3)))
        return source(*args, **kwargs)
