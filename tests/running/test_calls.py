"""The forms that arguments, results and dynamic shapes may take, and the errors for wrong ones."""

import ast
import collections
import subprocess
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.export import Dim

import kernel_lens as kl
from comparing import Function, assert_matches, dynamic_shapes
from kernels import Mixed, scale, scaled
from support import both_backends, check, compile_function, device_of

Pair = collections.namedtuple("Pair", "low high")


class Nested(torch.nn.Module):
    def forward(self, x, extra, *, gain, mode="plain"):
        return {"pair": Pair(scaled(x), extra["y"][0] * gain), "same": x, "mode": mode, "list": [x > 0, None]}


@both_backends
def test_nested_arguments_and_results(backend):
    x, y, gain = (torch.randn(size, device=device_of(backend)) for size in (5, 3, 1))
    kwargs = {"gain": gain, "mode": "loud"}
    compiled = kl.compile(Nested(), (x, {"y": [y]}), backends=[backend], kwargs=kwargs)
    result = compiled.run((x, {"y": [y]}), backend=backend, kwargs=kwargs)
    assert_matches(result["pair"].low, x * 2)
    assert_matches(result["pair"].high, y * gain)
    assert (result["mode"], result["list"][1]) == ("loud", None)
    assert result["same"] is x
    with pytest.raises(kl.InputError, match=r"mode.*'loud'.*'quiet'"):
        compiled.run((x, {"y": [y]}), backend=backend, kwargs={**kwargs, "mode": "quiet"})


@both_backends
def test_wrong_inputs_are_named(backend):
    device = device_of(backend)
    compiled = kl.compile(Mixed().to(device), torch.randn(4, 32, device=device), backends=[backend])
    good = torch.randn(4, 32, device=device)
    compiled.run(good, backend=backend)
    wrong = {
        "expected 1.*got 2": (good, good),
        "'x'.*expected dtype float32, got float16": good.half(),
        "'x'.*expected rank 2.*got rank 3": good[None],
        r"(?s)'x'.*\(4, 32\), got \(3, 32\).*dynamic_shapes": good[:3],
        "'x'.*got (cpu|torch.strided on meta)": good.to("meta" if backend == "reference" else "cpu"),
        "'x'.*got str": "text",
    }
    for message, inputs in wrong.items():
        with pytest.raises(kl.InputError, match=message):
            compiled.run(inputs, backend=backend)


@both_backends
def test_strided_misaligned_and_numpy_inputs(backend):
    compiled = compile_function(lambda x: scaled(x, out=x) + 1, [torch.randn(4, 6)], backend)
    for cut in (lambda m: m[:24].view(6, 4).t(), lambda m: m[1:25].view(4, 6), lambda m: m.view(4, 12)[:, ::2]):
        ours = torch.randn(48, device=device_of(backend))
        theirs = ours.clone()
        assert_matches(compiled.run(cut(ours), backend=backend), cut(theirs).mul_(2) + 1)
        assert torch.equal(ours, theirs)
    array = np.ones((6, 4), np.float32).T
    result = compiled.run(array, backend=backend)
    assert isinstance(result, np.ndarray)
    assert (result == 3).all()
    assert (array == 2).all()


class Two(torch.nn.Module):
    def forward(self, a, b):
        return scaled(a).sum(1), scaled(b)


