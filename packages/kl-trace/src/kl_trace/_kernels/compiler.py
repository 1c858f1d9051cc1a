"""Compiles bindings into cubins with Triton, several at a time."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kl_core import TraceError, cache_dir, logger
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.triton_api import (
    Autotuner,
    Config,
    get_cache_manager,
    get_ptx_version_from_options,
    knobs,
    make_backend,
    triton_key,
)
from kl_trace._ir.call import KernelCall
from kl_trace._ir.dependencies import content_key
from kl_trace._kernels.archs import Arch
from kl_trace._kernels.binding import Binding, bind_exactly
from kl_trace._kernels.effects import Effects, analyse
from kl_trace._kernels.pdl import add_wait
from kl_trace._kernels.source import digest, generated_source
from kl_trace._kernels.wgmma import with_full_waits
from kl_trace._kernels.workers import Workers

_REGISTER_COUNT = re.compile(rb"\x04\x2f\x08\x00....(....)", re.S)  # The record EIATTR_REGCOUNT of a cubin.
_QUIET_SECONDS = 10
_PROGRESS_LINES = 4  # The most lines that a quick batch of compiles logs.


@contextlib.contextmanager
def triton_settings() -> Iterator[None]:
    """Make Triton write to our cache, and put no paths of this machine into the cubins."""
    with knobs.cache.scope(), knobs.compilation.scope():
        if "TRITON_CACHE_DIR" not in os.environ:
            knobs.cache.dir = str(cache_dir() / "triton")
        knobs.compilation.disable_line_info = True
        yield


@contextlib.contextmanager
def parsing_in_turn() -> Iterator[None]:
    """Triton parses a kernel on each compile. Early 3.11 and 3.12 releases of Python fail if two threads do at once."""
    parse = ast.parse
    turn = threading.RLock()

    def locked(*args: Any, **kwargs: Any) -> Any:
        with turn:
            return parse(*args, **kwargs)

    with Patches() as patches:
        patches.set(targets.PARSE, locked)
        yield


@dataclass(frozen=True)
class Compiled:
    """A compiled kernel. It has the attributes of Triton's `CompiledKernel` that host code reads."""

    metadata: Any
    asm: Mapping[str, Any]
    find_effects: Callable[[], Effects]
    n_spills: int = 0

    @functools.cached_property
    def effects(self) -> Effects:
        """They are found on first use, since most cubins are only timed."""
        return self.find_effects()

    @property
    def name(self) -> str:
        return str(self.metadata.name)

    @property
    def first_ir(self) -> str:
        return str(self.asm[_first_stage(self.asm)])

    @property
    def n_regs(self) -> int:
        counts = (int.from_bytes(count, "little") for count in _REGISTER_COUNT.findall(self.asm["cubin"]))
        return max((count for count in counts if count < 256), default=0)


class Unusable(Exception):
    """A binding that does not compile or does not fit the GPU. Its text says why."""


