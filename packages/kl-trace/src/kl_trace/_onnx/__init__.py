"""From a tape to an ONNX graph."""
