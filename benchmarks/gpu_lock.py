"""Lets the processes of one benchmark take turns on the GPU, so that they can compile side by side."""

import contextlib
import fcntl
import signal
import sys

# A process that keeps the GPU for longer has hung. The alarm ends it, which frees the lock for the others.
LONGEST_TURN_SECONDS = 30

_path = None


def share(path):
    """Take turns with the other processes that name this file."""
    global _path
    _path = path


@contextlib.contextmanager
def turn():
    """Wait until no other process is in its turn. Turns do not nest, and the caller waits for the work it queues."""
    if _path is None:
        yield
        return
    with open(_path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        signal.alarm(LONGEST_TURN_SECONDS)
        try:
            yield
        finally:
            signal.alarm(0)
            fcntl.flock(file, fcntl.LOCK_UN)


def tune_inductor_in_turns():
    """Make `torch.compile` wait for its turn whenever it times a config of one of its kernels."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    CachingAutotuner.bench = turn()(CachingAutotuner.bench)


def tune_in_turns():
    """Make kernel-lens wait for its turn whenever it times candidates."""
    from kl_trace._generate import timing

    original = timing.time_in_turn
    if hasattr(original, "__wrapped__"):
        return
    for name, module in list(sys.modules.items()):
        if name.startswith("kl_trace.") and getattr(module, "time_in_turn", None) is original:
            module.time_in_turn = turn()(original)