class Compiler:
    """Compiles bindings for `archs`, and remembers the results.

    `oversized` has the autotune configs, each with its tuner, that fit only some of the GPUs that their cubins run on.
    Without `workers`, it compiles in threads of this process.
    """

    def __init__(self, archs: list[Arch], workers: Workers | None = None) -> None:
        self.archs = archs
        self._workers = workers or Workers(0)
        self.oversized: list[tuple[Autotuner, Config]] = []
        self._results: dict[str, Compiled | Unusable] = {}
        self._overlapping: dict[str, tuple[str, bytes] | None] = {}

    def on(self, archs: Iterable[Arch]) -> Compiler:
        """A compiler for some of the archs, which shares its results with this one."""
        other = copy.copy(self)
        other.archs = list(archs)
        return other

    def compile(self, bindings: Iterable[Binding]) -> None:
        bindings = list(bindings)
        for call in {binding.call for binding in bindings}:
            _require_unchanged(call)
        pending = {binding.key: binding for binding in bindings if binding.key not in self._results}
        if pending:
            triton_key()  # It hashes all of Triton, which each thread would do for itself the first time.
        reported = time.monotonic()
        step = math.ceil(len(pending) / _PROGRESS_LINES)
        with parsing_in_turn(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            futures = {pool.submit(_compile, binding, self._workers): key for key, binding in pending.items()}
            try:
                for done, future in enumerate(as_completed(futures), 1):
                    self._results[futures[future]] = future.result()
                    progress = (
                        f"Compiled {done} of {len(pending)} kernel binaries ({pending[futures[future]].call.name})"
                    )
                    if time.monotonic() - reported > _QUIET_SECONDS:
                        logger.warning("%s", progress)  # A long compile shows its progress at any log level.
                        reported = time.monotonic()
                    elif (len(pending) - done) % step == 0:
                        logger.info("%s", progress)
            finally:
                pool.shutdown(cancel_futures=True)

    def result(self, binding: Binding) -> Compiled | Unusable:
        return self._results[binding.key]

    def compile_at(self, call: KernelCall, point: Mapping[str, int], place: str) -> Compiled:
        binding = bind_exactly(call, self.archs[0], point)
        self.compile([binding])
        result = self.result(binding)
        if isinstance(result, Unusable):
            raise unusable(binding, place, result)
        return result

    def prepare_overlap(self, bindings: Iterable[Binding]) -> None:
        pending = {binding.key: binding for binding in bindings}
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            self._overlapping.update(zip(pending, pool.map(self._add_wait, pending.values()), strict=True))

    def overlapping(self, binding: Binding) -> tuple[str, bytes] | None:
        """The PTX and the cubin of a form that may be launched early, if one was prepared."""
        return self._overlapping.get(binding.key)

    def _add_wait(self, binding: Binding) -> tuple[str, bytes] | None:
        compiled = self.result(binding)
        assert isinstance(compiled, Compiled)
        if binding.arch.number < 90 or compiled.metadata.launch_cooperative_grid:
            return None
        trusted = bool(generated_source(binding.call.kernel))
        ptx = add_wait(compiled.asm["ptx"], compiled.metadata.shared, trusted=trusted)
        return None if ptx is None else _assemble(binding, compiled.metadata, ptx)


def _assemble(binding: Binding, metadata: Any, ptx: str) -> tuple[str, bytes]:
    """The final PTX and the cubin of a compiled binding whose PTX has been edited. Triton's cache keeps the cubin.

    The PTX gets the `.version` of this process's ptxas, since ptxas rejects a newer one. Cached PTX can have another:
    `torch.compile` switches Triton to PyTorch's ptxas, and Triton stores what follows under the old ptxas's key.
    """
    backend = make_backend(binding.arch.target)
    options = backend.parse_options(binding.options)
    major, minor = divmod(get_ptx_version_from_options(options, binding.arch.number), 10)
    ptx = re.sub(r"^\.version .*", f".version {major}.{minor}", ptx, count=1, flags=re.M)
    cache = get_cache_manager(digest(metadata.hash, ptx))
    if (path := cache.get_file("edited.cubin")) is None:
        path = cache.put(backend.make_cubin(ptx, {}, options, binding.arch.number), "edited.cubin")
    return ptx, Path(path).read_bytes()


def unusable(binding: Binding, place: str, reason: Unusable) -> TraceError:
    """The error for a launch at `place` whose kernel does not compile or does not fit the GPU."""
    error = TraceError(
        f"Kernel {binding.call.name!r}, launched at {place}, is not usable on {binding.arch.name}: {reason}",
        "Fix the kernel, choose smaller blocks or a lower num_stages, or compile for another arch.",
    )
    error.__cause__ = reason.__cause__
    return error


def _require_unchanged(call: KernelCall) -> None:
    """Triton reads a kernel's globals when it compiles, which here is after `forward` has returned."""
    for function, key in call.functions:
        if content_key(function) != key:
            raise TraceError(
                f"A global or a helper of kernel {function.__name__!r} changes while the model runs.",
                "Pass it to the kernel as a tl.constexpr argument.",
            )


def _compile(binding: Binding, workers: Workers) -> Compiled | Unusable:
    try:
        kernel = workers.compile(binding)
    except OSError:
        raise
    except Exception as error:  # The front end, the passes and the assembler each have errors of their own.
        failure = Unusable(f"{type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure
    metadata = kernel.metadata
    arch = binding.arch
    # A generated kernel always has a smaller config. A user's may have been written for the named GPU alone.
    limit = arch.shared_bytes if generated_source(binding.call.kernel) else arch.own_shared_bytes
    if metadata.shared > limit:
        return Unusable(f"it needs {metadata.shared} bytes of shared memory, and a block may have {limit}.")
    if metadata.num_warps > 32 or (getattr(metadata, "tmem_size", 0) or 0) > 512:
        return Unusable("it needs more threads or tensor memory than a block may have.")
    if metadata.profile_scratch_size:
        return Unusable("it is instrumented for profiling.")
    stage = _first_stage(kernel.asm)
    path = next(path for name, path in kernel.metadata_group.items() if name.endswith(f".{stage}"))
    asm = kernel.asm
    if generated_source(binding.call.kernel) and (ptx := with_full_waits(asm["ptx"])):
        ptx, cubin = _assemble(binding, metadata, ptx)
        asm = {**asm, "ptx": ptx, "cubin": cubin}
    return Compiled(metadata, asm, functools.partial(analyse, path, binding.arch))


def _first_stage(asm: Mapping[str, Any]) -> str:
    """A Gluon kernel has no Triton IR: it starts at the stage after it."""
    return "ttir" if "ttir" in asm else "ttgir"
