import inspect

import pytest
import torch

import kernel_lens as kl


@pytest.fixture
def compiles(monkeypatch):
    """The `dynamic_shapes` of each compile that `kl.jit` makes. Gradients are off."""
    made = []

    def compile(*arguments, **options):
        made.append(options.get("dynamic_shapes"))
        return kl.compile(*arguments, **options)

    compile.__signature__ = inspect.signature(kl.compile)
    monkeypatch.setattr("kernel_lens._jit.compile", compile)
    with torch.no_grad():
        yield made
