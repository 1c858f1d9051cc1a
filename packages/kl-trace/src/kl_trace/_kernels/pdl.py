"""Lets a launch be set up while the one before it still runs (programmatic dependent launch).

Every thread starts by waiting until the previous kernel has finished and its writes are visible.
So a kernel touches no memory earlier than it would have, and only the launch latency overlaps.
"""

from __future__ import annotations

import re

_ENTRY = re.compile(r"^\.visible \.entry [^{]*\{\n(?:[ \t]*(?:\.(?:reg|local|shared)\b[^\n]*|//[^\n]*)?\n)*", re.M)
_PROLOGUE = "\tgriddepcontrol.launch_dependents;\n\tgriddepcontrol.wait;\n"


def add_wait(ptx: str) -> str | None:
    """The PTX with the wait at its entry, or None if that would not be enough.

    The assembler may move a non-coherent load above the wait.
    """
    if re.search(r"\bld\.[\w.:]*\bnc\b|\bldu\.", ptx) or len(_ENTRY.findall(ptx)) != 1:
        return None
    return _ENTRY.sub(lambda entry: entry[0] + _PROLOGUE, ptx)
