"""A CUDA driver on the host, and an executor for it. Its model is `y = 2 * x + calls; calls += 1`.
If the executor has `faults`, a kernel before that one reports the first negative x.

Its streams are as lazy as CUDA allows: work runs only when something waits for it. So a missing wait, or memory that
is reused too early, gives wrong numbers. So does a missing edge in a graph.

Each call must have the arguments and the results that the installed cuda-bindings give it.
"""

import collections
import ctypes
import functools
import inspect
import itertools
import re
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

from kl_core import KernelArguments, RunError

OK, Status = real.CUresult.CUDA_SUCCESS, real.CUresult
KERNEL, CHECK, WRITE_BYTES, CONTEXT, GREEN_CONTEXT = 7, 8, 9, 11, 13
PARAMETER_BYTES = {KERNEL: (8, 8, 8, 8), CHECK: (8, 8, 8), WRITE_BYTES: (8, 512)}
ATTRIBUTES = {"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 232448}


def at(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


def kernel(x, calls, y, count):
    at(y, count, "f4")[:] = 2 * at(x, count, "f4") + at(calls, 1, "i8")
    at(calls, 1, "i8")[:] += 1


def check(x, word, count):
    values = at(x, count, "f4")
    if (values < 0).any():
        at(word, 1, "i8")[:] = int(values[values < 0][0]) << 16 | 1


FUNCTIONS = {KERNEL: kernel, CHECK: check}


@functools.cache
def result_count(name, argument_count):
    """That of the real function, with its status. It fails if the function does not take that many arguments."""
    function = getattr(real, name)
    inspect.signature(function).bind(*range(argument_count))
    indent, results = re.search(r"\n( *)Returns\n *-+\n(.*?)(?:\n\n|\Z)", function.__doc__, re.DOTALL).groups()
    return len(re.findall(rf"^{indent}\w", results, re.MULTILINE))


def values_of(params, function):
    sizes = PARAMETER_BYTES[function]
    pointers = at(params.kernelParams, len(sizes), "u8")
    return [ctypes.string_at(int(pointer), size) for pointer, size in zip(pointers, sizes, strict=True)]


class Node:
    """`before` has the nodes that it depends on. `params` are a copy's or a callback's, an event, or child nodes."""

    def __init__(self, kind, values=(), context=CONTEXT, function=KERNEL, threads=1, params=None):
        self.kind, self.context, self.function, self.threads, self.params = kind, context, function, threads, params
        self.values, self.arguments, self.before = values, KernelArguments(values), []

    def run(self, values):
        if self.function == WRITE_BYTES:
            ctypes.memmove(int.from_bytes(values[0], "little"), values[1], self.threads)
        else:
            FUNCTIONS[self.function](*(int.from_bytes(value, "little") for value in values))


def nodes_in_order(nodes):
    """Of the nodes that may run, the one that was added last goes first."""
    waiting = list(reversed(nodes))
    while waiting:
        node = next(node for node in waiting if not any(other in waiting for other in node.before))
        waiting.remove(node)
        assert node.kind in ("KERNEL", "EVENT_RECORD", "GRAPH", "EMPTY"), f"a replay needs the host for a {node.kind}"
        if node.kind != "EMPTY":
            yield from nodes_in_order(node.params) if node.kind == "GRAPH" else [node]


class Driver:
    """`failing` has the calls that fail, with their statuses. `counts` has how often each was made."""

    def __init__(self):
        self.failing, self.counts = {}, collections.Counter()
        self.memory, self.graphs, self.executables, self.captures = {}, {}, {}, {}
        self._queues, self._done = collections.defaultdict(list), collections.Counter()
        self._events, self._handles, self._progress = {}, itertools.count(100), threading.Condition()
        self._freed, self._contexts, self._pinned, self._last_captured = [], {}, set(), {}
        self._blocking_events = set()

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)
        function = getattr(self, "_" + re.sub(r"_v\d$", "", name), None)

        def call(*arguments):
            self.counts[name] += 1
            count = result_count(name, len(arguments))
            if name in self.failing:
                return (self.failing[name], *[None] * (count - 1))
            assert function is not None, f"the stand-in has no {name}"
            result = function(*arguments)
            result = result if isinstance(result, tuple) else (OK,) if result is None else (OK, result)
            assert len(result) == count, f"the real {name} has {count} results"
            return result

        return call

    def put(self, stream, work):
        assert stream not in self.captures
        self._queues[max(int(stream), 1)].append(work)

    def launch(self, stream, *words, function=KERNEL):
        if stream in self.captures:
            values = [word.to_bytes(8, "little") for word in words]
            self.record(stream, Node("KERNEL", values, self._contexts.get(stream, CONTEXT), function))
        else:
            self.put(stream, lambda: FUNCTIONS[function](*words))

    def record(self, stream, node):
        self._last_captured[stream] = [self._add(self.captures[stream], self._last_captured[stream], node)]

    def _add(self, nodes, before, node):
        node.before = list(before)
        nodes.append(node)
        return node

    def _graph_of(self, node):
        return next(nodes for nodes in self.graphs.values() if node in nodes)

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

    _cuInit = _cuCtxPushCurrent = _cuStreamDestroy = _cuEventDestroy = _nothing
    _cuStreamCreate = _cuModuleLoadData = _new
    _cuDeviceGetDevResource = _cuDevResourceGenerateDesc = _cuGreenCtxCreate = _new

    def _cuEventCreate(self, flags):
        event = self._new()
        if flags & real.CUevent_flags.CU_EVENT_BLOCKING_SYNC:
            self._blocking_events.add(event)
        return event

    def _cuCtxSynchronize(self):
        self.finish()

    def _cuGreenCtxStreamCreate(self, *_):
        self._contexts[stream := self._new()] = GREEN_CONTEXT
        return stream

    def _cuDevicePrimaryCtxRetain(self, *_):
        return CONTEXT

    _cuCtxGetCurrent = _cuCtxPopCurrent = _cuDevicePrimaryCtxRetain

    def _cuCtxGetDevice(self, *_):
        return 0

    _cuThreadExchangeStreamCaptureMode = _cuCtxGetDevice

    def _cuPointerGetAttribute(self, attribute, address):
        if attribute != real.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            return 0
        if address not in self.memory:
            return Status.CUDA_ERROR_INVALID_VALUE, None
        kinds = real.CUmemorytype
        return kinds.CU_MEMORYTYPE_HOST if address in self._pinned else kinds.CU_MEMORYTYPE_DEVICE

    def _cuModuleGetFunction(self, module, name):
        return {b"write_bytes": WRITE_BYTES}[name]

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
        self._pinned.add(address := self._cuMemAlloc(size))
        return address

    def _cuMemFree(self, address):
        self.finish()
        self._freed.append(self.memory.pop(address))

    _cuMemFreeHost = _cuMemFree

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.put(stream, lambda: ctypes.memmove(target, source, size))

    _cuMemcpyDtoHAsync = _cuMemcpyDtoDAsync

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        if stream not in self.captures:
            return self._cuMemcpyDtoDAsync(target, source, size, stream)
        copy, kinds = real.CUDA_MEMCPY3D(), real.CUmemorytype
        copy.srcMemoryType, copy.dstMemoryType = kinds.CU_MEMORYTYPE_HOST, kinds.CU_MEMORYTYPE_DEVICE
        copy.srcHost, copy.dstDevice, copy.WidthInBytes, copy.Height, copy.Depth = source, target, size, 1, 1
        return self.record(stream, Node("MEMCPY", params=copy))

    def _cuStreamSynchronize(self, stream):
        self._run(max(stream, 1), len(self._queues[max(stream, 1)]))

    def _cuEventRecord(self, event, stream):
        self._events[event] = max(stream, 1), len(self._queues[max(stream, 1)])

    def _cuStreamWaitEvent(self, stream, event, flags):
        if place := self._events.get(event):
            self.put(stream, lambda: self._run(*place))

    def _cuEventSynchronize(self, event):
        """A blocking event hurries nothing, since a thread in the background waits for it."""
        stream, end = self._events.get(event, (1, 0))
        if event not in self._blocking_events:
            self._run(stream, end)
        with self._progress:
            self._progress.wait_for(lambda: self._done[stream] >= end)

    def _cuStreamIsCapturing(self, stream):
        return int(stream in self.captures)

    def _cuStreamBeginCapture(self, stream, mode):
        self.captures[stream], self._last_captured[stream] = [], []

    def _cuStreamGetCaptureInfo(self, stream):
        before = self._last_captured[stream]
        return OK, 1, stream, self.captures[stream], before, [None] * len(before), len(before)

    def _cuStreamUpdateCaptureDependencies(self, stream, nodes, edges, count, flags):
        replaces = flags == real.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        self._last_captured[stream] = nodes[:count] + ([] if replaces else self._last_captured[stream])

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

    def _cuGraphNodeGetDependencies(self, node, count):
        return OK, node.before[:count], [None] * count, len(node.before)

    def _cuGraphNodeGetDependentNodes(self, node, count):
        after = [other for other in self._graph_of(node) if node in other.before]
        return OK, after[:count], [None] * count, len(after)

    def _cuGraphAddDependencies(self, graph, firsts, seconds, edges, count):
        for first, second in zip(firsts[:count], seconds[:count], strict=True):
            second.before.append(first)

    def _cuGraphAddEmptyNode(self, graph, before, count):
        return self._add(self.graphs[graph], before[:count], Node("EMPTY"))

    def _cuGraphAddEventRecordNode(self, graph, before, count, event):
        return self._add(self.graphs[graph], before[:count], Node("EVENT_RECORD", params=event))

    def _cuGraphAddKernelNode(self, graph, before, count, params):
        function = int(params.func)
        node = Node("KERNEL", values_of(params, function), function=function, threads=params.blockDimX)
        return self._add(self.graphs[graph], before[:count], node)

    def _cuGraphAddChildGraphNode(self, captured, before, count, child):
        return self._add(captured, before[:count], Node("GRAPH", params=self.graphs[child]))

    def _cuGraphDestroyNode(self, node):
        nodes = self._graph_of(node)
        nodes.remove(node)
        for other in nodes:
            other.before = [one for one in other.before if one is not node]

    def _cuGraphMemcpyNodeGetParams(self, node):
        return node.params

    _cuGraphHostNodeGetParams = _cuGraphMemcpyNodeGetParams

    def _cuGraphKernelNodeGetParams(self, node):
        params = real.CUDA_KERNEL_NODE_PARAMS()
        params.func, params.ctx, params.kernelParams = node.function, node.context, node.arguments.address
        return params

    def _cuGraphKernelNodeSetParams(self, node, params):
        node.context = CONTEXT

    def _cuFuncGetParamInfo(self, function, index):
        sizes = PARAMETER_BYTES[int(function)]
        return (OK, sum(sizes[:index]), sizes[index]) if sizes[index:] else (Status.CUDA_ERROR_INVALID_VALUE, 0, 0)

    def _cuGraphInstantiate(self, graph, flags):
        nodes = nodes_in_order(self.graphs[graph])
        self.executables[executable := self._new()] = {node: node.values for node in nodes}
        return executable

    def _cuGraphExecKernelNodeSetParams(self, executable, node, params):
        if node.context != CONTEXT:
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        self.executables[executable][node] = values_of(params, node.function)
        return None

    def _cuGraphLaunch(self, executable, stream):
        for node, values in self.executables[executable].items():
            if node.kind == "EVENT_RECORD":
                self._cuEventRecord(node.params, int(stream))
            else:
                self.put(int(stream), functools.partial(node.run, values))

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
            executor.driver.record(executor.stream, Node("MEM_ALLOC"))
        if executor.faults is not None:
            word = ctypes.addressof(executor.faults.word)
            executor.driver.launch(executor.stream, x, word, self.shapes[0][0], function=CHECK)
        executor.driver.launch(executor.stream, x, calls, y, self.shapes[0][0])

    def close(self):
        self.executor.steps.remove(self)


class ReshapingStep(Step):
    def reshape(self, shapes):
        self.shapes = shapes


class Executor:
    """`runs` has the thread and the size of each `enqueue`, and whether it was captured."""

    alignment, aliases, not_capturable, faults = 4, True, None, None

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
        if self.faults is not None:
            self.faults.close()