N = Dim("n", min=1, max=40)
FORMS = {
    "tuple": ({0: N}, {0: 2 * N + 1}),
    "by name": {"a": [N, None], "b": {0: Dim("m", max=99)}},
    "automatic": ({0: Dim.AUTO, 1: Dim.STATIC}, {0: Dim.DYNAMIC}),
    "true": True,
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_dynamic_shapes(form):
    example = torch.randn(4, 3), torch.randn(9)
    compiled = kl.compile(Two(), example, backends=["reference"], dynamic_shapes=FORMS[form], dynamic_max=64)
    for n in (1, 7, 31):
        check(compiled, lambda a, b: ((a * 2).sum(1), b * 2), [torch.randn(n, 3), torch.randn(2 * n + 1)])
    with pytest.raises(kl.InputError, match="65"):
        compiled.run((torch.randn(65, 3), torch.randn(131)), backend="reference")


def test_true_leaves_fixed_the_axes_that_weights_fix():
    module = Mixed()
    compiled = kl.compile(module, torch.randn(2, 5, 32), backends=["reference"], dynamic_shapes=True)
    check(compiled, module.reference, [torch.randn(3, 1, 32)])
    with pytest.raises(kl.InputError, match="Axis 2 was compiled as fixed"):
        compiled.run(torch.randn(2, 5, 31), backend="reference")


@pytest.mark.parametrize("shapes", [({0: N},), ({5: N}, None), {"c": None}, ({0: N}, {0: N}), ({0: 1.5}, None), 7])
def test_wrong_dynamic_shapes_are_explained(shapes):
    with pytest.raises(kl.UsageError, match="Fix: "):
        kl.compile(Two(), (torch.randn(4, 3), torch.randn(9)), backends=["reference"], dynamic_shapes=shapes)


@both_backends
def test_a_model_with_no_kernel(backend):
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU()).to(device_of(backend))
    compiled = kl.compile(module, torch.randn(2, 3, device=device_of(backend)), backends=[backend])
    check(compiled, module, [torch.randn(2, 3)], backend)


@triton.jit
def negate(x, out, n, factor, BLOCK: tl.constexpr):
    scale(x, out, n, -factor, BLOCK)


@both_backends
def test_a_model_that_only_returns_its_input_gives_a_copy(backend):
    def shortened(x):
        return x[-4:] * 2 if len(x) > 4 else x.float()

    compiled = compile_function(shortened, [torch.ones(6)], backend, dynamic_shapes=dynamic_shapes([{0: "batch"}]))
    for length in (1, 4, 5):
        check(compiled, shortened, [torch.randn(length)], backend)
    with pytest.raises(kl.TraceError, match="returns no new tensor"):
        compile_function(lambda x: (x.exp(), x)[1], [torch.ones(6)], backend)


@pytest.mark.parametrize("layer", [torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d])
def test_a_norm_that_updates_its_statistics_is_told_to_stop_training(layer):
    module, x = layer(3, track_running_stats=True), torch.randn(2, 3, 5)
    with pytest.raises(kl.TraceError, match=r"(?s)updates batch norm statistics.*eval\(\)"):
        kl.compile(module, x, backends="reference")
    check(kl.compile(module.eval(), x, backends="reference"), module, [x])


def test_built_parts_are_reused_and_never_stale(empty_cache, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)

    def build(kernel=scale, weight=1.0, factor=2.0):
        weight = torch.full((5,), weight)
        compiled = compile_function(lambda x: scaled(x, factor, kernel=kernel) * weight, [torch.ones(5)], name="same")
        return compiled.run(torch.ones(5), backend="reference")[0].item()

    def parts():
        return {
            f: f.stat().st_ino
            for end in ("so", "cubin")
            for f in empty_cache.rglob(f"*.{end}")
            if "models" not in f.parts
        }

    assert build() == 2
    first = parts()
    assert {file.suffix for file in first} == {".so", ".cubin"}
    assert (build(), build(weight=3.0), parts()) == (2, 6, first)
    assert (build(factor=5.0), build(kernel=negate)) == (5, -2)


LOAD = """
import sys, numpy as np, kernel_lens as kl
sys.path.insert(0, sys.argv[2])
print(kl.load("reloaded").run(np.ones(3, np.float32), backend=sys.argv[1]).tolist())
"""


