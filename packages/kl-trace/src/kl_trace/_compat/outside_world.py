"""The attributes through which a model's code reads the clock, opens a file, or finds out that it is traced."""

from __future__ import annotations

import builtins
import io
import time

import torch

from kl_trace._compat.patches import PatchTarget
from kl_trace._compat.versions import TORCH

CLOCKS = [
    PatchTarget(time, name + suffix)
    for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
    for suffix in ("", "_ns")
]
CALENDARS = {PatchTarget(time, name): 0 for name in ("localtime", "gmtime", "ctime", "asctime")} | {
    PatchTarget(time, "strftime"): 1
}
"""Each reads the clock if it gets this many arguments."""

OPENERS = [PatchTarget(builtins, "open"), PatchTarget(io, "open")]
SIZE_ATTRIBUTES = PatchTarget(torch.SymInt, "__getattr__")

with TORCH.required():
    from torch._subclasses.fake_tensor import is_fake

IS_FAKE = is_fake
