"""The built-in backends conform, a third party's is found and conforms, and a broken one harms no other."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lens_models import TwoSteps, two_steps
from typer.testing import CliRunner

import kernel_lens as kl
from corpus import patterns  # noqa: F401  It registers the cases.
from corpus.registry import CASES
from kernel_lens import _build, _compile
from kernel_lens._cli import app
from kernel_lens._reference.backend import ReferenceBackend
from kernel_lens.testing import BackendSuite
from kl_core import BackendRecord, Gpu, HostRunner, backend_names

EXAMPLE = Path(__file__).parents[3] / "examples" / "custom_backend"


class TestReference(BackendSuite):
    backend = "reference"


@pytest.mark.gpu
class TestOnnx(BackendSuite):
    backend = "onnx"


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("tensorrt") is None, reason="needs TensorRT")
class TestTensorRT(BackendSuite):
    backend = "tensorrt"


def compile_without_tensorrt(monkeypatch, module, inputs, **options):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    compiled = kl.compile(module, inputs, backends=["tensorrt"], **options)
    assert {"v2.graph", "v3.graph"} <= compiled.bundle.built("tensorrt").settings.keys()
    with pytest.raises(kl.BackendError, match="pip install tensorrt"):
        compiled.run(inputs)


@pytest.mark.parametrize("arch", [None, "sm_90"])
def test_a_host_with_a_gpu_and_no_tensorrt_compiles_for_it(arch, monkeypatch):
    for module in (_compile, _build):
        monkeypatch.setattr(module, "find_gpu", lambda: Gpu(0, "Some GPU", "sm_90", 13000))
    compile_without_tensorrt(monkeypatch, torch.nn.ReLU(), torch.ones(3), arch=arch)


def test_a_backend_that_refuses_the_model_is_left_out_unless_it_was_named(caplog):
    module, x, options = torch.nn.ReLU(), torch.ones(3).double(), {"arch": "sm_80", "optimize": False}
    assert list(kl.compile(module, x, **options).backends) == ["onnx"]
    assert "was compiled without the backend tensorrt" in caplog.text
    with pytest.raises(kl.BuildError, match="is float64"):
        kl.compile(module, x, backends=["onnx", "tensorrt"], **options)


@pytest.mark.gpu
def test_a_backend_that_cannot_run_here_is_built_only_if_named_and_is_reported_unchecked(monkeypatch, caplog):
    module, inputs = CASES["linear_add_linear"](2, 8, "cuda")
    compile_without_tensorrt(monkeypatch, module, inputs)
    assert "was not compared with PyTorch on tensorrt" in caplog.text
    assert "tensorrt" not in kl.compile(module, inputs).backends


@pytest.mark.parametrize(
    ("method", "fault", "test"),
    [
        ("reset_state", lambda *_: None, "updates_inputs"),
        ("_to_dense", lambda _, runner, view: view.raw(), "strided"),
        ("close", lambda *_: None, "closed"),
        ("_execute", lambda original, *a: original(*a) or a[3][0].fill(0), "right_across"),
    ],
)
def test_the_suite_catches_a_faulty_runner(monkeypatch, method, fault, test):
    original = getattr(HostRunner, method)
    monkeypatch.setattr(HostRunner, method, lambda *given: fault(original, *given))
    (name,) = (name for name in dir(TestReference) if test in name)
    with pytest.raises(AssertionError):
        getattr(TestReference(), name)()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which pip has installed the example."""
    folder = tmp_path_factory.mktemp("custom")
    source = shutil.copytree(EXAMPLE, folder / "source")
    offline = ["--no-build-isolation", "--no-index"] if importlib.util.find_spec("hatchling") else ["--retries=0"]
    command = [sys.executable, "-m", "pip", "install", "--no-deps", *offline, "--target", folder / "site", source]
    done = subprocess.run(command, capture_output=True, text=True)
    if "No matching distribution found for hatchling" in done.stderr or "No module named pip" in done.stderr:
        pytest.skip("needs pip, and hatchling or a package index")
    assert done.returncode == 0, done.stderr
    return folder / "site"


@pytest.mark.slow
def test_the_example_passes_its_own_tests(site, tmp_path):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    tests = shutil.copytree(EXAMPLE / "tests", tmp_path / "tests")
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tests, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "11 passed" in done.stdout, done.stdout


