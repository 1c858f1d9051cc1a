"""Traces a PyTorch module with Triton kernels into an ONNX graph and kernel specs."""

from kl_trace._as_module import CompiledModule
from kl_trace._check.clock import Clock
from kl_trace._check.eager import Eager, Rejected, call_and_collect, choose_device
from kl_trace._check.expected import Expected
from kl_trace._check.inputs import Inputs, integer_ranges
from kl_trace._check.samples import conformance_sample
from kl_trace._check.snapshots import Snapshots
from kl_trace._eager import preserved
from kl_trace._example import Example
from kl_trace._graph.for_cpu import graph_for_cpu
from kl_trace._kernels.interpreter import TENSOR_MAP, InterpretedKernel
from kl_trace._outline import outline
from kl_trace._trace import DYNAMIC_MAX, Traced, trace

__all__ = [
    "DYNAMIC_MAX",
    "TENSOR_MAP",
    "Clock",
    "CompiledModule",
    "Eager",
    "Example",
    "Expected",
    "Inputs",
    "InterpretedKernel",
    "Rejected",
    "Snapshots",
    "Traced",
    "call_and_collect",
    "choose_device",
    "conformance_sample",
    "graph_for_cpu",
    "integer_ranges",
    "outline",
    "preserved",
    "trace",
]
