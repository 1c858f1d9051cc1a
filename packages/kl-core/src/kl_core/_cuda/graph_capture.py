"""Captures a run into a CUDA graph that does not depend on the runtime's host memory."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import struct
from collections.abc import Callable
from typing import Any

from kl_core._cuda.copy_kernels import WRITE_BYTES_LIMIT, KernelArguments, helper_function
from kl_core._cuda.driver import cuda_call, cuda_driver
from kl_core._errors import RunError

_MAX_UPLOAD = 64 * WRITE_BYTES_LIMIT
# CU_LAUNCH_PARAM_BUFFER_POINTER and CU_LAUNCH_PARAM_BUFFER_SIZE, which are keys in a launch's `extra`.
_BUFFER_POINTER = 1
_BUFFER_SIZE = 2


class NotCapturable(Exception):
    """Raised for a run that no CUDA graph can hold. Its text says why."""


def graph_nodes(graph: Any) -> list[Any]:
    """The nodes of a CUDA graph."""
    _, count = cuda_call("cuGraphGetNodes", graph, 0)
    return list(cuda_call("cuGraphGetNodes", graph, count)[0]) if count else []


def node_kind(node: Any) -> str:
    """The type of a CUDA graph's node, such as "KERNEL" or "MEMCPY"."""
    return str(cuda_call("cuGraphNodeGetType", node).name.removeprefix("CU_GRAPH_NODE_TYPE_"))


def kernel_values(params: Any) -> list[bytes]:
    """The bytes of each argument of a kernel node."""
    driver = cuda_driver()
    places = []
    for index in itertools.count():
        status, offset, size = driver.cuFuncGetParamInfo(params.func, index) if int(params.func) else (1, 0, 0)
        if status and int(params.kern):
            status, offset, size = driver.cuKernelGetParamInfo(params.kern, index)
        if status:
            break
        places.append((offset, size))
    if not places and (params.kernelParams or params.extra):
        raise NotCapturable("a kernel's parameters cannot be listed")
    if params.kernelParams:
        pointers = (ctypes.c_uint64 * len(places)).from_address(params.kernelParams)
        return [ctypes.string_at(pointer, size) for pointer, (_, size) in zip(pointers, places, strict=True)]
    if not places:
        return []
    # The arguments are in one buffer. `extra` names it, in a list of keys and values that ends with the key 0.
    extra = ctypes.cast(params.extra, ctypes.POINTER(ctypes.c_uint64))
    options = {}
    at = 0
    while extra[at]:
        options[extra[at]] = extra[at + 1]
        at += 2
    data = ctypes.string_at(options[_BUFFER_POINTER], ctypes.c_size_t.from_address(options[_BUFFER_SIZE]).value)
    return [data[offset : offset + size].ljust(size, b"\0") for offset, size in places]


def capture(enqueue: Callable[[], None], stream: int, device: int) -> Any:
    """The graph of what `enqueue` queues on `stream`. None of it runs. The caller destroys it."""
    driver = cuda_driver()
    cuda_call("cuStreamBeginCapture", stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        enqueue()
    except BaseException as error:
        status, graph = driver.cuStreamEndCapture(stream)
        if not status:
            driver.cuGraphDestroy(graph)
        if isinstance(error, RunError):
            raise NotCapturable(f"the runtime failed under capture ({error.cause})") from error
        raise
    status, graph = driver.cuStreamEndCapture(stream)
    if status:
        raise NotCapturable(f"the runtime or another thread waited for the GPU during the capture ({status.name})")
    try:
        _detach_from_host(graph, device)
        _move_to_current_context(graph)
    except BaseException:
        driver.cuGraphDestroy(graph)
        raise
    return graph


def call_with_its_callbacks(work: Callable[[], None], stream: int, device: int) -> None:
    """Call `work`, and then call on this thread the host callbacks that it queued on `stream`.

    On the driver's own thread, those callbacks could not use CUDA. Nothing else that `work` queues runs. If it waits
    for the stream, the callbacks are dropped.
    """
    with contextlib.suppress(NotCapturable):
        cuda_driver().cuGraphDestroy(capture(work, stream, device))


def _move_to_current_context(graph: Any) -> None:
    """Move the graph's nodes to the current context, which is the primary one.

    The nodes from a green context's stream belong to that context, and could not be patched from the primary one.
    """
    current = int(cuda_call("cuCtxGetCurrent"))
    for node in graph_nodes(graph):
        kind = node_kind(node).capitalize()
        if kind in ("Memcpy", "Memset"):
            cuda_call(f"cuGraph{kind}NodeSetParams", node, cuda_call(f"cuGraph{kind}NodeGetParams", node))
        elif kind == "Kernel" and int((params := cuda_call("cuGraphKernelNodeGetParams", node)).ctx) != current:
            with contextlib.suppress(NotCapturable):  # Such a graph is never patched.
                arguments = KernelArguments(kernel_values(params))
                params.kernelParams = arguments.address
                params.extra = 0
                params.ctx = 0
                cuda_call("cuGraphKernelNodeSetParams", node, params)


def _detach_from_host(graph: Any, device: int) -> None:
    """Rewrite the graph so that it reads no host memory and calls no host function.

    ONNX Runtime uploads small tables from pinned buffers, and some versions free those in a host callback. A replay
    would read freed memory and free it again. So each upload becomes a kernel that carries the bytes as a parameter,
    where addresses among them can be moved, and each callback is called once, here.
    """
    nodes = [(node, node_kind(node)) for node in graph_nodes(graph)]
    callbacks = [(node, cuda_call("cuGraphHostNodeGetParams", node)) for node, kind in nodes if kind == "HOST"]
    try:
        # A graph that allocates cannot be edited, so this comes first.
        for _, kind in nodes:
            if kind not in ("KERNEL", "MEMCPY", "MEMSET", "EMPTY", "HOST"):
                raise NotCapturable(f"a run holds a {kind.lower()} step")
        for node, kind in nodes:
            if kind == "MEMCPY":
                _embed_upload(graph, node, device)
    finally:
        for _, params in callbacks:
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(params.fn))(params.userData)
    for node, _ in callbacks:
        before, after = _neighbours(node)
        empty = cuda_call("cuGraphAddEmptyNode", graph, before, len(before)) if after else None
        _replace(node, empty, after, graph)


