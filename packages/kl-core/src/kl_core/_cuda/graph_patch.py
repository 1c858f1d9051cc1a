"""Finds where a captured graph holds the addresses of its inputs and outputs, to change them later.

The run is captured twice, with every address moved by a distance of its own. A word that moved by
one of those distances follows that address. If anything else differs, the graph is not moved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kl_core._cuda.copy_kernels import KernelArguments
from kl_core._cuda.driver import cuda_call, cuda_driver, cuda_error
from kl_core._cuda.graph_capture import NotCapturable, graph_nodes, kernel_values, node_kind

_MASK = 2**64 - 1
_LAUNCH = ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes")


class Patch:
    """One node. `words` may hold addresses; `fixed` is what must not differ between captures."""

    fixed: tuple[Any, ...] = ()
    words: Any = ()

    def __init__(self, node: Any) -> None:
        self.node = node
        self.sites: list[tuple[int, int, int]] = []  # word, address's position, offset from it

    def apply(self, executable: Any, addresses: Sequence[int], context: Any) -> None:
        raise NotImplementedError


class _Kernel(Patch):
    """A kernel's parameters."""

    def __init__(self, node: Any) -> None:
        super().__init__(node)
        self._params = params = cuda_call("cuGraphKernelNodeGetParams", node)
        self.fixed = (int(params.func), int(params.kern), *(getattr(params, name) for name in _LAUNCH))
        self._arguments = KernelArguments(kernel_values(params))
        self.words = self._arguments.words
        params.kernelParams = self._arguments.address
        params.extra = 0
        self._set = cuda_driver().cuGraphExecKernelNodeSetParams

    def apply(self, executable: Any, addresses: Sequence[int], context: Any) -> None:
        words = self.words
        for word, position, offset in self.sites:
            words[word] = addresses[position] + offset
        (status,) = self._set(executable, self.node, self._params)
        if status:
            raise cuda_error("cuGraphExecKernelNodeSetParams", status)


class _Transfer(Patch):
    """A copy or a fill."""

    def __init__(self, node: Any, kind: str, pointers: Sequence[str], sizes: Sequence[str]) -> None:
        super().__init__(node)
        self._kind = kind
        self._pointers = pointers
        self._params = cuda_call(f"cuGraph{kind}NodeGetParams", node)
        self.fixed = tuple(getattr(self._params, name) for name in sizes)
        self.words = [int(getattr(self._params, name)) for name in pointers]

    def apply(self, executable: Any, addresses: Sequence[int], context: Any) -> None:
        for word, position, offset in self.sites:
            setattr(self._params, self._pointers[word], (addresses[position] + offset) & _MASK)
        cuda_call(f"cuGraphExec{self._kind}NodeSetParams", executable, self.node, self._params, context)


def _read(node: Any) -> Patch:
    kind = node_kind(node)
    if kind == "MEMCPY":
        sizes = ("WidthInBytes", "Height", "Depth", "srcXInBytes", "dstXInBytes", "srcY", "dstY")
        return _Transfer(node, "Memcpy", ("srcDevice", "dstDevice"), sizes)
    if kind == "MEMSET":
        return _Transfer(node, "Memset", ("dst",), ("value", "elementSize", "width", "height"))
    return _Kernel(node) if kind == "KERNEL" else Patch(node)


def find_patches(graph: Any, addresses: Sequence[int], moved_graph: Any, moved: Sequence[int]) -> list[Patch]:
    """The nodes of `graph` that hold any of `addresses`. No two may have moved alike."""
    distances = {(new - old) & _MASK: at for at, (old, new) in enumerate(zip(addresses, moved, strict=True))}
    ours, theirs = ([_read(node) for node in graph_nodes(g)] for g in (graph, moved_graph))
    if [(type(p), p.fixed, len(p.words)) for p in ours] != [(type(p), p.fixed, len(p.words)) for p in theirs]:
        raise NotCapturable("the runtime chooses its kernels by address")
    for patch, other in zip(ours, theirs, strict=True):
        for word, (old, new) in enumerate(zip(patch.words[:], other.words[:], strict=True)):
            if old == new:
                continue
            position = distances.get((new - old) & _MASK)
            if position is None:
                raise NotCapturable("a kernel's parameters change from run to run")
            patch.sites.append((word, position, old - addresses[position]))
    return [patch for patch in ours if patch.sites]
