"""Keeps sizes symbolic through the plain Python that host code applies to them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from kl_core import Expr
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._example.origin import is_users, origin, refusal, trace_only
from kl_trace._sizes.shape_env import SizeEnv

_NUMBERS = (torch.SymInt, torch.SymFloat)


class NeedsPlainSizes(BaseException):
    """The code at `origin` hashes these sizes. A cache must not keep a symbol, so trace again with numbers."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__()
        self.names = names
        self.origin = origin()


def _from_model() -> bool:
    """Whether the caller of the patched function is the model's code."""
    return is_users(sys._getframe(3))


def patch_host_math(patches: Patches, env: SizeEnv) -> None:
    """Let `min`, `max`, `math.sqrt` and the like take symbolic sizes."""

    def extreme(symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            items = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
            for item in items:
                if isinstance(item, _NUMBERS) and not kwargs and _from_model():
                    if all(isinstance(other, (int, torch.SymInt)) for other in items):
                        return functools.reduce(symbolic, items)
                    break
            return original(*args, **kwargs)

        return choose

    def unary(method: str) -> Callable[..., Any]:
        def apply(original: Callable[..., Any], n: Any) -> Any:
            if isinstance(n, _NUMBERS):
                return getattr(torch.sym_float(n), method)()
            return original(n)

        return apply

    def next_power_of_2(original: Callable[..., Any], n: Any) -> Any:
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

    def hash_size(original: Callable[..., Any], n: torch.SymInt) -> Any:
        if env.operators or not _from_model():
            return original(n)
        names = env.symbols.expr(n).symbols
        if names & env.reads:
            raise refusal("hashes a value that depends on the data", "Do not use it as a key or in a cached call.")
        if names:
            raise trace_only(NeedsPlainSizes(names))
        return hash(int(n))

    patches.wrap(targets.MIN, extreme(torch.sym_min))
    patches.wrap(targets.MAX, extreme(torch.sym_max))
    patches.wrap(targets.SQRT, unary("__sym_sqrt__"))
    patches.wrap(targets.LOG2, unary("__sym_log2__"))
    patches.wrap(targets.NEXT_POWER_OF_2, next_power_of_2)
    patches.set(targets.SIZE_BIT_LENGTH, bit_length)
    patches.set(targets.SIZE_DIVMOD, lambda top, bottom: (top // bottom, top % bottom))
    patches.wrap(targets.SIZE_HASH, hash_size)
    # In PyTorch 2.11, pooling asks whether its stride divides the size, though the answer changes nothing.
    patches.wrap(targets.POOLING_DIVISION, lambda _, top, bottom: top // bottom)
