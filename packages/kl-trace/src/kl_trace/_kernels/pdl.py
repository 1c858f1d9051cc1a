"""Lets a launch be set up while the one before it still runs (programmatic dependent launch).

Every thread starts by waiting until the previous kernel has finished and its writes are visible.
So a kernel touches no memory earlier than it would have, and only the launch latency overlaps.
A generated kernel may wait later, once it has loaded weights, which nothing writes.
"""

from __future__ import annotations

import os
import re

_ENTRY = re.compile(r"^\.visible \.entry [^{]*\{\n(?:[ \t]*(?:\.(?:reg|local|shared)\b[^\n]*|//[^\n]*)?\n)*", re.M)
_RELEASE = "\tgriddepcontrol.launch_dependents;\n"
_WAIT = "\tgriddepcontrol.wait;\n"
_MUCH_SHARED_BYTES = 48 << 10


def overlap_is_on() -> bool:
    """Whether launches may overlap. `KERNEL_LENS_PDL=0` says no."""
    return os.environ.get("KERNEL_LENS_PDL") != "0"


def add_wait(ptx: str, shared_bytes: int, *, trusted: bool = False) -> str | None:
    """The PTX with the wait at its entry, or None if that would not be enough.

    The assembler may move a non-coherent load above the wait. A `trusted` kernel that has a wait keeps its own.

    A kernel with much shared memory lets no later one start early. A later one like it would be placed on the few
    processors that still have room, and then run on those alone.
    """
    if re.search(r"\bld\.[\w.:]*\bnc\b|\bldu\.", ptx) or len(_ENTRY.findall(ptx)) != 1:
        return None
    added = ""
    if shared_bytes <= _MUCH_SHARED_BYTES:
        added += _RELEASE
    if not (trusted and "griddepcontrol.wait" in ptx):
        added += _WAIT
    return _ENTRY.sub(lambda entry: entry[0] + added, ptx)
