"""A process that compiles generated kernels into Triton's cache. It is run as a script, and imports only Triton.

It reads pickles from its standard input: first what it needs to know of its parent, and then one job after another.
It answers each job with one byte, and ends with its input.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import pickle
import sys
from typing import Any


def load_kernel(name: str, text: str, **more_globals: Any) -> Any:
    """The last function of the module `text`. Triton reads source through `linecache`, so it needs no file."""
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": name, **more_globals}
    exec(compile(text, name, "exec"), scope)
    return list(scope.values())[-1]


def _serve() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # Triton prints when the assembler fails.
    sys.path[:], triton_file, triton_key = pickle.load(sys.stdin.buffer)
    import triton

    if triton.__file__ != triton_file:
        return
    triton.runtime.cache.triton_key = lambda: triton_key  # Hashing all of Triton again would take a second.

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, text, specialisation, source_hash, target, options = pickle.load(sys.stdin.buffer)
        with contextlib.suppress(Exception):  # The parent then compiles the kernel itself, and gets the error.
            source = triton.compiler.ASTSource(load_kernel(name, text), *specialisation)
            source.hash = lambda known=source_hash: known
            triton.compile(source, target=target, options=options)
        os.write(answers, b".")


if __name__ == "__main__":
    _serve()
