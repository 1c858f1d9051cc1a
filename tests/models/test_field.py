"""Models with a habit that is known to break exports give the numbers of their plain PyTorch twins."""

import pytest
import torch

import kernel_lens as kl
from comparing import dynamic_shapes
from corpus import field
from corpus.registry import CASES
from support import both_backends, check, device_of

NAMES = [name for name, case in CASES.items() if case.build.__module__ == field.__name__]


@both_backends
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", NAMES)
def test_right(name, dynamic, backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    case = CASES[name]
    module, inputs = case(2, 7, device_of(backend))
    shapes = dynamic_shapes(case.axes) if dynamic else None
    compiled = kl.compile(module, inputs, name=name, backends=[backend], dynamic_shapes=shapes)
    check(compiled, module.reference, inputs, backend)
    others = [(1, 2)] if backend == "reference" else [(3, 203), (1, 16)] * 3
    for sizes in others if dynamic else [(2, 7)] * len(others):
        check(compiled, module.reference, case(*sizes, "cpu")[1], backend)
