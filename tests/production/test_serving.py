"""A bundle, away from the process and the cache that made it."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import faults
import kernel_lens as kl
import kl_core
from comparing import dynamic_shapes
from kl_ort._graph_needs import _WITHOUT_CUDNN
from production.models import DEVICE, Scaled, factor_of, scaled
from support import check, compile_function, device_of

SERVE = Path(__file__).with_name("serve.py")
NO_COMPILER = {"CXX": "no-compiler", "CC": "no-compiler"}
NAME = '../it\'s a "name"\n*/ 模型'


def test_a_bundle_runs_read_only_from_any_path_with_no_compiler(backend, python, tmp_path, empty_cache):
    Scaled(3.0).compile(NAME, backend).close()
    folder = kl.load(NAME).export(tmp_path / "first").rename(tmp_path / 'it\'s "moved"\n模型')
    shutil.rmtree(empty_cache)
    assert list(tmp_path.iterdir()) == [folder]
    code = "import sys, kernel_lens, production.models as m; print(m.factor_of(kernel_lens.load(sys.argv[1])))"
    assert python("-c", code, folder, prefix=faults.read_only(folder), **NO_COMPILER).split()[-1] == "3"


def test_a_bundle_holds_no_path_of_this_host(exported):
    here = [os.fsencode(path) for path in (kl_core.cache_dir(), exported, Path(__file__).parent)]
    assert [name for name, data in faults.contents(exported).items() if any(path in data for path in here)] == []


@pytest.mark.slow
def test_a_pickled_model_runs_in_a_worker(backend, python):
    with Scaled(3.0).compile("pickled", backend) as model:
        code = (
            "import sys, pickle, production.models as m; print(m.factor_of(pickle.loads(bytes.fromhex(sys.argv[1]))))"
        )
        assert python("-c", code, pickle.dumps(model).hex(), **NO_COMPILER).split()[-1] == "3"
    with pytest.raises(kl.KernelLensError, match="closed"):
        factor_of(model)


def test_libraries_are_extracted(exported, tmp_path):
    (library,) = exported.glob("onnx/*.so")
    assert kl.extract_libs(kl.load(exported), tmp_path) == [tmp_path / library.name]
    assert kl.load(exported).export_library(tmp_path / "ops.so").read_bytes() == library.read_bytes()


def test_without_torch_a_bundle_opens_and_a_missing_gpu_is_named(exported, python):
    output = python(SERVE, exported, exported.with_name("example.npz"), CUDA_VISIBLE_DEVICES="", **NO_COMPILER)
    assert "opened served\nrefused: NVIDIA GPU" in output


@pytest.mark.gpu
def test_without_torch_a_bundle_runs_numpy_cupy_and_dlpack(exported, python):
    output = python(SERVE, exported, exported.with_name("example.npz"), **NO_COMPILER)
    assert "ran numpy" in output
    pytest.importorskip("cupy")
    assert "ran cupy\nran dlpack" in output


@pytest.mark.gpu
def test_another_arch_is_refused_before_native_code_loads():
    other = "sm_90" if kl_core.find_gpu().arch.startswith("sm_8") else "sm_80"
    model = Scaled(7.0).compile("elsewhere", "onnx", arch=other)
    with pytest.raises(kl.KernelLensError, match=rf"(?s)compiled for {other}.*arch="):
        factor_of(model)
    (library,) = model.path.glob("onnx/*.so")
    assert library.name not in Path("/proc/self/maps").read_text()


class Table(torch.nn.Module):
    """One weight of more than 2 GiB, in which each row holds its own number."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(2**19 + 8, device=DEVICE).float()[:, None].repeat(1, 1024))

    def forward(self, index):
        return scaled(torch.nn.functional.embedding(index, self.table), 2.0)


@pytest.mark.slow
def test_weights_past_2_gb(backend, empty_cache):
    index = np.array([0, 1234, 2**19 + 7])
    try:
        kl.compile(Table(), (torch.tensor([1, 2, 3], device=DEVICE),), name="large", backends=[backend]).close()
        with kl.load("large") as model:
            assert (model.path / kl_core.WEIGHTS).stat().st_size > 2**31
            np.testing.assert_array_equal(model.run((index,)), np.repeat(2.0 * index[:, None], 1024, 1))
    finally:
        shutil.rmtree(empty_cache, ignore_errors=True)


@pytest.mark.slow
def test_a_run_leaves_the_home_folder_and_the_environment_alone(backend, python, tmp_path, monkeypatch):
    """ONNX Runtime's telemetry would write there."""
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    code = (
        "import os, sys, kernel_lens, production.models as m; m.factor_of(kernel_lens.load(sys.argv[1]));"
        "print('ORT_DISABLE_TELEMETRY' in os.environ)"
    )
    with Scaled().compile("quiet", backend) as model:
        assert python("-c", code, model.path, HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path)).split() == ["False"]
    assert [path for path in tmp_path.iterdir() if path.name != ".nv"] == []  # That one is the driver's.