def _embed_upload(graph: Any, node: Any, device: int) -> None:
    """Replace a copy from pinned memory by kernels that carry its bytes. A copy within the GPU stays."""
    driver = cuda_driver()
    copy = cuda_call("cuGraphMemcpyNodeGetParams", node)
    source, source_kind = _end(copy, "src")
    target, target_kind = _end(copy, "dst")
    if source_kind == target_kind == "device":
        return
    size = copy.WidthInBytes
    if (source_kind, target_kind) != ("pinned", "device") or size > _MAX_UPLOAD or copy.Height * copy.Depth > 1:
        raise NotCapturable(f"a run copies {size} bytes from {source_kind} to {target_kind} memory")
    data = ctypes.string_at(source, size)
    before, after = _neighbours(node)
    for start in range(0, size, WRITE_BYTES_LIMIT):
        chunk = data[start : start + WRITE_BYTES_LIMIT]
        arguments = KernelArguments([struct.pack("<Q", target + start), chunk.ljust(WRITE_BYTES_LIMIT, b"\0")])
        params = driver.CUDA_KERNEL_NODE_PARAMS()
        params.func = helper_function("write_bytes", device)
        params.kernelParams = arguments.address
        params.gridDimX = params.gridDimY = params.gridDimZ = params.blockDimY = params.blockDimZ = 1
        params.blockDimX = len(chunk)
        before = [cuda_call("cuGraphAddKernelNode", graph, before, len(before), params)]
    _replace(node, before[0], after, graph)


def _end(copy: Any, end: str) -> tuple[int, str]:
    """The address of a copy's "src" or "dst", and its kind of memory: "device", "pinned" or "pageable"."""
    driver = cuda_driver()
    on_host = getattr(copy, f"{end}MemoryType") == driver.CUmemorytype.CU_MEMORYTYPE_HOST
    base = getattr(copy, f"{end}Host" if on_host else f"{end}Device")
    address = int(base) + getattr(copy, f"{end}XInBytes")
    status, kind = driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
    if status:
        return address, "pageable"
    if kind == driver.CUmemorytype.CU_MEMORYTYPE_HOST:
        return address, "pinned"
    return address, "device"


def _neighbours(node: Any) -> tuple[list[Any], list[Any]]:
    """The nodes that this one waits for, and those that wait for it."""

    def ask(name: str) -> list[Any]:
        count = cuda_call(name, node, 0)[-1]
        return list(cuda_call(name, node, count)[0]) if count else []

    return ask("cuGraphNodeGetDependencies"), ask("cuGraphNodeGetDependentNodes")


def _replace(old: Any, new: Any, after: list[Any], graph: Any) -> None:
    cuda_call("cuGraphDestroyNode", old)
    for node in after:
        cuda_call("cuGraphAddDependencies", graph, [new], [node], None, 1)


def add_to_capture(graph: Any, stream: int) -> None:
    """Make a copy of `graph` the next step of the capture that `stream` is in."""
    _, _, outer, before, _, count = cuda_call("cuStreamGetCaptureInfo", stream)
    node = cuda_call("cuGraphAddChildGraphNode", outer, before, count, graph)
    flags = cuda_driver().CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    cuda_call("cuStreamUpdateCaptureDependencies", stream, [node], None, 1, flags)
