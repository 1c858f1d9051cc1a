"""Watches the launches that plugin libraries make on this thread.

A plugin library calls an observer before and after each launch. The profiler uses that to time launches, `verify` to
find the first one that differs, and the backend `reference` to learn the bounds of each buffer.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kl_core._cuda.driver import cuda_call
from kl_core._run.cuda_runner import CudaRunner
from kl_core._run.runner import Runner
from kl_core._spec.manifest import Launch

# Matches the line of /proc/self/maps for a plugin library's code, and captures its start address.
# The file names are those that kl_codegen.build_library gives.
_PLUGIN_CODE = re.compile(rb"^(\w+)-\w+ r-xp .*/lib\w+_[0-9a-f]{16}\.so", re.MULTILINE)


class _Event(ctypes.Structure):
    """`kl::Event` of kl_runtime.h."""

    _fields_ = (
        ("node", c_char_p),
        ("op_type", c_char_p),
        ("stream", c_void_p),
        ("sizes", POINTER(c_int64)),
        ("addresses", POINTER(c_uint64)),
        ("bytes", POINTER(c_int64)),
        ("variant", c_int),
        ("after", c_int),
    )


@dataclass(frozen=True)
class LaunchEvent:
    """A launch that is about to be queued or, with `after`, has just been queued.

    `addresses` and `lengths` describe its buffers, in bytes. The event is valid only during the call that receives it.
    """

    launch: Launch
    after: bool
    variant: int
    stream: int
    addresses: list[int]
    lengths: list[int]
    on_gpu: bool

    def read(self, buffer: int) -> np.ndarray[Any, Any]:
        """Copy a buffer's bytes to the host, after waiting for the work that the stream has so far."""
        copy = np.empty(self.lengths[buffer], np.uint8)
        if self.on_gpu:
            cuda_call("cuMemcpyDtoHAsync", copy.ctypes.data, self.addresses[buffer], copy.size, self.stream)
            cuda_call("cuStreamSynchronize", self.stream)
        else:
            ctypes.memmove(copy.ctypes.data, self.addresses[buffer], copy.size)
        return copy


_local = threading.local()
_lock = threading.RLock()


# The libraries that `keep_observing` was called for, by the loader's handle.
_always_observed: set[int] = set()


def _dispatch(event: Any) -> None:
    _local.latest = event[0]
    if handle := getattr(_local, "handle", None):
        handle(event[0])


# The callback is never freed, since another thread may be inside it at any time.
_OBSERVER = ctypes.CFUNCTYPE(None, POINTER(_Event))(_dispatch)


def keep_observing(library: ctypes.CDLL) -> None:
    """Observe this library permanently, so that `buffers_of_launch` knows each of its launches."""
    _always_observed.add(library._handle)
    library.kl_set_observer(_OBSERVER)


def buffers_of_launch(counts: Mapping[str, int]) -> list[range]:
    """The address range of each buffer of the launch that this thread is queueing.

    `counts` gives the number of buffers for each op type.
    """
    event: _Event = _local.latest
    count = counts[event.op_type.decode()]
    places = zip(event.addresses[:count], event.bytes[:count], strict=True)
    return [range(address, address + length) for address, length in places]


def _loaded_plugins() -> list[ctypes.CDLL]:
    """All plugin libraries that this process has mapped, since a runtime may be using any copy of a bundle's library.

    The cache may have moved or removed the file since, so each is opened by the name that the loader knows it by.
    """
    dladdr = ctypes.CDLL("libdl.so.2").dladdr
    libraries = []
    for address in _PLUGIN_CODE.findall(Path("/proc/self/maps").read_bytes()):
        info = (c_char_p * 4)()  # Dl_info, which starts with that name.
        if dladdr(c_void_p(int(address, 16)), info) and (name := info[0]):
            libraries.append(ctypes.CDLL(os.fsdecode(name), os.RTLD_NOLOAD))
    return [library for library in libraries if hasattr(library, "kl_set_observer")]


@contextlib.contextmanager
def observing(runner: Runner, watch: Callable[[LaunchEvent], None], *, on_gpu: bool) -> Iterator[None]:
    """Show `watch` each launch that `runner` makes on this thread.

    `runner` must have run before, so that its library is loaded. One that has no such library shows nothing.
    """
    manifest = runner.bundle.manifest
    known: dict[tuple[bytes, bytes], Launch] = {}
    for launch in manifest.all_launches:
        known[launch.node.encode(), launch.op_type.encode()] = launch
    buffer_counts = {spec.op_type: len(spec.buffers) for spec in manifest.kernels}
    failures: list[BaseException] = []

    def handle(raw: _Event) -> None:
        try:
            if (raw.node, raw.op_type) in known and not failures:
                launch = known[raw.node, raw.op_type]
                count = buffer_counts[launch.op_type]
                addresses = raw.addresses[:count]
                lengths = raw.bytes[:count]
                watch(LaunchEvent(launch, bool(raw.after), raw.variant, raw.stream or 0, addresses, lengths, on_gpu))
        except BaseException as error:  # Nothing can be raised through the plugin's frames.
            failures.append(error)

    with _lock, contextlib.ExitStack() as stack:
        if isinstance(runner.first_graph, CudaRunner):
            stack.enter_context(runner.first_graph.plainly())
        _local.handle = handle
        stack.callback(delattr, _local, "handle")
        for library in _loaded_plugins():
            library.kl_set_observer(_OBSERVER)
            if library._handle not in _always_observed:
                stack.callback(library.kl_set_observer, None)
        yield
    if failures:
        raise failures[0]
