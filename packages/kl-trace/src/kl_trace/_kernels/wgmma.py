"""Mends a race in what Triton makes of some loops of products on sm_90.

A product there runs asynchronously, and may take its left operand from registers. Triton lets such products run on
into the loop's next step, which loads those registers again. Only ptxas 13.3 and newer prevent that
(https://github.com/triton-lang/triton/issues/9433).
"""

from __future__ import annotations

import re

_READS_REGISTERS = re.compile(r"wgmma\.mma_async\S+ \{[^}]*\}, \{")
_PARTIAL_WAIT = re.compile(r"(wgmma\.wait_group\.sync\.aligned\s+)[1-9]\d*")


def with_full_waits(ptx: str) -> str | None:
    """The PTX in which each wait is for all products, or None if it has no such race."""
    if not (_PARTIAL_WAIT.search(ptx) and _READS_REGISTERS.search(ptx)):
        return None
    return _PARTIAL_WAIT.sub(r"\g<1>0", ptx)
