"""When engines are built and where they are kept, with a stand-in for TensorRT's builder and runtime."""

import contextlib
import sys
import types

import numpy as np
import pytest
from trt_testing.graphs import bundle_of

import handmade
from kl_trt import _build
from kl_trt._engine import parts as engine_parts
from kl_trt._engine.plugins import PluginLibrary
from kl_trt._engine.precision import keep_precision

NEGATE = "(float[n] x) => (float[n] y) { y = Neg(x) }"
GPU = types.SimpleNamespace(name="NVIDIA X/1", arch="sm_90", current=contextlib.nullcontext)


@pytest.fixture
def trt(monkeypatch, tmp_path):
    """Its engines are numbered, and those in `unfit` do not load."""
    module = types.ModuleType("tensorrt")
    module.__version__, module.__path__, module.IPluginV3, module.builds, module.unfit = "10.1.0", ["here"], None, 0, []
    module.ILogger = type("ILogger", (), {"Severity": types.SimpleNamespace(ERROR=1, WARNING=2)})
    runtime = types.SimpleNamespace(deserialize_cuda_engine=lambda data: None if data in module.unfit else data)
    module.Runtime = lambda logger: runtime

    def build_engine(*_):
        module.builds += 1
        return b"engine %d" % module.builds

    monkeypatch.setitem(sys.modules, "tensorrt", module)
    monkeypatch.setattr(_build, "find_gpu", lambda: GPU)
    monkeypatch.setattr(_build, "build_engine", build_engine)
    monkeypatch.setattr(engine_parts, "build_engine", build_engine)
    monkeypatch.setenv("KERNEL_LENS_CACHE_DIR", str(tmp_path / "cache"))
    return module


def engine_of(trt, bundle):
    engines = engine_parts.Engines(trt, bundle, GPU)
    return engines.get(engines.parts.profile)


def stored(bundle):
    return sorted(name.removeprefix("tensorrt/") for name in bundle.manifest.files if name.startswith("tensorrt/"))


def test_compiling_for_this_host_stores_an_engine_and_one_graph(trt, tmp_path):
    bundle = bundle_of(NEGATE, tmp_path / "bundle", here=True)
    assert stored(bundle) == ["model_v3.onnx", "trt10.1.0_NVIDIA_X_1_sm_90.engine"]
    assert (engine_of(trt, bundle), trt.builds) == (b"engine 1", 1)


def test_compiling_for_another_host_waits_for_the_first_load(trt, tmp_path):
    bundle = bundle_of(NEGATE, tmp_path / "bundle")
    assert (stored(bundle), trt.builds) == (["model_v2.onnx", "model_v3.onnx"], 0)
    before = sorted(bundle.path.rglob("*"))
    assert [engine_of(trt, bundle), engine_of(trt, bundle)] == [b"engine 1"] * 2
    assert sorted(bundle.path.rglob("*")) == before


def test_an_engine_that_does_not_fit_is_built_again(trt, tmp_path):
    bundle = bundle_of(NEGATE, tmp_path / "bundle", here=True)
    trt.unfit.append(b"engine 1")
    assert engine_of(trt, bundle) == b"engine 2"
    trt.unfit.append(b"engine 2")
    assert engine_of(trt, bundle) == b"engine 3"
    trt.__version__ = "10.2.0"
    assert [engine_of(trt, bundle), engine_of(trt, bundle)] == [b"engine 4"] * 2


def test_models_and_settings_do_not_share_a_cached_engine(trt, tmp_path):
    bundles = [
        bundle_of(NEGATE, tmp_path / "first"),
        bundle_of(NEGATE.replace("Neg", "Abs"), tmp_path / "graph"),
        bundle_of(NEGATE, tmp_path / "tf32", matmul_tf32=True),
        bundle_of(NEGATE, tmp_path / "range", high=32),
    ]
    assert len({engine_of(trt, bundle) for bundle in bundles}) == 4


def test_a_cache_that_cannot_be_written_costs_only_a_warning(trt, tmp_path, caplog):
    bundle = bundle_of(NEGATE, tmp_path / "bundle")
    (tmp_path / "cache").write_text("a file in the way")
    assert engine_of(trt, bundle) == b"engine 1"
    assert "KERNEL_LENS_CACHE_DIR" in caplog.text


