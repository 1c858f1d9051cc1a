"""The model repository, read with the server's own schema. No server runs here."""

import dataclasses
import importlib.util
import runpy
from pathlib import Path

import pytest

import faults
import handmade
import kl_core
from kl_core import BackendError, BackendRecord, BundleError, LoadedModel, TensorInfo

pytestmark = pytest.mark.usefixtures("empty_cache")

BOTH = {"onnx": BackendRecord(("onnx/libort.so",)), "tensorrt": BackendRecord(("tensorrt/libtrt.so",))}


@pytest.fixture(scope="module")
def schema():
    """Loaded by path, because its package imports gRPC."""
    if (package := importlib.util.find_spec("tritonclient")) is None:
        pytest.skip("needs tritonclient")
    return runpy.run_path(str(Path(package.origin).parent / "grpc/model_config_pb2.py"))


@pytest.fixture
def config(schema):
    from google.protobuf import text_format

    return lambda folder: text_format.Parse((folder / "config.pbtxt").read_text(), schema["ModelConfig"]())


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "repository"


def model(name="sample", engine=True, result=None, backends=BOTH, **changes):
    signature = handmade.manifest().signature
    signature = dataclasses.replace(signature, results=(result or signature.results[0],))
    with kl_core.staging() as folder:
        if engine:
            (folder / "tensorrt").mkdir()
            (folder / "tensorrt/trt10_H100.engine").write_bytes(b"engine")
        return LoadedModel(
            kl_core.publish(handmade.seal(folder, name, signature=signature, backends=backends, **changes))
        )


@pytest.mark.parametrize("backend", BOTH)
def test_tensors_and_state_are_declared(repository, config, schema, backend):
    folder = model().export(repository, "triton-server") / f"sample_{backend}"
    parsed = config(folder)
    assert [(t.name, schema["DataType"].Name(t.data_type), list(t.dims)) for t in (*parsed.input, *parsed.output)] == [
        ("x", "TYPE_FP32", [-1]),
        ("calls", "TYPE_INT64", [1]),
        ("y", "TYPE_FP32", [-1]),
        ("calls_next", "TYPE_INT64", [1]),
    ]
    assert (len(parsed.input), parsed.max_batch_size) == (2, 0)
    assert parsed.instance_group[0].kind == schema["ModelInstanceGroup"].KIND_GPU
    assert (folder / "state/0.bin").read_bytes() == b"\1" * 8


@pytest.mark.parametrize(("matmul_tf32", "value"), [(False, "0"), (True, "1")])
def test_the_onnx_model(repository, config, matmul_tf32, value):
    folder = model(matmul_tf32=matmul_tf32, conv_tf32=True).export(repository, "triton-server") / "sample_onnx"
    parsed = config(folder)
    assert parsed.backend == "onnxruntime"
    assert faults.contents(folder / "1/model.onnx") == {"model.onnx": b"graph", "weights.bin": b"weights"}
    assert [folder / name for name in parsed.model_operations.op_library_filename] == list(folder.glob("*.so"))
    (cuda,) = parsed.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": value})


def test_the_tensorrt_model(repository, config):
    model().export(repository, "triton-server", backend="tensorrt")
    (folder,) = repository.iterdir()
    assert config(folder).backend == "tensorrt"
    assert faults.contents(folder / "1") == {config(folder).default_model_filename: b"engine"}
    assert list(folder.glob("*.so")) == [folder / "libtrt.so"]


def test_each_type_is_in_the_schema_or_refused(repository, config):
    declared = set()
    for dtype in kl_core.DTYPES:
        typed = model(result=TensorInfo("y", "output", dtype, (kl_core.Expr.of(3), handmade.N)))
        if dtype.startswith("float8"):
            with pytest.raises(BackendError, match=f"output 'output', which is {dtype}"):
                typed.export(repository, "triton-server")
            continue
        output = config(typed.export(repository, "triton-server") / "sample_onnx").output[0]
        assert list(output.dims) == [3, -1]
        declared.add(output.data_type)
    assert len(declared) == len(kl_core.DTYPES) - 2


def test_names_stay_text(repository, config):
    for name in handmade.AWKWARD_NAMES:
        model(name, result=TensorInfo(name, name, "float32", ())).export(repository, "triton-server", backend="onnx")
    found = sorted(config(folder).output[0].name for folder in repository.iterdir())
    assert found == sorted(name.encode(errors="backslashreplace").decode() for name in handmade.AWKWARD_NAMES)


def test_what_cannot_be_served_changes_nothing(repository):
    before = faults.contents(model().export(repository, "triton-server"))
    with pytest.raises(BackendError, match="holds no TensorRT engine"):
        model(engine=False, weights=b"new").export(repository, "triton-server")
    with pytest.raises(BackendError, match=r"not \['reference'\]"):
        model(backends={"reference": BackendRecord()}).export(repository, "triton-server")
    with pytest.raises(BackendError, match="no fixed size of 0"):
        model(result=TensorInfo("y", "output", "int8", (handmade.ZERO,))).export(repository, "triton-server")
    assert faults.contents(repository) == before


def test_only_an_earlier_export_is_replaced(repository):
    (repository / "theirs").mkdir(parents=True)
    (repository / "theirs/config.pbtxt").write_text("theirs")
    for weights in (b"old", b"new"):
        model(weights=weights).export(repository, "triton-server")
    assert (repository / "sample_onnx/1/model.onnx/weights.bin").read_bytes() == b"new"
    assert (repository / "theirs/config.pbtxt").read_text() == "theirs"
    (repository / "theirs").rename(repository / "other_onnx")
    with pytest.raises(BundleError, match="not an exported model"):
        model("other").export(repository, "triton-server")
