"""Kernels in Helion, which generates a Triton kernel and its host code in a kernel's first call."""

import pytest
import torch

import kernel_lens as kl
from generated import randn
from support import both_backends, check, compile_function

ROWS = {0: torch.export.Dim("rows", max=300)}


@pytest.fixture
def examples():
    """Helion takes seconds to import, so only a test that runs does that."""
    pytest.importorskip("helion", exc_type=ImportError)  # Helion 1.5.2 does not import under torch 2.11.
    import helion_examples

    return helion_examples


@both_backends
@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.slow(keep_every=2)
def test_kernels_that_have_never_run(dynamic, backend, examples):
    kernels = [
        examples.new(function, static_shapes=not dynamic)
        for function in (examples.add, examples.softmax, examples.matmul)
    ]

    def forward(x, weight):
        return kernels[1](kernels[2](kernels[0](x, x.sin()), weight), scale=0.5)

    def reference(x, weight):
        return (((x + x.sin()) @ weight) * 0.5).softmax(1)

    first, *others = ([randn(rows, 48) / 4, randn(48, 40)] for rows in (20, 1, 131))
    compiled = compile_function(forward, first, backend, dynamic_shapes=(ROWS, None) if dynamic else None)
    assert len(compiled.kernels) >= 3
    for inputs in (first, *others) if dynamic else (first,):
        check(compiled, reference, inputs, backend)


@pytest.mark.slow
def test_a_size_that_the_kernel_specialises_on_is_guarded(examples):
    kernel = examples.new(examples.over_its_length, static_shapes=False)
    shapes = ({0: torch.export.Dim("length", min=5, max=7)},)
    compiled = compile_function(kernel, [torch.randn(6)], dynamic_shapes=shapes)
    for length in (5, 6, 7):
        check(compiled, lambda x: x / len(x), [torch.randn(length)])


@pytest.mark.slow
def test_a_kernel_with_no_config_gets_the_default_where_no_gpu_can_tune_it(examples):
    inputs = [randn(9, 5), randn(9, 5) * 2]
    check(compile_function(examples.helion.kernel(examples.add), inputs), torch.add, inputs)


@pytest.mark.gpu
def test_the_config_that_helion_chooses_is_compiled(examples):
    kernel = examples.helion.kernel(
        examples.add, configs=[examples.helion.Config(block_sizes=[size], num_warps=2) for size in (64, 256)]
    )
    inputs = [randn(1000), randn(1000) * 2]
    compiled = compile_function(kernel, inputs, "onnx", validate=False)
    check(compiled, torch.add, inputs, "onnx")
    (size,) = kernel.bind(tuple(tensor.cuda() for tensor in inputs))._config.block_sizes
    assert compiled.kernels[0].spec.variants[0].grid[0].integer({}) == -(-1000 // size)


@pytest.mark.slow
def test_a_kernel_for_fixed_sizes_is_refused_a_dynamic_one(examples):
    kernel = examples.new(examples.add)
    with pytest.raises(
        kl.TraceError, match=r"(?s)test_helion.py:\d+ gives a dynamic size to 'add'.*static_shapes=False"
    ):
        compile_function(lambda x: kernel(x, x), [randn(9, 5)], dynamic_shapes=(ROWS,))