@pytest.mark.parametrize(
    ("compiling", "serving", "expected"),
    [
        (True, True, b"stored model_v2_cublas"),
        (True, False, b"built model_v2"),
        (False, True, b"stored model_v2"),
        (None, True, b"built model_v2_cublas"),
    ],
)
def test_only_a_host_with_cublas_gets_an_engine_that_calls_it(compiling, serving, expected, trt, tmp_path, monkeypatch):
    del trt.IPluginV3
    for module, verb in ((_build, "stored"), (engine_parts, "built")):
        monkeypatch.setattr(module, "build_engine", lambda *job, verb=verb: f"{verb} {job[2].graph.stem}".encode())
    monkeypatch.setattr(engine_parts, "load_plugins", lambda _, library, __: PluginLibrary(library))
    monkeypatch.setattr(PluginLibrary, "has_cublas", lambda _: compiling)
    text = "(float16[n,4] x) => (float16[n,n] y) { y = Gemm<transB=1>(x, x) }"
    bundle = bundle_of(text, tmp_path / "bundle", kernels=[handmade.spec()], here=compiling is not None)
    monkeypatch.setattr(PluginLibrary, "has_cublas", lambda _: serving)
    assert engine_of(trt, bundle) == expected


class Layer:
    name, precision, output_type = "", None, None

    def __init__(self, kind, inputs, dtype, weights=None):
        self.type, self.weights, self.num_inputs, self.num_outputs = kind, weights, len(inputs), 1
        self.get_input = inputs.__getitem__
        self.output = types.SimpleNamespace(name=str(id(self)), dtype=dtype, is_network_output=False)

    def get_output(self, index):
        return self.output

    def set_output_type(self, index, dtype):
        self.output_type = dtype


def flags_for(layers):
    kinds = ("IDENTITY", "CAST", "PLUGIN_V2", "SHAPE", "MATRIX_MULTIPLY", "CONVOLUTION", "CONSTANT")
    trt = types.SimpleNamespace(
        LayerType=types.SimpleNamespace(**{kind: kind for kind in kinds}),
        BuilderFlag=types.SimpleNamespace(FP16="fp16", OBEY_PRECISION_CONSTRAINTS="obey"),
        IConstantLayer=Layer,
        float16="half",
        float32="float",
    )
    flags, network = [], types.SimpleNamespace(get_layer=layers.__getitem__, num_layers=len(layers))
    keep_precision(trt, network, types.SimpleNamespace(set_flag=flags.append))
    return flags


def test_only_float32_layers_are_pinned_beside_float16():
    plugin = Layer("PLUGIN_V2", [], "half")
    weights = Layer("CONSTANT", [], "float", np.zeros(1, np.float16))
    turned = Layer("SHUFFLE", [weights.output], "float")
    product = Layer("MATRIX_MULTIPLY", [plugin.output, turned.output], "float")
    cast = Layer("CAST", [product.output], "float")
    wide = Layer("UNARY", [cast.output], "float")
    compared = Layer("ELEMENTWISE", [wide.output, wide.output], "bool")
    layers = [plugin, weights, turned, product, cast, wide, compared]
    assert flags_for(layers) == ["fp16", "obey"]
    free = (None, None)
    expected = [free, free, free, ("float", None), free, ("float", "float"), ("float", None)]
    assert [(layer.precision, layer.output_type) for layer in layers] == expected


@pytest.mark.parametrize(("name", "precision"), [("a halves=0 halves=1", None), ("a halves=1 halves=0", "float")])
def test_a_plugin_s_name_says_which_outputs_are_float16(name, precision):
    plugin = Layer("PLUGIN_V2", [], "float")
    plugin.name, reshaped = name, Layer("SHUFFLE", [plugin.output], "float")
    flags_for([Layer("PLUGIN_V2", [], "half"), plugin, reshaped])
    assert reshaped.precision == precision


def test_a_float32_model_never_allows_float16():
    assert flags_for([Layer("CONSTANT", [], "float", np.zeros(1, np.float32))]) == []
