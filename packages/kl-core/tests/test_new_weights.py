"""New weights on a GPU, against a stand-in driver.

That driver's memory is the host's, so ONNX Runtime's CPU provider can play the CUDA provider for the backend "onnx".
"""

import copy
import types

import numpy as np
import pytest

import stand_in_cuda
from kl_core import CudaRunner, DeviceArray, RunError, UsageError, cuda_call
from kl_core._backend.swap import swap_weights
from stand_in_model import make_checking


def change_executor(model, executor):
    fresh = CudaRunner(model.runner.bundle, executor.open)
    backend = types.SimpleNamespace(name="stand-in", check=list, load=lambda bundle: fresh)
    swap_weights([(backend, {"forward": model.runner})], {0: np.zeros(1, "u1")}, model.runner.bundle, list)


def test_another_executor_takes_over_the_state_the_bound_calls_and_their_faults(model, executor, driver):
    make_checking(executor), make_checking(second := stand_in_cuda.Executor(driver))
    x = DeviceArray.from_numpy(np.ones(8, "f4"))
    bound = model.runner.bind((x,))
    for serving in (executor, second):
        for _ in range(4):
            model.expect(DeviceArray.from_numpy(bound().numpy()), np.ones(8))
            model(8)
        with pytest.raises(RunError, match="index -3 is out of range"):
            model.runner.run((DeviceArray.from_numpy(np.full(8, -3, "f4")),))
        model.calls += 1
        assert any(captured for _, _, captured in serving.runs)
        if serving is executor:
            change_executor(model, second)
            assert not executor.steps
    x.upload(np.full(8, -5, "f4"))
    bound()
    with pytest.raises(RunError, match="index -5 is out of range"):
        bound.check()


def test_an_executor_that_the_callers_graph_uses_stays(model, driver):
    model(8), model(8)
    x = DeviceArray.from_numpy(np.ones(8, "f4"), stream=21)
    bound = model.runner.bind((x,))
    cuda_call("cuStreamBeginCapture", 21, 0)
    bound()
    cuda_call("cuGraphDestroy", cuda_call("cuStreamEndCapture", 21))
    with pytest.raises(UsageError, match="your CUDA graph refers to it"):
        change_executor(model, stand_in_cuda.Executor(driver))
    model(8)


@pytest.fixture(scope="module")
def network():
    """A plain graph of two methods. Only the second has a batch norm, whose weights ONNX Runtime copies."""
    torch, kl = pytest.importorskip("torch"), pytest.importorskip("kernel_lens")
    module = torch.nn.ModuleDict({"dense": torch.nn.Linear(4, 4), "norm": torch.nn.BatchNorm2d(2)}).eval()
    module["both"] = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), module["norm"], module["dense"])
    x = torch.randn(3, 2, 4, 4)
    methods = {"dense": kl.Method((x,)), "both": kl.Method((x,))}
    return module, x, kl.compile(module, methods=methods, backends="onnx", arch="sm_90", optimize=False).path


@pytest.fixture
def on_the_cpu_provider(network, driver, monkeypatch):
    from kl_ort import OrtBackend, _backend, _executor

    class Executor(_executor.SessionExecutor):
        def _require_gpu(self):
            self.device = ("cpu", 0)

        def run(self, *arguments):
            driver.finish()
            super().run(*arguments)

    monkeypatch.setenv("KERNEL_LENS_REPLAY", "0")
    monkeypatch.setattr(OrtBackend, "check", lambda self: [])
    monkeypatch.setattr(_backend, "SessionExecutor", Executor)
    monkeypatch.setattr(_executor, "CUDA", _executor.CPU)
    monkeypatch.setattr(_executor, "_cuda_options", lambda *_: {})
    monkeypatch.setattr(_executor, "has_pool", lambda _: False)
    monkeypatch.setattr(_executor, "may_use_cublas", lambda _: False)
    monkeypatch.setattr(_executor, "finder_of", lambda _: b"")


def test_onnx_writes_weights_in_place_unless_the_runtime_has_copied_them(network, on_the_cpu_provider):
    import torch

    import kl_ort

    module, x, path = network
    module = copy.deepcopy(module)

    def change(*names):
        weights = {name: module.state_dict()[name].add_(torch.rand(())) for name in names}
        model.load_weights(weights)

    def check(method, call=None):
        found = call().numpy() if call else model.run((x.numpy(),), method=method)
        np.testing.assert_allclose(found, module[method](x).detach().numpy(), atol=1e-5)

    with kl_ort.load(path) as model:
        change("dense.bias")  # Nothing is loaded yet.
        bound = model.bind((DeviceArray.from_numpy(x.numpy()),), method="dense")
        check("dense", bound)
        change("dense.weight")
        check("dense", bound), check("both")  # This graph is loaded only now.
        assert model._bundle.path == path
        change("norm.running_mean", "dense.bias")
        check("dense", bound), check("both")
        assert model._bundle.path != path
        change("dense.weight")
        check("dense", bound), check("both")
