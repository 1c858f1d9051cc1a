"""Traces a PyTorch module with Triton kernels into an ONNX graph and kernel specs."""

from kl_trace._eager import preserved
from kl_trace._example import Example
from kl_trace._graph.upcast import upcast
from kl_trace._kernels.interpreter import TENSOR_MAP, InterpretedKernel
from kl_trace._trace import DYNAMIC_MAX, Traced, trace

__all__ = ["DYNAMIC_MAX", "TENSOR_MAP", "Example", "InterpretedKernel", "Traced", "preserved", "trace", "upcast"]
