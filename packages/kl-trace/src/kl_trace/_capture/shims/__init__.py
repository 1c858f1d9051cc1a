"""What a trace puts in the place of functions of PyTorch and Python."""
