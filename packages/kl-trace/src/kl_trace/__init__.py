"""Traces a PyTorch module with Triton kernels into an ONNX graph and kernel specs."""

from kl_trace._compat.versions import REQUIREMENTS
from kl_trace._conformance import conformance_sample
from kl_trace._eager.any_device import running_on
from kl_trace._eager.clock import Clock
from kl_trace._eager.inputs import Inputs, integer_ranges
from kl_trace._eager.module import Eager, Rejected
from kl_trace._example.as_module import CompiledModule
from kl_trace._example.entry import entry_of
from kl_trace._interpreter.kernel import TENSOR_MAP, InterpretedKernel
from kl_trace._jit.dynamo import from_dynamo
from kl_trace._jit.module import stand_in_for
from kl_trace._kernels.shared_memory import report_cards_left_out
from kl_trace._onnx.for_cpu import graph_for_cpu
from kl_trace._onnx.outline import outline
from kl_trace._pipeline.program import Settings, Traced, is_reached, trace_program
from kl_trace._verify.validate import validate_bundle
from kl_trace._verify.verify import device_for, graph_of_call, verify_bundle

__all__ = [
    "REQUIREMENTS",
    "TENSOR_MAP",
    "Clock",
    "CompiledModule",
    "Eager",
    "Inputs",
    "InterpretedKernel",
    "Rejected",
    "Settings",
    "Traced",
    "conformance_sample",
    "device_for",
    "entry_of",
    "from_dynamo",
    "graph_for_cpu",
    "graph_of_call",
    "integer_ranges",
    "is_reached",
    "outline",
    "report_cards_left_out",
    "running_on",
    "stand_in_for",
    "trace_program",
    "validate_bundle",
    "verify_bundle",
]
