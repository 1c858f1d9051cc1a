"""Lets the host wait for some of a CUDA graph's kernels, while the others are still running."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from kl_core._cuda.driver import cuda_call
from kl_core._cuda.graph_capture import NotCapturable, graph_nodes, kernel_values, node_kind


@dataclass(frozen=True)
class Signal:
    """A run whose last address is `address` records `event` once all kernels that take that address are done."""

    address: int
    event: Any


def instantiate_with_event(graph: Any, address: int, event: Any) -> Any:
    """An executable of `graph` that records `event` after the kernels that have `address` as an argument.

    No node waits for that record, and `graph` is left as it was.
    """
    kernels = [node for node in graph_nodes(graph) if _may_take(node, address)]
    record = cuda_call("cuGraphAddEventRecordNode", graph, kernels, len(kernels), event)
    try:
        return cuda_call("cuGraphInstantiate", graph, 0)
    finally:
        cuda_call("cuGraphDestroyNode", record)


def _may_take(node: Any, address: int) -> bool:
    if node_kind(node) != "KERNEL":
        return False
    try:
        return struct.pack("<Q", address) in kernel_values(cuda_call("cuGraphKernelNodeGetParams", node))
    except NotCapturable:
        return True