@pytest.mark.parametrize(("last", "unused"), [(torch.relu, "cudnn"), (torch.sum, "convolutions")])
def test_cudnn_is_left_out_only_if_no_operator_needs_it(last, unused):
    compiled = compile_function(lambda x: last(scaled(x @ x, 2.0)), [torch.ones(4, 4)], optimize=False)
    assert compiled.bundle.built("reference").settings == {unused: "unused"}


@pytest.mark.parametrize(
    ("convolved", "multiplied", "is_on"),
    [(torch.half, torch.half, True), (torch.half, torch.float, False), (torch.float, torch.half, False)],
    ids=str,
)
def test_tf32_is_switched_on_only_where_it_rounds_nothing(convolved, multiplied, is_on):
    def forward(x):
        y = F.conv1d(x, x).to(multiplied)
        return y @ y.mT

    compiled = compile_function(forward, [torch.ones(4, 4, 8, dtype=convolved)], optimize=False)
    assert compiled.bundle.manifest.tf32_switch("reference") == is_on


@pytest.mark.gpu
def test_the_runtime_has_a_plan_for_each_float16_convolution(capfd):
    """Where cuDNN has none without tensor cores, ONNX Runtime logs an error before it takes one with them."""
    nn = torch.nn
    growing = [nn.ConvTranspose1d(512 >> at, 256 >> at, 2 * by, by, by // 2) for at, by in enumerate((8, 8, 2, 2))]
    module = nn.Sequential(nn.Conv1d(80, 512, 7, padding=3), *growing, nn.Conv1d(32, 32, 11, dilation=5)).half().cuda()
    x = torch.randn(4, 80, 100, dtype=torch.half, device="cuda")
    assert kl.compile(module.eval(), (x,), backends="onnx", optimize=False).verify(module).ok
    assert "onnxruntime" not in capfd.readouterr().err


def test_cublas_gets_no_workspace_if_no_operator_needs_it():
    compiled = compile_function(lambda x: scaled(x + 1, 2.0), [torch.ones(4, 4)])
    assert compiled.bundle.built("reference").settings == {"cudnn": "unused", "cublas": "unused"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool], ids=str)
def test_large_weights_are_packed_on_the_gpu(dtype, backend):
    weights = [(torch.randn(1100, 1001 + at) * 9).to(device_of(backend), dtype) for at in range(3)]

    def forward(rows):
        return [weight[rows] for weight in weights]

    compiled = compile_function(forward, [torch.tensor([0, 1099])], backend, optimize=True)
    assert (f"{backend}/weights.json" in compiled.bundle.manifest.files) == (dtype != torch.bool)
    check(compiled, forward, [torch.tensor([1099, 7])], backend)


def test_each_operator_that_goes_without_cudnn_does(backend):
    def forward(x):
        sides, steps = (x > 0).long(), torch.arange(x.shape[0], device=x.device)
        written = x.clone()
        written[:, sides[0, :1]] = x[:, :1] * 2
        unary = x.abs().log(), x.ceil(), x.cos(), x.erf(), x.exp().rsqrt(), x.floor(), -x, x.relu(), x.sigmoid()
        binary = x.sin() - x.tanh(), (x / 3) ** 2, x.maximum(-x), x.minimum(-x), steps % 3, x @ x.T, x[None] @ x.T[None]
        tests = (x >= 0) & (x < 1) | ~(x <= -1), sides == 1, torch.where(x.isnan(), x + 1, x)
        moves = F.pad(x, (1, 2)), x.repeat(1, 2), x.triu(), torch.cat([x, x]), x[:, :1].expand_as(x), x.T.contiguous()
        indexed = x[:, sides[0]], x.gather(1, sides), x.scatter(1, sides[:, :1], x), written
        return unary, binary, tests, moves, indexed, F.layer_norm(x, (3000,)), x.roll(2, 1), F.glu(x)

    torch.manual_seed(0)
    compiled = compile_function(forward, [torch.randn(4, 3000)], backend, dynamic_shapes=dynamic_shapes([{0: "batch"}]))
    assert compiled.bundle.built(backend).settings == {"cudnn": "unused"}
    used = {node.op_type for node in onnx.load(compiled.path / kl_core.GRAPH).graph.node}
    assert _WITHOUT_CUDNN - used <= {"Identity", "Squeeze"}  # Those compute nothing.
    check(compiled, forward, [torch.randn(3, 3000)], backend)


def test_a_biased_softmax_of_long_rows_keeps_cudnn(backend):
    def forward(x, bias):
        return (x + bias).softmax(-1)

    inputs = [torch.randn(3, 5000), torch.randn(1, 5000)]
    compiled = compile_function(forward, inputs, backend)
    assert compiled.bundle.built(backend).settings == {"convolutions": "unused"}
    check(compiled, forward, inputs, backend)
