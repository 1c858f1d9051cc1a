"""A CUDA driver on the host, and an executor for it. Its model is `y = 2 * x + calls; calls += 1`.

Its streams are as lazy as CUDA allows: work runs only when something waits for it. So a missing wait, or memory that
is reused too early, gives wrong numbers.
"""

import collections
import ctypes
import itertools
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

from kl_core import KernelArguments, RunError

OK, Status = real.CUresult.CUDA_SUCCESS, real.CUresult
KERNEL, CONTEXT, GREEN_CONTEXT = 7, 11, 13
ATTRIBUTES = {"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0}


def at(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


def kernel(x, calls, y, count):
    at(y, count, "f4")[:] = 2 * at(x, count, "f4") + at(calls, 1, "i8")
    at(calls, 1, "i8")[:] += 1


class Node:
    def __init__(self, kind, words=(), context=CONTEXT):
        self.context = context
        self.kind, self.arguments = kind, KernelArguments([word.to_bytes(8, "little") for word in words])


class Driver:
    """`failing` has the calls that fail, with their statuses. `counts` has how often each was made."""

    def __init__(self):
        self.failing, self.counts = {}, collections.Counter()
        self.memory, self.graphs, self.executables, self.captures = {}, {}, {}, {}
        self._queues, self._done = collections.defaultdict(list), collections.Counter()
        self._events, self._handles, self._progress = {}, itertools.count(100), threading.Condition()
        self._freed, self._contexts = [], {}

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)
        function = getattr(self, f"_{name}", None)
        assert function is not None, f"the stand-in has no {name}"

        def call(*arguments):
            self.counts[name] += 1
            if name in self.failing:
                return (self.failing[name],) if name.endswith("SetParams") else (self.failing[name], None)
            result = function(*arguments)
            return result if isinstance(result, tuple) else (OK,) if result is None else (OK, result)

        return call

    def put(self, stream, work):
        assert stream not in self.captures
        self._queues[max(int(stream), 1)].append(work)

    def launch(self, stream, *words):
        if stream in self.captures:
            self.captures[stream].append(Node("KERNEL", words, self._contexts.get(stream, CONTEXT)))
        else:
            self.put(stream, lambda: kernel(*words))

    def is_idle(self, stream):
        return self._done[max(stream, 1)] == len(self._queues[max(stream, 1)])

    def _run(self, stream, end):
        with self._progress:
            while self._done[stream] < end:
                self._queues[stream][self._done[stream]]()
                self._done[stream] += 1
            self._progress.notify_all()

    def finish(self):
        for stream in reversed(list(self._queues)):
            self._cuStreamSynchronize(stream)

    def _new(self, *_):
        return next(self._handles)

    def _nothing(self, *_):
        return None

    _cuInit = _cuCtxPushCurrent = _cuCtxPopCurrent = _cuStreamDestroy = _cuEventDestroy = _nothing
    _cuStreamCreate = _cuEventCreate = _new
    _cuDeviceGetDevResource = _cuDevResourceGenerateDesc = _cuGreenCtxCreate = _new

    def _cuGreenCtxStreamCreate(self, *_):
        self._contexts[stream := self._new()] = GREEN_CONTEXT
        return stream

    def _cuDevicePrimaryCtxRetain(self, *_):
        return CONTEXT

    _cuCtxGetCurrent = _cuDevicePrimaryCtxRetain

    def _cuCtxGetDevice(self, *_):
        return 0

    _cuPointerGetAttribute = _cuThreadExchangeStreamCaptureMode = _cuCtxGetDevice

    def _cuDeviceGetAttribute(self, attribute, device):
        return ATTRIBUTES[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDeviceGetName(self, *_):
        return b"A stand-in\0"

    def _cuDriverGetVersion(self):
        return 13000

    def _cuMemAlloc(self, size):
        block = np.empty(size + 256, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self.memory[address] = block
        return address

    def _cuMemHostAlloc(self, size, flags):
        return self._cuMemAlloc(size)

    def _cuMemFree(self, address):
        self.finish()
        self._freed.append(self.memory.pop(address))

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.put(stream, lambda: ctypes.memmove(target, source, size))

    _cuMemcpyDtoHAsync = _cuMemcpyDtoDAsync = _cuMemcpyHtoDAsync

    def _cuStreamSynchronize(self, stream):
        self._run(max(stream, 1), len(self._queues[max(stream, 1)]))

    def _cuEventRecord(self, event, stream):
        self._events[event] = max(stream, 1), len(self._queues[max(stream, 1)])

    def _cuStreamWaitEvent(self, stream, event, flags):
        if place := self._events.get(event):
            self.put(stream, lambda: self._run(*place))

    def _cuEventSynchronize(self, event):
        """It hurries nothing, since a thread in the background calls it."""
        stream, end = self._events.get(event, (1, 0))
        with self._progress:
            self._progress.wait_for(lambda: self._done[stream] >= end)

    def _cuStreamIsCapturing(self, stream):
        return int(stream in self.captures)

    def _cuStreamBeginCapture(self, stream, mode):
        self.captures[stream] = []

    def _cuStreamEndCapture(self, stream):
        nodes = self.captures.pop(stream)
        if "invalidated" in self.failing:
            return self.failing["invalidated"], None
        self.graphs[graph := self._new()] = nodes
        return graph

    def _cuGraphGetNodes(self, graph, count):
        return OK, self.graphs[graph][:count], len(self.graphs[graph])

    def _cuGraphNodeGetType(self, node):
        return SimpleNamespace(name=node.kind)

    def _cuGraphKernelNodeGetParams(self, node):
        launch = {f"{part}Dim{axis}": 1 for part in ("grid", "block") for axis in "XYZ"}
        values = node.arguments.address
        code = {"func": KERNEL, "kern": 0, "ctx": node.context}
        return SimpleNamespace(sharedMemBytes=0, kernelParams=values, extra=0, **code, **launch)

    def _cuGraphKernelNodeSetParams(self, node, params):
        node.context = CONTEXT

    def _cuFuncGetParamInfo(self, function, index):
        return (OK, 8 * index, 8) if index < 4 else (Status.CUDA_ERROR_INVALID_VALUE, 0, 0)

    def _cuGraphInstantiate(self, graph, flags):
        self.executables[executable := self._new()] = {node: node.arguments.words[:] for node in self.graphs[graph]}
        return executable

    def _cuGraphExecKernelNodeSetParams(self, executable, node, params):
        if node.context != CONTEXT:
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        pointers = at(params.kernelParams, 4, "u8")
        self.executables[executable][node] = [int(at(int(pointer), 1, "u8")[0]) for pointer in pointers]
        return None

    def _cuGraphLaunch(self, executable, stream):
        for words in self.executables[executable].values():
            self.launch(int(stream), *words)

    def _cuGraphDestroy(self, graph):
        del self.graphs[graph]

    def _cuGraphExecDestroy(self, executable):
        del self.executables[executable]


class Step:
    """That of a backend which knows only the required members of the protocol."""

    def __init__(self, executor, shapes):
        self.executor, self.shapes = executor, shapes
        executor.steps.add(self)
        executor.prepared += 1

    def enqueue(self, addresses):
        executor, (x, calls, y, _) = self.executor, addresses
        assert self in executor.steps
        capturing = executor.stream in executor.driver.captures
        executor.runs.append((threading.get_ident(), self.shapes[0][0], capturing))
        if capturing and executor.under_capture == "raises":
            raise RunError("The runtime gave up.", "Try again.")
        if capturing and executor.under_capture == "allocates":
            executor.driver.captures[executor.stream].append(Node("MEM_ALLOC"))
        executor.driver.launch(executor.stream, x, calls, y, self.shapes[0][0])

    def close(self):
        self.executor.steps.remove(self)


class ReshapingStep(Step):
    def reshape(self, shapes):
        self.shapes = shapes


class Executor:
    """`runs` has the thread and the size of each `enqueue`, and whether it was captured."""

    alignment, aliases, not_capturable = 4, True, None

    def __init__(self, driver):
        self.driver, self.step_type, self.under_capture = driver, ReshapingStep, None
        self.steps, self.prepared, self.runs = set(), 0, []

    def open(self, gpu, stream):
        self.stream = stream
        return self

    def prepare(self, shapes):
        return self.step_type(self, shapes)

    def close(self):
        assert not self.steps and self.driver.is_idle(self.stream)
