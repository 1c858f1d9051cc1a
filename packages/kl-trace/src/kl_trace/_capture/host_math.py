"""Keeps sizes symbolic through the plain Python that host code applies to them."""

from __future__ import annotations

import builtins
import functools
import math
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton

from kl_core import Expr
from kl_trace._compat.patches import Patches
from kl_trace._origin import is_users, origin, refusal, trace_only
from kl_trace._sizes.shape_env import SizeEnv

_NUMBERS = (torch.SymInt, torch.SymFloat)
_RANDOM = {
    module: [
        name
        for name in module.__all__
        if isinstance(getattr(getattr(module, name), "__self__", None), (random.Random, np.random.RandomState))
        and not name.endswith(("seed", "state"))
    ]
    for module in (random, np.random)
} | {torch: ["seed"]}


class NeedsPlainSizes(BaseException):
    """The code at `origin` hashes these sizes. A cache must not keep a symbol, so trace again with numbers."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__()
        self.names, self.origin = names, origin()


def _from_model() -> bool:
    """Whether the caller of the patched function is the model's code."""
    return is_users(sys._getframe(3))


def patch_host_math(patches: Patches, env: SizeEnv) -> None:
    def extreme(symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        def choose(original: Any, *args: Any, **kwargs: Any) -> Any:
            items = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
            for item in items:
                if isinstance(item, _NUMBERS) and not kwargs and _from_model():
                    if all(isinstance(other, (int, torch.SymInt)) for other in items):
                        return functools.reduce(symbolic, items)
                    break
            return original(*args, **kwargs)

        return choose

    def unary(method: str) -> Callable[..., Any]:
        return lambda original, n: getattr(torch.sym_float(n), method)() if isinstance(n, _NUMBERS) else original(n)

    def next_power_of_2(original: Any, n: Any) -> Any:
        if not isinstance(n, torch.SymInt):
            return original(n)
        low, high = (original(max(end, 0)) for end in env.bounds(n))
        return env.define(Expr.call("next_power_of_2", env.symbols.expr(n)), low, high)

    def bit_length(n: torch.SymInt) -> Any:
        low, high = env.bounds(n)
        if low < 0:
            return int(n).bit_length()
        above = Expr.call("next_power_of_2", Expr.call("add", env.symbols.expr(n), 1))
        return env.define(Expr.call("round", Expr.call("log2", above)), low.bit_length(), high.bit_length())

    def hash_size(original: Any, n: torch.SymInt) -> Any:
        if env.operators or not _from_model():
            return original(n)
        names = env.symbols.expr(n).symbols
        if names & env.reads:
            raise refusal("hashes a value that depends on the data", "Do not use it as a key or in a cached call.")
        if names:
            raise trace_only(NeedsPlainSizes(names))
        return hash(int(n))

    def as_text(original: Any, n: Any) -> Any:
        if not env.operators and _from_model() and env.symbols.expr(n).symbols & env.reads:
            env.unless_it_fails.append(refusal("makes text of a value that depends on the data", "Take that line out."))
        return original(n)

    def draw(original: Any, *args: Any, **kwargs: Any) -> Any:
        if _from_model():
            raise refusal("draws a random number on the host", "Pass the seed to the model as a tensor input.")
        return original(*args, **kwargs)

    patches.wrap(builtins, "min", extreme(torch.sym_min))
    patches.wrap(builtins, "max", extreme(torch.sym_max))
    patches.wrap(math, "sqrt", unary("__sym_sqrt__"))
    patches.wrap(math, "log2", unary("__sym_log2__"))
    # Libraries import this function by name, so the patch goes inside it.
    patches.wrap(triton.next_power_of_2, "fn", next_power_of_2)
    patches.set(torch.SymInt, "bit_length", bit_length)
    patches.wrap(torch.SymInt, "__hash__", hash_size)
    for kind in _NUMBERS:
        patches.wrap(kind, "__repr__", as_text)
    # In PyTorch 2.11, pooling asks whether its stride divides the size, though the answer changes nothing.
    patches.wrap(torch._meta_registrations, "div_rtn", lambda _, top, bottom: top // bottom)
    for module, names in _RANDOM.items():
        for name in names:
            patches.wrap(module, name, draw)
