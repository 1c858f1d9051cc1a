"""Each kind of launch gives the numbers of its plain PyTorch twin."""

import pytest

import kernel_lens as kl
from comparing import assert_matches, clones, dynamic_shapes
from corpus import patterns
from corpus.registry import CASES
from support import both_backends, check, device_of

NAMES = [name for name, case in CASES.items() if case.build.__module__ == patterns.__name__]


@both_backends
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow(keep_every=3)
def test_static(name, backend):
    module, inputs = CASES[name](2, 80, device_of(backend))
    compiled = kl.compile(module, inputs, name=name, backends=[backend])
    first = compiled.run(clones(inputs), backend=backend)
    # On a GPU these are the capture, a replay, and replays at moved addresses.
    for turn in range(1 if backend == "reference" else 8):
        check(compiled, module.reference, [tensor.roll(turn + 1) for tensor in inputs], backend)
    assert_matches(first, module.reference(*clones(inputs)))


@both_backends
@pytest.mark.parametrize("name", NAMES)
def test_dynamic(name, backend):
    case = CASES[name]
    module, inputs = case(2, 80, device_of(backend))
    compiled = kl.compile(module, inputs, name=name, backends=[backend], dynamic_shapes=dynamic_shapes(case.axes))
    for sizes in [(3, 203), (1, 16), (5, 1), (2, 80)] * (1 if backend == "reference" else 3):
        check(compiled, module.reference, case(*sizes, "cpu")[1], backend)
