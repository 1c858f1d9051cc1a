"""`compile` publishes only what agrees with the module."""

import logging

import pytest
import torch
from lens_models import two_steps

import kernel_lens as kl
import kl_trace
from kl_trace._verify import validate
from support import both_backends, device_of


@pytest.fixture
def compile_checked(backend, monkeypatch, empty_cache):
    """With no GPU, the same comparison is made on the reference backend."""

    def compare_here(staged, graphs):
        validate.compare_graphs(staged, graphs, [backend])

    if backend == "reference":
        monkeypatch.setattr(kl_trace, "validate_bundle", compare_here)

    def build(validate=True, **changes):
        return kl.compile(**two_steps(device_of(backend), **changes), backends=backend, validate=validate)

    return build


@both_backends
def test_a_difference_at_another_shape_fails_and_replaces_nothing(compile_checked, backend):
    good = compile_checked()
    arguments = two_steps(device_of(backend), second=lambda rows: 0.01 * (rows != 8))
    arguments["model"].linear.bias.data += 1
    with pytest.raises(kl.ValidationError, match=r"at rows=11\..*launch 1, of 'shift_kernel'"):
        kl.compile(**arguments, backends=backend)
    assert kl.load("custom_model").path == good.path
    assert kl.compile(**arguments, backends=backend, validate=False).path != good.path


@both_backends
def test_an_unchanged_model_is_compared_once(compile_checked, caplog):
    def comparisons(**options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "kernel_lens"):
            compile_checked(**options)
        return caplog.text.count("Comparing ")

    assert [comparisons(validate=False), comparisons(), comparisons()] == [0, 1, 0]


@pytest.mark.parametrize("backend", ["reference"])
def test_a_shape_that_the_module_rejects_gives_way_to_another(compile_checked):
    with pytest.raises(kl.ValidationError, match=r"at rows=(9|13)\."):
        compile_checked(first=lambda rows: (rows != 8) / (rows - 11))


@pytest.mark.parametrize("backend", ["reference"])
def test_a_module_that_rejects_all_other_shapes_passes_with_a_warning(compile_checked, caplog):
    compile_checked(first=lambda rows: {8: 0.0}[rows])
    assert "was not compared on reference at rows=" in caplog.text


def test_it_says_when_it_did_not_compare(caplog):
    kl.compile(**two_steps(), backends="reference")
    reason = "the example is not on a GPU" if torch.cuda.is_available() else "there is no GPU here"
    assert f"was not compared with PyTorch: {reason}" in caplog.text
