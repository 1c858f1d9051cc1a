"""The model's code takes the path that it takes in eager PyTorch, or is refused."""

import contextlib
import numbers
import random

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, is_fake

from comparing import dynamic_shapes
from kl_core import TraceError
from tracing import Recording

ROWS = dynamic_shapes([{0: "seq"}])

CAUGHT = {
    "numpy": lambda x: x.numpy().max(),
    "address": lambda x: x.data_ptr() // 2,
    "random": lambda x: random.random(),
    "random integer": lambda x: random.randrange(3),
    "random array": lambda x: np.random.rand(3)[0],
    "random branch": lambda x: 2 if np.random.uniform(0, 1) < 2 else 3,
    "random argument": lambda x: torch.full((3,), random.random()),
    "random tensor": lambda x: torch.tensor(random.random()),
    "random text": lambda x: len(f"{random.random()}"),
}


def catching(factor):
    def forward(x):
        with contextlib.suppress(BaseException):
            return x * factor(x)
        return x + 1

    return forward


@pytest.mark.parametrize("name", CAUGHT)
def test_the_model_cannot_catch_a_refusal(name):
    with pytest.raises(TraceError, match=r"test_trace_is_unseen\.py:\d+"):
        Recording(catching(CAUGHT[name]), [torch.ones(3)])


@pytest.mark.parametrize("module", [random, np.random], ids=["python", "numpy"])
def test_a_random_number_that_only_training_uses_is_not_refused(module):
    def forward(x, training=False):
        chance = module.uniform(0, 1)
        return x if training and chance < 0.5 else x * 2

    Recording(forward, [torch.ones(3)]).check(forward, [torch.randn(3)])


def test_the_model_may_catch_what_eager_raises_too():
    def forward(x):
        try:
            return x.sum(5)
        except IndexError:
            return x * 2

    Recording(forward, [torch.ones(3)]).check(forward, [torch.randn(3)])


def test_a_size_that_is_hashed_under_an_except_is_fixed():
    def forward(x):
        with contextlib.suppress(BaseException):
            return x * {3: 2.0}[x.shape[0]]
        return x + 1

    Recording(forward, [torch.ones(3)], ROWS).check(forward, [torch.randn(3)])


def is_plain(value):
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def matches_an_int(x):
    match x.shape[0]:
        case int():
            return True
    return False


kind_of = type


def has_bytes(size):
    try:
        return size.to_bytes(2, "little") == b"\3\0"
    except AttributeError:
        return False


def test_a_method_of_int_fixes_the_size():
    Recording(lambda x: x * 2 if has_bytes(x.shape[0]) else x * 3, [torch.ones(3)], ROWS).check(
        lambda x: x * 2, [torch.randn(3)]
    )


def test_code_that_skips_for_a_fake_tensor_what_cannot_be_traced_may_do_so():
    def forward(x):
        assert isinstance(x, FakeTensor) or x.numpy().size
        return x * 2

    Recording(forward, [torch.ones(3)]).check(forward, [torch.randn(3)])


QUESTIONS = {
    "type": lambda x: type(x) is torch.Tensor,
    "type in a helper": lambda x: is_plain(x + 1),
    "name of the type": lambda x: type(x).__name__ == "Tensor",
    "__class__": lambda x: x.__class__ is torch.Tensor,
    "type of a size": lambda x: type(x.shape[0]) is int,
    "int": lambda x: isinstance(x.size(0), int),
    "float": lambda x: isinstance(x.shape[0] / 2, (str, float)),
    "bool": lambda x: isinstance(x.shape[0] > 2, bool),
    "Integral": lambda x: isinstance(x.numel(), numbers.Integral),
    "match": matches_an_int,
    "another name for type": lambda x: kind_of(x) is torch.Tensor,
    "FakeTensor": lambda x: not isinstance(x, FakeTensor),
    "is_fake": lambda x: not is_fake(x),
    "SymInt": lambda x: not isinstance(x.shape[0], torch.SymInt) and isinstance(x.shape[0], (torch.SymInt, int)),
    "other uses of type": lambda x: type(int) is type and isinstance(int, type) and type("A", (), {}).__name__ == "A",
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_types_are_those_of_eager(name):
    question = QUESTIONS[name]
    assert question(torch.ones(3))
    recording = Recording(lambda x: x * 2 if question(x) else x * 3, [torch.ones(3)], dynamic_shapes=ROWS)
    recording.check(lambda x: x * 2, [torch.randn(5)])
    assert "type" not in globals() and "isinstance" not in globals() and kind_of is type
    assert not any("__class__" in vars(kind) for kind in (FakeTensor, torch.SymInt))


def test_attention_may_be_called_as_an_exported_program_calls_it():
    def forward(x, mask):
        return torch.ops.aten.scaled_dot_product_attention.default(x, x, x, mask)

    inputs = [torch.randn(1, 2, 3, 4), torch.randn(3, 3)]
    Recording(forward, inputs).check(forward, inputs)
