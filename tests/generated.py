"""What the tests of generated kernels share."""

import torch

from kl_trace._generate import widths
from kl_trace._generate.kernel import GeneratedKernel
from support import check, compile_function
from tracing import operators_in


def operators(compiled):
    return operators_in(compiled.path)


def generate(function, inputs, backend="reference", *, kernels=None, others=(), dtype=None, **options):
    """Compile, and compare on `inputs` and `others`. With `kernels`, the graph is that many launches and no more."""
    compiled = compile_function(function, inputs, backend, optimize=True, **options)
    for each in (inputs, *others):
        check(compiled, function, each, backend, dtype)
    if kernels is not None:
        found = {op: n for op, n in operators(compiled).items() if op not in ("Reshape", "Shape", "Concat")}
        assert found == {"launch": kernels}, f"{found}: {[kernel.name for kernel in compiled.generated_kernels]}"
    return compiled


def source(compiled):
    return "\n".join(kernel.get_kernel_source() for kernel in compiled.generated_kernels)


def force(monkeypatch, template, config):
    """Kernels of this template get this config and no other."""
    configs = GeneratedKernel.configs
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")
    monkeypatch.setattr(
        GeneratedKernel,
        "configs",
        lambda k, bucket: [config] if isinstance(k.parts[0].template, template) else configs(k, bucket),
    )


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape))).to(dtype)


def narrow_below(monkeypatch, limit):
    """Integers have 64 bits from `limit` on, so that small tensors run the kernels that huge ones would."""
    monkeypatch.setattr(widths, "NARROW", limit)
