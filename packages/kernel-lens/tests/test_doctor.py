"""`doctor` names what would fail only later: a runtime with no code for the GPU, and a missing `Python.h`."""

import json
import sysconfig
import types
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kl_ort
from kernel_lens._cli import app, host
from kl_core import Gpu
from kl_ort import _gpu_code
from kl_ort._gpu_code import GpuCode
from kl_trt import _runtime as trt_runtime


def finding(subject, *options):
    found = json.loads(CliRunner().invoke(app, ["doctor", "--json", *options]).stdout)
    (one,) = (one for one in found["findings"] if one["subject"] == subject)
    assert one["ok"] or not found["ok"]
    return one


def gpu_of(arch):
    return lambda: Gpu(0, "A GPU", arch, 13000)


@pytest.mark.parametrize(("arch", "ok"), [("sm_86", True), ("sm_90", True), ("sm_35", False)])
def test_it_reads_which_gpus_onnx_runtime_has_code_for(monkeypatch, arch, ok):
    onnxruntime = pytest.importorskip("onnxruntime")
    if not Path(onnxruntime.__path__[0], _gpu_code._PROVIDER).exists():
        pytest.skip("needs onnxruntime-gpu")
    monkeypatch.setattr(_gpu_code, "find_gpu", gpu_of(arch))
    found = finding("ONNX Runtime's GPU code", "-b", "onnx", "--to", "run")
    assert found["ok"] == ok and ok != (f"no code for this GPU, which is {arch}" in found["detail"])
    assert found["subject"] not in [one.subject for one in kl_ort.OrtBackend().check()]


@pytest.mark.parametrize(
    ("target", "archs"),
    [
        (GpuCode(80, is_ptx=False, exact=False), [80, 89]),
        (GpuCode(90, is_ptx=True, exact=False), [90, 100, 103, 120]),
        (GpuCode(90, is_ptx=True, exact=True), [90]),
        (GpuCode(100, is_ptx=False, exact=False), [100, 103]),
    ],
)
def test_where_code_runs(target, archs):
    assert [arch for arch in (75, 80, 89, 90, 100, 103, 120) if target.runs_on(arch)] == archs


@pytest.mark.parametrize(
    ("version", "arch", "count"), [("10.7.0", "sm_100", 1), ("10.8.0", "sm_100", 0), ("8.6", "sm_90", 0)]
)
def test_a_tensorrt_from_before_blackwell(monkeypatch, version, arch, count):
    monkeypatch.setattr(trt_runtime, "find_gpu", gpu_of(arch))
    monkeypatch.setattr(
        trt_runtime, "import_runtime", lambda: types.SimpleNamespace(__version__=version, __path__=[""])
    )
    assert [one.ok for one in trt_runtime.check_gpu_code()] == [False] * count


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_missing_python_header_matters_on_a_gpu(monkeypatch, tmp_path, has_gpu):
    monkeypatch.setattr(host, "sysconfig", types.SimpleNamespace(**vars(sysconfig) | {"get_path": lambda *_: tmp_path}))
    monkeypatch.setattr(host, "find_gpu", gpu_of("sm_90") if has_gpu else lambda: None)
    found = finding("Python.h", "-b", "reference")
    assert found["ok"] != has_gpu and "is missing" in found["detail"] and "-dev" in found["detail"] + found["fix"]
    (tmp_path / "Python.h").touch()
    assert "is missing" not in finding("Python.h", "-b", "reference")["detail"]
