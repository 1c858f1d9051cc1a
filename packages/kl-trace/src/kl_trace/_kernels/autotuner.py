"""Compiles the configs of a user's autotuner side by side. Triton would compile each one just before it times it."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.triton_api import AsyncCompileMode, Autotuner, Config, JITFunction
from kl_trace._kernels.compiler import parsing_in_turn


def compile_configs_together(patches: Patches) -> None:
    """Whenever an autotuner starts to time its configs, have all of them compiled first."""
    timed: dict[Autotuner, Any] = {}  # The arguments that each tuner timed last. Each of its calls has new ones.

    def time_config(original: Callable[..., Any], tuner: Autotuner, *args: Any, config: Config, **kwargs: Any) -> Any:
        if timed.get(tuner) is not tuner.nargs:
            timed[tuner] = tuner.nargs
            # A failure shows again when its config is timed. In a copied context, it cannot leave Triton's mode on.
            with contextlib.suppress(Exception):
                contextvars.copy_context().run(_compile_all, tuner, args, kwargs)
        return original(tuner, *args, config=config, **kwargs)

    patches.wrap(targets.TIME_CONFIG, time_config)


def _compile_all(tuner: Autotuner, args: Any, kwargs: dict[str, Any]) -> None:
    inner = tuner.fn
    while not isinstance(inner, JITFunction):
        if isinstance(inner, Autotuner):  # It would choose among launches that do nothing.
            return
        inner = inner.fn
    # A hook may change the arguments, as it does the block of a descriptor, and so what is compiled.
    configs = [config for config in tuner.prune_configs(kwargs) if config.pre_hook is None]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    with parsing_in_turn(), contextlib.ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)
        with AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                tuner.fn.run(*args, **{**kwargs, "warmup": True}, **config.all_kwargs())
