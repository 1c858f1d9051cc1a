"""Named worker processes, each with caches of its own that begin empty, and the time that they are given."""

import math
import multiprocessing
import os
import shutil
import subprocess
import time
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass

import worker
from systems import ROOT


@dataclass(frozen=True)
class Deadline:
    """A time on the monotonic clock, which is infinite if there is no limit."""

    end: float

    @classmethod
    def after(cls, seconds):
        """The deadline in `seconds` from now, or no limit for None."""
        return cls(math.inf if seconds is None else time.monotonic() + seconds)

    def within(self, seconds):
        """This deadline, or the one in `seconds` from now if that is earlier."""
        return Deadline(min(self.end, time.monotonic() + seconds))

    def left(self):
        """The seconds that are left, as a timeout."""
        return None if self.end == math.inf else max(self.end - time.monotonic(), 0)

    def has_passed(self):
        """Whether no time is left."""
        return self.left() == 0


class Processes:
    def __init__(self, folder):
        self.folder, self._pools, self._ended = folder, {}, []

    def ask(self, process, function, *arguments):
        """The process's name is that of its cache's folder, in which AOTInductor takes no space."""
        if process not in self._pools:
            cache, spawn = str(self.folder / process), multiprocessing.get_context("spawn")
            self._pools[process] = ProcessPoolExecutor(1, spawn, worker.start, (cache,))
        try:
            return self._pools[process].submit(function, *arguments)
        except BrokenExecutor as error:  # The process has crashed.
            failed = Future()
            failed.set_exception(error)
            return failed

    def ask_once(self, process, function, *arguments):
        """The process then ends, which gives its GPU memory back."""
        future = self.ask(process, function, *arguments)
        self._pools.pop(process).shutdown(wait=False)
        return future

    def script(self, *command, **options):
        """Run a program that may import from tests/. Scripts share their caches. `options` go to `subprocess.run`."""
        path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
        caches = {name: str(self.folder / "scripts" / name) for name in ("KERNEL_LENS_CACHE_DIR", "TRITON_CACHE_DIR")}
        variables = {**os.environ, **caches, "PYTHONPATH": path}
        return subprocess.run(command, env=variables, stdout=subprocess.PIPE, **options)

    def on_tensorrt(self, python, bundle, **options):
        """Run tensorrt_worker.py in the interpreter `python`, on an exported bundle and the case beside it."""
        script = ROOT / "benchmarks" / "tensorrt_worker.py"
        return self.script(python, script, bundle, f"{bundle}.npz", self.folder / "gpu.lock", **options)

    def end(self, process):
        """Wait until it has given its GPU memory back. Its cache stays."""
        self._pools.pop(process).shutdown()
        self._ended.append(process)

    def kill(self, process):
        """End it in the middle of its work, if it still runs. Its cache stays, and `ask` would start it anew."""
        if pool := self._pools.pop(process, None):
            for child in list(pool._processes.values()):
                child.kill()
            pool.shutdown(wait=False)
            self._ended.append(process)

    def close(self):
        """Their caches go too, since each holds a copy of a model's weights."""
        for process in list(self._pools):
            self.kill(process)
        for process in self._ended:
            shutil.rmtree(self.folder / process, ignore_errors=True)
        self._ended = []