def test_the_example_works_through_its_entry_point_alone(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    assert "evaluator" in backend_names()
    compiled = kl.compile(**two_steps(), backends=["evaluator", "reference"])
    assert {check.backend for check in compiled.verify(TwoSteps()).checks} == {"evaluator", "reference"}
    with pytest.raises(kl.ValidationError, match="does not show its launches"):
        compiled.verify(TwoSteps(first=lambda rows: 1.0), backends="evaluator", across_range=False)
    with pytest.raises(kl.BuildError, match="'host_tiles' uses TMA"):
        kl.compile(*CASES["host_descriptors"](1, 32, "cpu"), backends="evaluator", arch="sm_90")


def test_the_example_finds_the_weights_of_a_later_graph(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    module, x = torch.nn.Linear(64, 64), torch.randn(2, 64)
    module.twice = lambda x: module(module(x))
    methods = {"forward": kl.Method((x,)), "twice": kl.Method((x,))}
    compiled = kl.compile(module, methods=methods, backends="evaluator")
    torch.testing.assert_close(compiled.run((x,), method="twice"), module.twice(x))


def test_a_backend_gets_its_own_options():
    def compile(backend_options):
        backends = ["onnx", "tensorrt"]
        return kl.compile(torch.nn.ReLU(), torch.ones(3), "relu", backends, backend_options=backend_options)

    settings = compile({"tensorrt": {"plugin_api": "v3"}}).bundle.built("tensorrt").settings
    assert "v3.graph" in settings and "v2.graph" not in settings
    for wrong in ({"tensorrt": {"plugin_api": "v4"}}, {"tensorrt": {"api": "v3"}}, {"trt": {}}, {"onnx": 3}, "v3"):
        with pytest.raises(kl.UsageError, match="not valid"):
            compile(wrong)


def test_plugin_api_is_short_for_an_option_of_tensorrt(monkeypatch):
    received = []
    monkeypatch.setattr(
        ReferenceBackend, "build", lambda _, request: received.append(request.options) or BackendRecord()
    )

    def settings(**options):
        compiled = kl.compile(torch.nn.ReLU(), torch.ones(3), "relu", ["reference", "tensorrt"], **options)
        return compiled.bundle.built("tensorrt").settings

    assert settings(plugin_api="v2").keys() & {"v2.graph", "v3.graph"} == {"v2.graph"}
    overridden = settings(plugin_api="v2", backend_options={"tensorrt": {"plugin_api": "v3"}})
    assert overridden.keys() & {"v2.graph", "v3.graph"} == {"v3.graph"}
    assert received == [{}, {}]


def install(name, source, entries, folder, monkeypatch):
    """Register backends as a package of this name would. Gives its dist-info folder."""
    (folder / f"{name}.py").write_text(source)
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[kernel_lens.backends]\n{entries}\n")
    monkeypatch.syspath_prepend(folder)
    return info


SERVED = """
from kl_core import BackendRecord, ServerModel

class Served:
    name, schema_version, automatic = "served", 2, False
    check, load = list, print
    def build(self, request):
        (request.folder / "plan").write_text(request.options["text"])
        return BackendRecord()
    def server_model(self, bundle, served_from):
        return ServerModel({"served/plan": "1/model.plan"}, ['backend: "theirs"'])
"""


def test_a_third_party_s_backend_exports_to_the_server(tmp_path, monkeypatch, caplog):
    info = install("served", SERVED, "served = served:Served", tmp_path, monkeypatch)
    options = {"backends": ["onnx", "served"], "backend_options": {"served": {"text": "a plan"}}, "validate": False}
    compiled = kl.compile(torch.nn.ReLU(), torch.ones(3), "relu", **options)
    model = compiled.export(tmp_path / "both", "triton-server") / "relu_served"
    assert (model / "1/model.plan").read_text() == "a plan"
    assert 'backend: "theirs"' in (model / "config.pbtxt").read_text()
    (info / "entry_points.txt").write_text("[kernel_lens.backends]\nserved = served:Absent\n")
    assert [one.name for one in compiled.export(tmp_path / "broken", "triton-server").glob("relu*")] == ["relu_onnx"]
    caplog.clear()
    shutil.rmtree(info)
    assert [one.name for one in compiled.export(tmp_path / "one", "triton-server").glob("relu*")] == ["relu_onnx"]
    assert "'served', which is not installed" in caplog.text


BROKEN = """
class Newer:
    name, schema_version, automatic = "newer", 3, True
    check = build = load = print

class Moody(Newer):
    name, schema_version = "moody", 2
    def check(self):
        raise OSError("no licence server")
"""


def test_broken_backends_are_listed_with_the_reason_and_disturb_nothing(tmp_path, monkeypatch):
    entries = "newer = unsound:Newer\nmoody = unsound:Moody\ngone = unsound_gone:Backend"
    install("unsound", BROKEN, entries, tmp_path, monkeypatch)
    listed = {one["name"]: one for one in json.loads(CliRunner().invoke(app, ["backends", "--json"]).stdout)}
    for name, reason in {"newer": "schema version 3", "moody": "no licence server", "gone": "No module named"}.items():
        assert reason in listed[name]["reason"] and not listed[name]["builds"]
        assert listed[name]["package"] == "unsound 1"
        with pytest.raises(kl.BackendError, match=f"(?s){reason}.*uninstall unsound"):
            kl.compile(**two_steps(), backends=name)
    assert listed["reference"]["runs"] and "no licence server" in CliRunner().invoke(app, ["backends"]).stdout
    assert "onnx" in kl.compile(torch.nn.ReLU(), torch.ones(3), arch="sm_80").backends