@both_backends
@pytest.mark.slow
def test_a_new_process_loads_by_name_with_no_compiler(backend, monkeypatch, request):
    compile_function(scaled, [torch.randn(3)], backend, name="reloaded")
    monkeypatch.setenv("CXX", "/bin/false")
    monkeypatch.setenv("KERNEL_LENS_DEBUG", "1")
    done = subprocess.run([sys.executable, "-c", LOAD, backend, request.path.parent], capture_output=True, text=True)
    assert done.stdout == "[2.0, 2.0, 2.0]\n", done.stderr
    (line,) = (line for line in done.stderr.splitlines() if "kernel=scale" in line)
    for part in ("variant=0", "grid=(1, 1, 1)", "block=(128, 1, 1)", "shared=0", "x=0x", "out=0x", "n=3", "factor=2"):
        assert part in line


PLAIN = """
import sys, numpy as np, onnxruntime as ort
from pathlib import Path
ort.preload_dlls()
bundle, options = Path(sys.argv[1]), ort.SessionOptions()
options.register_custom_ops_library(str(next(bundle.glob("onnx/*.so"))))
session = ort.InferenceSession(bundle / "model.onnx", options, [("CUDAExecutionProvider", {"use_tf32": "0"})])
np.save(bundle.parent / "out.npy", session.run(None, {"x": np.load(bundle.parent / "in.npy")})[0])
assert not [name for name in sys.modules if name.startswith(("kl_", "kernel_lens", "torch", "triton"))]
"""


@pytest.mark.gpu
def test_plain_onnxruntime_runs_the_exported_files(tmp_path):
    module, x = Mixed().cuda(), torch.randn(7, 32, device="cuda")
    kl.compile(module, x[:4], backends=["onnx"], dynamic_shapes=({0: N},)).export(tmp_path / "bundle")
    np.save(tmp_path / "in.npy", x.cpu().numpy())
    subprocess.run([sys.executable, "-c", PLAIN, tmp_path / "bundle"], check=True)
    assert_matches(torch.from_numpy(np.load(tmp_path / "out.npy")).cuda(), module.reference(x))


@pytest.mark.parametrize("step", ["__init__", "run_with_iobinding"])
@pytest.mark.parametrize(
    ("message", "full"),
    [
        ("CUBLAS failure 3: the resource allocation failed", True),
        ("Failed to allocate memory for requested buffer of size 67108864", True),
        ("CUDA error cudaErrorMemoryAllocation:out of memory", True),
        ("Could not find an implementation for Where", False),
    ],
)
def test_a_full_gpu_gets_its_own_remedy(step, message, full):
    compile_function(lambda x: x + 1, [torch.ones(5)], name="full")
    with (
        mock.patch(f"onnxruntime.InferenceSession.{step}", side_effect=RuntimeError(message)),
        pytest.raises(kl.KernelLensError, match=message) as caught,
    ):
        kl.load("full").run(torch.ones(5), backend="reference")
    assert ("Free GPU memory" in caught.value.remedy) == full


def test_variants_that_compile_side_by_side_parse_in_turn(empty_cache, monkeypatch):
    parse, inside, seen = ast.parse, threading.Lock(), collections.Counter()

    def slow_parse(*args, **kwargs):
        if not inside.acquire(blocking=False):
            raise SystemError("AST constructor recursion depth mismatch")
        seen[threading.get_ident()] += 1
        time.sleep(0.05)
        inside.release()
        return parse(*args, **kwargs)

    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr(ast, "parse", slow_parse)
    compiled = compile_function(lambda x: scaled(scaled(scaled(x), num_warps=2), num_warps=1), [torch.ones(5)])
    assert compiled(torch.ones(5)).tolist() == [8] * 5
    assert len(seen.keys() - {threading.get_ident()}) > 1
    assert ast.parse is slow_parse


def test_compile_leaves_no_patch_behind():
    owners = (triton.runtime.JITFunction, triton.runtime.Autotuner, torch.cuda, torch.SymInt, sys.modules["builtins"])
    compile_function(scaled, [torch.randn(3)])
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(kl.TraceError):
        kl.compile(Function(lambda x: scaled(x).item()), torch.randn(1), backends=["reference"])
    assert [dict(vars(owner)) for owner in owners] == before
