"""Finds the host C++ compiler, and runs the commands of a build."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from kl_core import BuildError, Finding, disk_is_full

DEFAULT_TIMEOUT = 300.0
_CANDIDATES = ("g++", "c++", "clang++")
_INSTALL = "Install a C++17 compiler (`apt install g++` or `dnf install gcc-c++`), or point CXX at one."


def find_compiler() -> list[str] | None:
    """The command in `CXX`, or else the first usual compiler on the path."""
    chosen = os.environ.get("CXX", "").strip()
    if chosen:
        # CXX may be a path that holds spaces, or a command with flags.
        commands = [[chosen]]
        with contextlib.suppress(ValueError):  # A path may hold a lone quote.
            commands.append(shlex.split(chosen))
    else:
        commands = [[name] for name in _CANDIDATES]
    for program, *flags in commands:
        if found := shutil.which(program):
            return [os.path.abspath(found), *flags]
    return None


def check_compiler() -> Finding:
    """Whether this host has a C++ compiler."""
    command = find_compiler()
    if command is not None:
        return Finding("C++ compiler", True, shlex.join(command), "build")
    tried = f"CXX={os.environ['CXX']}" if os.environ.get("CXX") else ", ".join(_CANDIDATES)
    return Finding("C++ compiler", False, f"not found (tried {tried})", "build", _INSTALL)


def _timeout() -> float:
    text = os.environ.get("KERNEL_LENS_BUILD_TIMEOUT")
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or DEFAULT_TIMEOUT)) < 1e6:
            return seconds
    raise BuildError(f"KERNEL_LENS_BUILD_TIMEOUT is {text!r}.", "Set it to a number of seconds above 0.")


def run_phase(phase: str, command: Sequence[str], folder: Path, log: Path) -> None:
    """Run `command` in `folder`, and add it and its output to `log`."""
    seconds = _timeout()
    with log.open("ab", buffering=0) as file:
        file.write(f"[{phase}] {shlex.join(command)}\n".encode(errors="backslashreplace"))
        start = file.tell()
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, "TMPDIR": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        except OSError as error:
            raise BuildError(f"The {phase} phase could not start {command[0]}: {error}.", _INSTALL) from None
    try:
        status = process.wait(seconds)
    except BaseException as error:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        if not isinstance(error, subprocess.TimeoutExpired):
            raise
        raise BuildError(
            f"The {phase} phase of the plugin library timed out after {seconds:g} s. Its log is {log}.",
            "Raise KERNEL_LENS_BUILD_TIMEOUT (seconds), or choose another compiler with CXX.",
        ) from None
    if status != 0:
        output = log.read_bytes()[start:].decode(errors="replace").strip()
        if disk_is_full(folder) or "No space left" in output:
            raise BuildError(
                f"The disk is full, so the {phase} phase of the plugin library failed in {folder}.",
                "Free some space, or point KERNEL_LENS_CACHE_DIR at another folder.",
            )
        raise BuildError(
            f"The {phase} phase of the plugin library failed with status {status}:\n{output[:1500]}",
            f"The command and all its output are in {log}. Check that CXX is g++ 9 or newer.",
        )
