"""Traces a module into an ONNX graph and kernel specs."""
