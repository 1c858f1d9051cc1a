"""What PyTorch's operators demand, and how those with no rule and no ONNX form are composed of others."""
