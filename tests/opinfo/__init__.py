"""PyTorch's OpInfo samples, compiled and compared with eager. `python -m opinfo --help` shows how to run some."""
