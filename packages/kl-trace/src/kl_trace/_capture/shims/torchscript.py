"""Traces a function of `torch.jit.script` through its Python source.

TorchScript's interpreter would make plain numbers of the dynamic sizes. After a few calls it would also fold constants
and fuse operators, out of the recorder's sight.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import scripted_source
from kl_trace._example.origin import is_users, refusal


def patch_torchscript(patches: Patches) -> None:
    """Send each call of TorchScript to the Python function that it was made from. Refuse it if there is none."""
    for target in targets.SCRIPT_CALLS:
        patches.wrap(target, _call_source)


def _call_source(original: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    source = scripted_source(script)
    if source is None:
        raise refusal(
            f"calls {script.name!r}, which is TorchScript that no Python function stands for",
            "Call the function or the module as it was before torch.jit.trace, torch.jit.script or torch.jit.save.",
        )
    with Patches() as patches:
        # The model's code takes the branches that TorchScript has kept.
        patches.wrap_function(targets.IS_SCRIPTING, lambda _: is_users(sys._getframe(3)))
        return source(*args, **kwargs)
