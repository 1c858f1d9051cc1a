"""A `torch._assert_async` needs no read on the host, and its failure is an error in that call."""

import pytest
import torch

import kernel_lens as kl
from comparing import Function
from support import both_backends, check, compile_function, device_of

FAILED = r"The assertion at \S*test_assertions.py:\d+ failed"
GOOD, BAD = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([1.0, -2.0, 3.0])


def assert_reported(compiled, backend, bad, match=FAILED):
    with pytest.raises(kl.RunError, match=match):
        compiled(bad.to(device_of(backend), copy=True))


def positive(x):
    torch._assert_async((x > 0).all(), "x must be positive")


def updated_later(x):
    flag = x.min().clamp(min=0)
    torch._assert_async(flag)
    return flag.zero_() + x


def only_in_place(x):
    positive(x)
    x.mul_(2)


def after_a_read(x):
    doubled = x[x.abs() > 1] * 2
    positive(doubled)
    return doubled.sum()


def before_a_read(x):
    positive(x)
    return x[x.abs() > 1]


def on_a_selection(x):
    positive(x[x.abs() > 1].cumsum(0))
    return x + 1


MODELS = {
    "floats": lambda x: (positive(x), x * 2)[1],
    "a_view": lambda x: (positive(x), (x * 2)[1:].expand(2, 2))[1],
    "integers": lambda x: (positive(x), x.argsort())[1],
    "bools": lambda x: (positive(x), x > 1)[1],
    "a_view_of_the_input": lambda x: (positive(x), x[1:])[1],
    "a_constant": lambda x: (positive(x), torch.ones(2, device=x.device))[1],
    **{each.__name__: each for each in (updated_later, only_in_place, after_a_read, before_a_read, on_a_selection)},
}


@both_backends
@pytest.mark.parametrize("name", MODELS)
def test_a_failure_is_an_error_and_the_model_goes_on(name, backend):
    compiled = compile_function(MODELS[name], [GOOD.clone()], backend)
    assert_reported(compiled, backend, BAD)
    check(compiled, MODELS[name], [GOOD.clone()], backend)


@both_backends
def test_each_assertion_names_its_own_line(backend):
    def forward(x):
        torch._assert_async(x[0] > 0)
        torch._assert_async(x[1] > 0)
        return x * 2

    compiled = compile_function(forward, [GOOD], backend)
    assert len(compiled.generated_kernels) <= 2
    for line, bad in enumerate([torch.tensor([-1.0, 2.0, 3.0]), BAD], forward.__code__.co_firstlineno + 1):
        assert_reported(compiled, backend, bad, match=rf"test_assertions.py:{line} ")


@both_backends
def test_an_assertion_holds_only_at_the_sizes_that_make_it(backend):
    def forward(x):
        if len(x) > 2:
            positive(x)
        return x * 2

    compiled = compile_function(forward, [GOOD], backend, dynamic_shapes=({0: torch.export.Dim("n", min=2, max=8)},))
    check(compiled, forward, [BAD[:2].clone()], backend)
    assert_reported(compiled, backend, BAD)


@both_backends
@pytest.mark.parametrize("optimize", ["auto", False])
def test_it_is_checked_when_each_result_is_empty(optimize, backend):
    def forward(x, y):
        positive(x)
        return y * 2

    shapes = (None, {0: kl.may_be_empty(torch.export.Dim("n", max=8))})
    compiled = compile_function(forward, [GOOD, BAD], backend, dynamic_shapes=shapes, optimize=optimize)
    for y in (torch.empty(0), BAD):
        check(compiled, forward, [GOOD, y], backend)
        with pytest.raises(kl.RunError, match=FAILED):
            compiled(BAD.to(device_of(backend)), y.to(device_of(backend)))


def test_a_float8_result_is_passed_over():
    def forward(x):
        positive(x)
        return x.to(torch.float8_e4m3fn), x * 2

    assert_reported(compile_function(forward, [GOOD], "reference", arch="sm_80"), "reference", BAD)


@both_backends
@pytest.mark.parametrize("name", ["floats", "a_view", "a_view_of_the_input", "only_in_place"])
def test_it_is_checked_without_the_optimiser(name, backend):
    compiled = compile_function(MODELS[name], [GOOD.clone()], backend, optimize=False)
    assert_reported(compiled, backend, BAD)
    check(compiled, MODELS[name], [GOOD.clone()], backend)


def test_an_assertion_on_weights_alone_is_kept():
    def forward(x):
        positive(BAD)
        return x * 2

    assert_reported(compile_function(forward, [GOOD], "reference"), "reference", GOOD)


def exported(forward, *inputs):
    return torch.export.export(Function(forward), inputs)


@both_backends
def test_an_exported_program_keeps_its_checks_on_values(backend):
    def forward(x, count):
        torch._check(count.item() <= 3)
        return x * 2

    x, three, four = (tensor.to(device_of(backend)) for tensor in (GOOD, torch.tensor(3), torch.tensor(4)))
    compiled = kl.compile(exported(forward, x, three), (x, three), backends=[backend])
    check(compiled, forward, [x, three], backend)
    with pytest.raises(kl.InputError, match="is 4"):
        compiled(x, four)


def test_the_bounds_that_export_asserts_by_itself_cost_no_read():
    def forward(x):
        return x[x > 0].sum()

    program = exported(forward, GOOD)
    assert "_assert_scalar" in str(program.graph)
    bound = kl.compile(program, (GOOD,), backends=["reference"]).bind((BAD,))  # A method that reads cannot be bound.
    assert bound().item() == 4
