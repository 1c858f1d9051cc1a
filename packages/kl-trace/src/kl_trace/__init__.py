"""Traces a PyTorch module with Triton kernels into an ONNX graph and kernel specs."""

from kl_trace._capture.real_runs import preserved
from kl_trace._compat.versions import REQUIREMENTS, Requirement
from kl_trace._example.as_module import CompiledModule
from kl_trace._example.entry import entry_of
from kl_trace._example.example import Example
from kl_trace._interpreter.kernel import TENSOR_MAP, InterpretedKernel
from kl_trace._kernels.shared_memory import report_cards_left_out
from kl_trace._onnx.for_cpu import graph_for_cpu
from kl_trace._onnx.outline import outline
from kl_trace._pipeline.program import DYNAMIC_MAX, Settings, Traced, is_reached, trace, trace_program
from kl_trace._verify.any_device import running_on
from kl_trace._verify.ceiling import typical
from kl_trace._verify.clock import Clock
from kl_trace._verify.eager import Eager, Rejected, call_and_collect, choose_device
from kl_trace._verify.expected import Expected
from kl_trace._verify.inputs import Inputs, integer_ranges
from kl_trace._verify.samples import conformance_sample
from kl_trace._verify.snapshots import Snapshots

__all__ = [
    "DYNAMIC_MAX",
    "REQUIREMENTS",
    "TENSOR_MAP",
    "Clock",
    "CompiledModule",
    "Eager",
    "Example",
    "Expected",
    "Inputs",
    "InterpretedKernel",
    "Rejected",
    "Requirement",
    "Settings",
    "Snapshots",
    "Traced",
    "call_and_collect",
    "choose_device",
    "conformance_sample",
    "entry_of",
    "graph_for_cpu",
    "integer_ranges",
    "is_reached",
    "outline",
    "preserved",
    "report_cards_left_out",
    "running_on",
    "trace",
    "trace_program",
    "typical",
]
