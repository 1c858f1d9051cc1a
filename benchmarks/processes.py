"""Named worker processes, each with caches of its own that begin empty."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import worker


class Processes:
    def __init__(self, folder):
        self._folder, self._pools, self._ended = folder, {}, []

    def ask(self, process, function, *arguments):
        """The process's name is that of its cache's folder, in which AOTInductor takes no space."""
        if process not in self._pools:
            cache, spawn = str(self._folder / process), multiprocessing.get_context("spawn")
            self._pools[process] = ProcessPoolExecutor(1, spawn, worker.start, (cache,))
        return self._pools[process].submit(function, *arguments)

    def ask_once(self, process, function, *arguments):
        """The process then ends, which gives its GPU memory back."""
        future = self.ask(process, function, *arguments)
        self._pools.pop(process).shutdown(wait=False)
        return future

    def end(self, process):
        """Wait until it has given its GPU memory back. Its cache stays."""
        self._pools.pop(process).shutdown()
        self._ended.append(process)

    def close(self):
        """Their caches go too, since each holds a copy of a model's weights."""
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        for process in (*self._pools, *self._ended):
            shutil.rmtree(self._folder / process, ignore_errors=True)
        self._pools, self._ended = {}, []
