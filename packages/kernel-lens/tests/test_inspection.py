"""Looking into a compiled model, calling it and timing it."""

import json

import pytest
import torch
from lens_models import TwoSteps, scale, shift_kernel
from lens_models import two_steps as make_two_steps

import kernel_lens as kl
from comparing import assert_matches
from kl_core import remove_cached
from support import both_backends, compile_function, device_of


def plain(model, x):
    return (model.linear(2 * x) + 1).tanh().detach()


def test_a_loaded_model_describes_each_launch(two_steps):
    first, second = kl.load(two_steps).kernels
    assert [(k.number, k.name) for k in (first, second)] == [(0, "scale_kernel"), (1, "shift_kernel")]
    assert [(p.name, p.role, p.type) for p in first.params] == [
        ("x", "input", "*float32"),
        ("out", "output", "*float32"),
        ("n", "scalar", "i32"),
        ("factor", "scalar", "fp32"),
    ]
    assert first.out_idx == [1] and first.is_dynamic and first.origin.startswith("lens_models.py:")
    assert [(s.name, s.low, s.high, s.read_from) for s in first.symbols] == [("rows", 1, 40, "x.shape[0]")]
    assert [eval(first.grid, {"rows": rows}) for rows in (21, 22)] == [(1, 1, 1), (2, 1, 1)]
    assert 0 < first.registers < 256 and first.shared_bytes == 0
    assert json.loads(json.dumps(second.to_dict()))["variants"][0]["constants"]["BLOCK"] == "128"


def test_a_static_launch_in_place():
    (kernel,) = compile_function(lambda x: scale(x, 2.0, out=x) + 1, [torch.ones(300)]).kernels
    assert (kernel.is_dynamic, kernel.symbols, kernel.grid, kernel.out_idx) == (False, [], "(3, 1, 1)", [0, 1])
    assert kernel.params[0].role == "inout"


def test_sources_and_tuning(two_steps, tmp_path):
    compiled = kl.load(two_steps)
    first, second = compiled.kernels
    assert "def scale_kernel(x, out" in first.get_kernel_source() and "shift" not in first.get_kernel_source()
    assert "tt.func public @scale_kernel" in first.get_kernel_source("ttir")
    assert first.get_kernel_source("ttir", 0) != first.get_kernel_source("ttir", 1)
    assert compiled.get_kernel_source("ptx").count(".entry") == 2
    assert first.spec.op_type in compiled.get_host_source() == first.get_host_source("reference")
    assert first.get_tuner_result() is None and compiled.get_tuner_result() == {1: second.get_tuner_result()}
    assert (second.get_tuner_result().key, second.get_tuner_result().config["BLOCK"]) == ({"n": "48"}, "128")
    assert compiled.export_library(tmp_path / "lib.so").read_bytes()[:4] == b"\x7fELF"
    for wrong in (["sass"], ["ptx", 99]):
        with pytest.raises(kl.UsageError, match=str(wrong[-1])):
            first.get_kernel_source(*wrong)
    with pytest.raises(kl.BackendError, match="not for 'onnx'"):
        compiled.get_host_source("onnx")


def test_it_is_called_like_the_module_and_nests_in_one(two_steps):
    compiled, x = kl.load(two_steps), torch.randn(5, 6)
    assert_matches(compiled(x), plain(TwoSteps(), x))
    outer = torch.nn.Sequential(torch.nn.Linear(6, 6), compiled.as_module(), torch.nn.ReLU())
    assert_matches(outer(x), plain(TwoSteps(), outer[0](x)).relu())
    assert "two steps" in repr(outer)


@both_backends
def test_the_profiler_times_the_model_its_module_and_each_launch(backend, tmp_path):
    shift_kernel.cache.clear()
    arguments = make_two_steps(device_of(backend))
    compiled = kl.compile(**arguments, backends=backend)
    profile = compiled.get_profiler(arguments["model"]).profile({"rows": 33}, repeats=3)
    assert (profile.backend, profile.sizes) == (backend, {"rows": 33})
    assert profile.latency_ms > 0 and profile.speedup == profile.eager_ms / profile.latency_ms
    (first, second), (between, last) = profile.launches, profile.generated_launches
    assert first.start_ms == 0 < first.duration_ms <= second.start_ms and second.duration_ms > 0
    assert profile.kernels == {"scale_kernel": first.duration_ms, "shift_kernel": second.duration_ms}
    assert compiled.kernels[0].variants[first.variant] == compiled.kernels[0].spec.select(
        compiled.bundle.manifest.archs[0], profile.sizes
    )
    events = json.loads(profile.save_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"] == [
        (launch.kernel, 1000 * launch.start_ms, 1000 * launch.duration_ms) for launch in (first, between, second, last)
    ]
    assert profile.generated == {"fused_addmm_add": between.duration_ms, "fused_tanh_add": last.duration_ms}
    assert list(last.lines) == compiled.generated_kernels[1].lines and f"fused_tanh_add, from {last.origin}" in str(
        profile
    )
    assert "shift_kernel" in str(profile) and compiled.get_profiler().do_bench(repeats=2) > 0
    tuned = compiled.kernels[1].get_tuner_result()
    assert tuned.latency_ms is None if backend == "reference" else 0 < tuned.latency_ms <= tuned.reference_ms


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"sizes": {"cols": 3}}, r"any of \['rows'\]"), ({"sizes": {"rows": 41}}, "1..40"), ({"repeats": 0}, "repeats=0")],
)
def test_the_profiler_names_a_wrong_option(two_steps, options, cause):
    with pytest.raises(kl.UsageError, match=cause):
        kl.load(two_steps).get_profiler().profile(**options)


@pytest.mark.slow
def test_launches_are_seen_in_a_library_whose_file_was_removed(empty_cache):
    """The second bundle has the first one's path, so the loader serves it from the first one's mapping."""
    for _ in range(2):
        with kl.compile(**make_two_steps(), backends="reference") as compiled:
            assert len(compiled.get_profiler().profile(repeats=1).launches) == 2
        remove_cached(compiled.name)
