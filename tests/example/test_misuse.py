"""A call that makes no sense, and a model that PyTorch cannot run, get errors that say so."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kernel_lens as kl
from comparing import Function
from support import check, compile_function


@pytest.fixture(scope="module")
def compiled():
    return compile_function(torch.relu, [torch.ones(3)])


@pytest.mark.parametrize("name", [None, 3, b"model", ["model"]])
def test_load_takes_a_name_or_a_path(name):
    with pytest.raises(kl.UsageError, match="a model's name or a bundle's folder"):
        kl.load(name)


@pytest.mark.parametrize("backend", [["reference"], ("reference",), 0])
def test_backend_is_one_name(compiled, backend, tmp_path):
    x = torch.ones(3)
    for call in (
        lambda: compiled.run((x,), backend=backend),
        lambda: compiled.bind((x,), backend=backend),
        lambda: compiled.as_module(backend),
        lambda: compiled.get_profiler(backend=backend),
        lambda: compiled.get_host_source(backend),
        lambda: compiled.export(tmp_path, "triton-server", backend=backend),
        lambda: compiled.export_library(tmp_path / "plugin.so", backend),
        lambda: compiled.verify(Function(torch.relu), backends=[backend]),
    ):
        with pytest.raises(kl.UsageError, match="the name of one backend"):
            call()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda module: torch.jit.trace(module, torch.ones(3))])
def test_torchscript_is_named(convert):
    with pytest.raises(kl.UsageError, match="TorchScript"):
        kl.compile(convert(nn.Linear(3, 3)), torch.ones(3), backends="reference")
    with pytest.raises(kl.UsageError, match="submodule '1' is a TorchScript"):
        kl.compile(nn.Sequential(nn.Tanh(), convert(nn.Linear(3, 3))), torch.ones(3), backends="reference")


def test_a_compiled_model_inside_a_model_is_named(compiled):
    for model in (compiled.as_module(), nn.Sequential(nn.Tanh(), compiled.as_module()), Function(compiled)):
        with pytest.raises(kl.KernelLensError, match=r"as_module\(\), is called inside a model"):
            kl.compile(model, torch.ones(3), backends="reference")


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    ("model", "example"),
    [
        (nn.Linear(3, 2), torch.ones(4, 3, dtype=torch.float64)),
        (nn.Linear(3, 2, bias=False), torch.ones(2, 4, 3, dtype=torch.float16)),
        (nn.Linear(3, 2), torch.ones(4, 3, dtype=torch.int64)),
        (nn.Conv2d(3, 2, 1), torch.ones(1, 3, 2, 2, dtype=torch.float64)),
        (nn.LayerNorm(3), torch.ones(4, 3, dtype=torch.float64)),
        (nn.BatchNorm1d(3).eval(), torch.ones(4, 3, dtype=torch.float64)),
        (nn.GroupNorm(1, 3), torch.ones(4, 3, 2, dtype=torch.float64)),
        (nn.PReLU(), torch.ones(4, 3, dtype=torch.float64)),
        (nn.Embedding(3, 2), torch.ones(4)),
        (Function(lambda x: x.clone().add_(0.5)), torch.ones(4, dtype=torch.int64)),
        (Function(lambda x: torch.lerp(x, x.double(), 0.5)), torch.ones(4)),
    ],
)
def test_types_that_pytorch_refuses_are_refused(model, example, optimize):
    with pytest.raises(RuntimeError):
        model(example)
    with pytest.raises(kl.TraceError):
        kl.compile(model, example, backends="reference", optimize=optimize)


def test_mixes_that_pytorch_accepts_compile():
    def forward(x, ids):
        normal = F.layer_norm(x.bfloat16(), (3,), x[0], x[1])
        return torch.cat([x, x.double()])[ids], normal, x.half().add_(x).float() * ids[0]

    inputs = [torch.randn(4, 3), torch.tensor([1, 5], dtype=torch.int32)]
    compiled = compile_function(forward, inputs, dynamic_shapes=(None, {0: torch.export.Dim("n", max=5)}))
    check(compiled, forward, [inputs[0], inputs[1].repeat(2)], dtype=torch.bfloat16)
