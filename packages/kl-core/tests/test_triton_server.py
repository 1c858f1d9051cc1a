"""The model repository, read with the server's own schema. tests/server runs the server itself."""

import dataclasses
import importlib.util
import runpy
from pathlib import Path

import pytest

import faults
import handmade
import kl_core
from kl_core import BackendError, BackendRecord, BundleError, LoadedModel, TensorInfo, Update, UsageError

pytestmark = pytest.mark.usefixtures("empty_cache")

BOTH = {
    "onnx": BackendRecord(("onnx/libort.so",)),
    "tensorrt": BackendRecord(("tensorrt/libtrt.so",), {"scalar_rank": "1", "retyped": "int16 float64"}),
}
FORMATS = ["triton-server", "triton-server-python"]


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


def model(name="sample", engine=True, result=None, backends=BOTH, signature=None, **changes):
    signature = signature or handmade.manifest().signature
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
    assert (folder / "initial_state/0.bin").read_bytes() == b"\1" * 8
    assert {path.name for path in folder.iterdir() if path.is_dir()} == {"1", "initial_state"}


@pytest.mark.parametrize(("matmul_tf32", "value"), [(False, "0"), (True, "1")])
def test_the_onnx_model(repository, config, matmul_tf32, value):
    folder = model(matmul_tf32=matmul_tf32, conv_tf32=True).export(repository, "triton-server") / "sample_onnx"
    parsed = config(folder)
    assert parsed.backend == "onnxruntime"
    assert faults.contents(folder / "1/model.onnx") == {"model.onnx": b"graph", "weights.bin": b"weights"}
    assert list(map(Path, parsed.model_operations.op_library_filename)) == list(folder.glob("*.so"))
    (cuda,) = parsed.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": value})


def test_the_tensorrt_model(repository, config):
    model().export(repository, "triton-server", backend="tensorrt")
    (folder,) = repository.iterdir()
    assert config(folder).backend == "tensorrt"
    assert faults.contents(folder / "1") == {config(folder).default_model_filename: b"engine"}
    assert list(folder.glob("*.so")) == [folder / "libtrt.so"]


@pytest.mark.parametrize("backend", [None, *BOTH])
def test_the_export_needs_no_backend_s_package(tmp_path, monkeypatch, backend):
    options = {"backend": backend, "served_from": "/models"}
    expected = faults.contents(model().export(tmp_path / "with", "triton-server", **options))
    monkeypatch.setattr("kl_core._backend.registry.ENTRY_POINT_GROUP", "nothing.is.installed")
    assert kl_core.backend_names() == []
    assert faults.contents(model().export(tmp_path / "without", "triton-server", **options)) == expected
    assert {name.split("/")[0] for name in expected} == {f"sample_{name}" for name in BOTH if backend in (None, name)}


def test_each_type_is_in_the_schema_or_refused(repository, config):
    declared = set()
    for dtype in kl_core.DTYPES:
        typed = model(result=TensorInfo("y", "output", dtype, (kl_core.Expr.of(3), handmade.N)))
        if dtype.startswith("float8"):
            with pytest.raises(BackendError, match=f"output 'output', which is {dtype}"):
                typed.export(repository, "triton-server")
            continue
        output = config(typed.export(repository, "triton-server", backend="onnx") / "sample_onnx").output[0]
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
    with pytest.raises(BackendError, match=r"none of the backends \['reference'\]"):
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


def test_the_library_is_named_where_the_server_sees_it(repository, config, monkeypatch):
    monkeypatch.chdir(repository.parent)
    for served_from, root in ((None, repository), (Path('/mnt/"it\'s"'), '/mnt/"it\'s"')):
        model().export("repository", "triton-server", served_from=served_from)
        libraries = config(repository / "sample_onnx").model_operations.op_library_filename
        assert list(libraries) == [f"{root}/sample_onnx/libort.so"]


def test_an_engine_whose_tensors_the_config_cannot_state_is_refused(repository):
    with pytest.raises(BackendError, match="TensorRT has no float64, so its engine takes 'output' as another"):
        model(result=TensorInfo("y", "output", "float64", (handmade.N,))).export(repository, "triton-server")
    with pytest.raises(BackendError, match="takes no scalar, and 'calls' is one"):
        model(backends={"tensorrt": BackendRecord()}).export(repository, "triton-server")


@pytest.mark.parametrize("backend", BOTH)
@pytest.mark.parametrize(("shape", "names"), [((handmade.ONE,), ["x", "y"]), ((), ["x", "y", "calls_next"])])
def test_sequences_keep_the_state_on_the_server(repository, config, backend, shape, names):
    signature = dataclasses.replace(
        handmade.manifest().signature, states=(TensorInfo("calls", "calls", "int64", shape),)
    )
    model(signature=signature).export(repository, "triton-server", max_sequences=5, max_idle_s=7)
    folder = repository / f"sample_{backend}"
    parsed = config(folder)
    scheduler, (state,) = parsed.sequence_batching, parsed.sequence_batching.state
    assert [tensor.name for tensor in (*parsed.input, *parsed.output)] == names
    assert (scheduler.oldest.max_candidate_sequences, scheduler.max_sequence_idle_microseconds) == (5, 7_000_000)
    assert (state.input_name, state.output_name, list(state.dims)) == ("calls", "calls_next", [1])
    (first,) = state.initial_state
    assert (first.data_type, first.dims) == (state.data_type, state.dims)
    assert (folder / "initial_state" / first.data_file).read_bytes() == b"\1" * 8


