"""The attributes through which a model's code reads the clock, opens a file, or finds out that it is traced."""

from __future__ import annotations

import builtins
import io
import json
import time

import torch

from kl_trace._compat.patches import PatchTarget
from kl_trace._compat.versions import TORCH

CLOCKS = [
    PatchTarget(time, name + suffix)
    for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
    for suffix in ("", "_ns")
]
CALENDARS = {
    PatchTarget(time, "localtime"): 0,
    PatchTarget(time, "gmtime"): 0,
    PatchTarget(time, "ctime"): 0,
    PatchTarget(time, "asctime"): 0,
    PatchTarget(time, "strftime"): 1,
}
"""The functions that convert a time, each with the number of arguments at which it reads the clock instead.

`time.ctime()` reads the clock, and `time.ctime(seconds)` does not.
"""

JSON_ENCODE = PatchTarget(json.JSONEncoder, "encode")
OPENERS = [PatchTarget(builtins, "open"), PatchTarget(io, "open")]
SIZE_ATTRIBUTES = PatchTarget(torch.SymInt, "__getattr__")

with TORCH.required():
    from torch._subclasses.fake_tensor import is_fake

IS_FAKE = is_fake
