"""Lets a launch be set up while the one before it still runs (programmatic dependent launch).

Every thread starts by waiting until the previous kernel has finished and its writes are visible.
So a kernel touches no memory earlier than it would have, and only the launch latency overlaps.
A generated kernel may wait later, once it has loaded weights, which nothing writes.
"""

from __future__ import annotations

import os
import re

_ENTRY = re.compile(r"^\.visible \.entry [^{]*\{\n(?:[ \t]*(?:\.(?:reg|local|shared)\b[^\n]*|//[^\n]*)?\n)*", re.M)
_RELEASE, _WAIT = "\tgriddepcontrol.launch_dependents;\n", "\tgriddepcontrol.wait;\n"


def overlap_is_on() -> bool:
    """Whether launches may overlap. `KERNEL_LENS_PDL=0` says no."""
    return os.environ.get("KERNEL_LENS_PDL") != "0"


def add_wait(ptx: str, *, trusted: bool = False) -> str | None:
    """The PTX with the wait at its entry, or None if that would not be enough.

    The assembler may move a non-coherent load above the wait. A `trusted` kernel that has a wait keeps its own.
    """
    if re.search(r"\bld\.[\w.:]*\bnc\b|\bldu\.", ptx) or len(_ENTRY.findall(ptx)) != 1:
        return None
    waits = trusted and "griddepcontrol.wait" in ptx
    return _ENTRY.sub(lambda entry: entry[0] + _RELEASE + _WAIT * (not waits), ptx)