@pytest.mark.parametrize("max_sequences", [0, 2])
def test_the_client_brings_the_seed(repository, config, max_sequences):
    two = (kl_core.Expr.of(2),)
    signature = dataclasses.replace(
        handmade.manifest().signature,
        states=(TensorInfo("torch_random", kl_core.RANDOM_STATE, "int64", two),),
        updates=(Update("torch_random_updated", 1, False),),
    )
    model(signature=signature).export(repository, "triton-server", backend="onnx", max_sequences=max_sequences)
    parsed = config(repository / "sample_onnx")
    names = [tensor.name for tensor in (*parsed.input, *parsed.output)]
    assert names == ["x", "torch_random", "y", "torch_random_updated"] and not parsed.sequence_batching.state
    assert not (repository / "sample_onnx/initial_state").exists()


def test_states_that_the_server_would_mix_up_are_refused(repository):
    names = ("h_1", "h_10")
    signature = dataclasses.replace(
        handmade.manifest().signature,
        states=tuple(TensorInfo(name, name, "int64", ()) for name in names),
        updates=tuple(Update(f"{name}_updated", at, False) for at, name in enumerate(names, 1)),
    )
    with pytest.raises(UsageError, match="would mix up the states 'h_1' and 'h_10'"):
        model(signature=signature).export(repository, "triton-server", max_sequences=2)


def stateless(**changes):
    return dataclasses.replace(handmade.manifest().signature, states=(), updates=(), **changes)


@pytest.mark.parametrize("format", FORMATS)
def test_a_batched_model_leaves_its_first_axis_out(repository, config, format):
    wide = TensorInfo("y", "output", "float32", (handmade.N, kl_core.Expr.of(3)))
    options = {"max_batch_size": 12, "max_queue_delay_us": 50, "check_rows": False}
    model(signature=stateless(), result=wide).export(repository, format, backend="onnx", **options)
    (parsed,) = map(config, repository.iterdir())
    assert (parsed.max_batch_size, parsed.dynamic_batching.max_queue_delay_microseconds) == (12, 50)
    described = [(list(t.dims), t.HasField("reshape"), list(t.reshape.shape)) for t in (*parsed.input, *parsed.output)]
    assert described == [([1], True, []), ([3], False, [])]


@pytest.mark.parametrize(("asked", "kept"), [(None, 16), (2, 2), (0, 0)])
def test_the_python_model_holds_the_whole_bundle(repository, config, asked, kept):
    compiled = model(engine=False, backends={"onnx": handmade.manifest().backends["onnx"]}, **handmade.two_methods())
    folder = compiled.export(repository, "triton-server-python", max_sequences=asked) / "sample_python"
    parsed = config(folder)
    assert faults.contents(folder / "1/bundle") == faults.contents(compiled.path)
    assert [(tensor.name, tensor.optional) for tensor in parsed.input] == [("first.x", True), ("second.x", True)]
    assert [tensor.name for tensor in parsed.output] == ["first.output", "second.output"]
    assert parsed.HasField("sequence_batching") == bool(kept)
    assert parsed.sequence_batching.oldest.max_candidate_sequences == kept


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"max_batch_size": 4}, "has the state 'calls', which the requests of a batch would share"),
        ({"signature": stateless()}, {"max_sequences": 4}, "has no state to keep"),
        ({"signature": stateless()}, {"max_batch_size": 20}, "does not take 13: n is 13, but the code at model.py:7"),
        ({"signature": stateless()}, {"max_batch_size": 5000}, "does not take 5000"),
        (
            {"signature": stateless(), "result": TensorInfo("y", "output", "int8", (handmade.N, handmade.N))},
            {"max_batch_size": 4},
            r"'output' has the shape \(n, n\)",
        ),
        (
            {"signature": stateless(), "result": TensorInfo("y", "output", "int8", ())},
            {"max_batch_size": 4},
            r"'output' has the shape \(\)",
        ),
        ({}, {"max_batch_size": True}, "max_batch_size=True is not valid"),
        ({}, {"max_sequences": -1}, "max_sequences=-1 is not valid"),
        ({}, {"max_idle_s": 0}, "max_idle_s=0 is not valid"),
        ({}, {"max_queue_delay_us": 5}, "Give max_batch_size too"),
        ({}, {"check_rows": None}, "check_rows=None is not valid"),
        ({}, {"served_from": "models"}, "not an absolute path"),
    ],
)
def test_a_schedule_that_cannot_hold_is_refused(repository, format, changes, options, message):
    with pytest.raises(UsageError, match=message):
        model(**changes).export(repository, format, **options)
    assert not repository.exists()


def test_options_of_another_format_are_refused(repository):
    for format, options in (("bundle", {"max_sequences": 2}), ("triton-server-python", {"served_from": "/models"})):
        with pytest.raises(UsageError, match=r"Leave .* out"):
            model().export(repository, format, **options)
