"""Models with a habit that is known to break exports give the numbers of their plain PyTorch twins."""

import pytest

import kernel_lens as kl
from corpus import field
from corpus.registry import CASES
from support import both_backends, check, device_of, dynamic_shapes

REFUSED = {"multinomial_sampling": "random numbers"}
NAMES = [name for name, case in CASES.items() if case.build.__module__ == field.__name__ and name not in REFUSED]
UNROLLED = {"two_way_gru"}


@both_backends
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", NAMES)
def test_right(name, backend):
    case = CASES[name]
    module, inputs = case(2, 7, device_of(backend))
    shapes = None if name in UNROLLED else dynamic_shapes(case.axes)
    compiled = kl.compile(module, inputs, name=name, backends=[backend], dynamic_shapes=shapes)
    check(compiled, module.reference, inputs, backend)
    for sizes in [] if name in UNROLLED else [(1, 2)] if backend == "reference" else [(3, 203), (1, 16)] * 3:
        check(compiled, module.reference, case(*sizes, "cpu")[1], backend)


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with pytest.raises(kl.TraceError, match=rf"field.py:\d+ .*{REFUSED[name]}"):
        kl.compile(*CASES[name](2, 7, "cpu"), backends="reference")
