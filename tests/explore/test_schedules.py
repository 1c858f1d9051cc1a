"""Newer archs, and sizes far from the example's, get graphs with schedules of their own."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from typer.testing import CliRunner

import kernel_lens as kl
from comparing import assert_matches
from generated import operators, randn
from kernel_lens._cli import app
from kernel_lens._reference import backend as reference
from kl_core import GRAPH, WEIGHTS, TraceError, graph_folder, graphs_for_this_host
from kl_core._backend import loading
from kl_trace._ir.verifier import verify_tape
from kl_trace._passes.in_place import may_work_in_place
from kl_trace._pipeline import program, schedules
from kl_trace._pipeline.layers import find_layers
from support import both_backends, check, compile_function, device_of
from tracing import operators_in

WIDTH = 64


class Layer(torch.nn.Module):
    """A matmul that goes to the runtime on sm_75, and with many rows. Its state counts the calls."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(WIDTH, WIDTH) / 8, requires_grad=False)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        return x @ self.weight.T


def compile_layer(backend, rows, **options):
    device = device_of(backend)
    return kl.compile(Layer().to(device), (randn(rows, WIDTH).to(device),), backends=backend, optimize=True, **options)


def check_layer(compiled, backend, rows):
    weight = Layer().weight.to(device_of(backend))
    check(compiled, lambda x: x @ weight.T, [randn(rows, WIDTH)], backend)


def uses_the_runtime(graph):
    return bool({"MatMul", "Gemm"} & operators_in(graph.path / graph_folder(graph.bundle.number)).keys())


def with_gpus(monkeypatch, *archs):
    monkeypatch.setattr(loading, "visible_gpus", lambda: [SimpleNamespace(arch=arch) for arch in archs])


@pytest.fixture
def graphs_run(monkeypatch):
    """The numbers of the graphs that `reference` runs, in order."""
    numbers = []
    run = reference.HostRunner.run

    def noting(runner, *args):
        numbers.append(runner.bundle.number)
        return run(runner, *args)

    monkeypatch.setattr(reference.HostRunner, "run", noting)
    return numbers


@pytest.fixture
def small_is_worthwhile(monkeypatch):
    monkeypatch.setattr(schedules, "_LEAST_BYTES", 0)


def test_sm_75_leaves_the_newer_archs_what_they_would_get_alone(monkeypatch, graphs_run, tmp_path):
    compiled = compile_layer("reference", 8, arch=["sm_75", "sm_90"])
    portable, newer = compiled.graphs
    alone = compile_layer("reference", 8, arch="sm_90")
    assert uses_the_runtime(portable) and not uses_the_runtime(newer)
    assert newer.bundle.manifest.kernels == alone.bundle.manifest.kernels
    assert {binary.arch for binary in portable.bundle.manifest.binaries} == {"sm_75", "sm_90"}
    assert compiled.bundle.manifest.files[WEIGHTS] == alone.bundle.manifest.files[WEIGHTS]

    hosts = {"": 0, "sm_75": 0, "sm_90": 1, "sm_90 sm_75": 0, "sm_90 sm_120": 1}
    exported = compiled.export(tmp_path / "bundle")
    for gpus, number in hosts.items():
        with_gpus(monkeypatch, *gpus.split())
        with kl.load(exported) as model:
            check_layer(model, "reference", 8)
        assert graphs_run.pop() == number


def test_a_native_server_gets_the_graph_for_all_archs(tmp_path, caplog):
    compiled = kl.compile(Layer(), (randn(8, WIDTH),), backends="onnx", optimize=True, arch=["sm_75", "sm_90"])
    compiled.export(tmp_path, "triton-server")
    (exported,) = (file for file in tmp_path.rglob(GRAPH) if file.is_file())
    assert exported.read_bytes() == (compiled.path / GRAPH).read_bytes()
    assert "not its faster graphs" in caplog.text


def test_archs_with_equal_schedules_share_a_graph():
    compiled = compile_function(lambda x: x.sin() + 1, [randn(8)], arch=["sm_75", "sm_90"], optimize=True)
    assert len(compiled.graphs) == 1 and operators(compiled)["launch"] == 1


def test_the_stages_of_newer_archs_follow_each_other(monkeypatch, graphs_run):
    def forward(x, weight):
        return F.relu(x @ weight) if x.sum() > 0 else x

    inputs = [randn(8, WIDTH).abs(), randn(WIDTH, WIDTH) / 8]
    compiled = compile_function(forward, inputs, arch=["sm_75", "sm_80"], optimize=True)
    with_gpus(monkeypatch, "sm_86")
    check(compiled, forward, inputs)
    check(compiled, forward, [-inputs[0], inputs[1]])
    assert graphs_run == [3, 4, 3, 5]
    assert uses_the_runtime(compiled.graphs[1]) and not uses_the_runtime(compiled.graphs[4])


@pytest.mark.gpu
def test_this_gpu_runs_its_own_graph_beside_one_for_sm_75(caplog):
    here = "sm_{}{}".format(*torch.cuda.get_device_capability())
    compiled = compile_layer("onnx", 8, arch=["sm_75", here])
    check_layer(compiled, "onnx", 8)
    assert [graph.manifest.archs for graph in graphs_for_this_host(compiled.bundle)] == [(here,)]
    assert "not compared" not in caplog.text


ROWS = ({0: Dim("rows", min=1, max=256)},)


@both_backends
def test_sizes_far_above_the_example_get_their_own_schedule(backend, small_is_worthwhile, graphs_run, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")
    compiled = compile_layer(backend, 8, dynamic_shapes=ROWS)
    whole, large = compiled.graphs
    assert not uses_the_runtime(whole) and uses_the_runtime(large)
    assert large.bundle.manifest.signature.example == {"rows": 128}
    for rows in (1, 32, 33, 256):
        check_layer(compiled, backend, rows)
    assert backend != "reference" or graphs_run == [0, 0, 1, 1]
    assert compiled.get_state(backend)["calls"] == 4
    # A host that loads only the first graph still gets every size.
    check_layer(whole, backend, 256)
    with pytest.raises(kl.InputError, match=r"1\.\.256"):
        check_layer(compiled, backend, 257)


def test_sizes_far_below_the_example_get_one_for_the_newer_archs(small_is_worthwhile, graphs_run, monkeypatch):
    compiled = compile_layer("reference", 128, dynamic_shapes=ROWS, arch=["sm_75", "sm_90"])
    whole, small = compiled.graphs
    assert uses_the_runtime(whole) and not uses_the_runtime(small)
    with_gpus(monkeypatch, "sm_75")
    check_layer(compiled, "reference", 32)
    with_gpus(monkeypatch, "sm_90")
    with kl.load(compiled.path) as on_hopper:
        for rows in (32, 33):
            check_layer(on_hopper, "reference", rows)
    assert graphs_run == [0, 1, 0]


def test_a_long_reduction_is_split_where_the_example_is_not(small_is_worthwhile):
    sizes = ({0: Dim("length", min=1, max=1 << 18)},)
    compiled = compile_function(torch.sum, [torch.ones(1024)], dynamic_shapes=(sizes,), optimize=True)
    assert [len(graph.generated_kernels) for graph in compiled.graphs] == [1, 2]
    assert_matches(compiled.run((torch.ones(70_001),)), torch.tensor(70_001.0))


def test_little_work_keeps_one_graph():
    assert len(compile_layer("reference", 8, dynamic_shapes=ROWS).graphs) == 1


def test_the_environment_can_ask_for_one_graph(small_is_worthwhile, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_SPECIALISE", "0")
    assert len(compile_layer("reference", 8, dynamic_shapes=ROWS).graphs) == 1


def test_sizes_whose_graph_fails_keep_the_first(small_is_worthwhile, monkeypatch, caplog):
    build = program._build

    def failing(job, **options):
        if job.is_specialised:
            raise TraceError("It does not compile.", "Report it.")
        return build(job, **options)

    monkeypatch.setattr(program, "_build", failing)
    compiled = compile_layer("reference", 8, dynamic_shapes=ROWS)
    assert len(compiled.graphs) == 1
    assert "no kernels tuned for them, so they may run slower. It does not compile" in caplog.text
    check_layer(compiled, "reference", 200)


def test_verify_and_inspect_follow_the_archs(monkeypatch, graphs_run):
    compiled = compile_layer("reference", 8, name="two_archs", arch=["sm_75", "sm_90"])
    with_gpus(monkeypatch, "sm_75")
    compiled.verify(Layer())
    assert set(graphs_run) == {0}
    with_gpus(monkeypatch, "sm_90")
    compiled.verify(Layer())
    assert set(graphs_run) == {0, 1}
    shown = json.loads(CliRunner().invoke(app, ["inspect", "two_archs", "--json"]).stdout)
    assert [graph["archs"] for graph in shown["graphs"]] == [["sm_75", "sm_90"], ["sm_90"]]


def test_a_call_is_verified_on_the_graph_that_runs_it(small_is_worthwhile, graphs_run):
    compiled = compile_layer("reference", 8, dynamic_shapes=ROWS)
    for rows, number in ((32, 0), (33, 1)):
        graphs_run.clear()
        compiled.verify(Layer(), (randn(rows, WIDTH),), across_range=False)
        assert set(graphs_run) == {number}


@pytest.mark.parametrize("keeps_each_layer", [False, True])
def test_a_deep_model_is_judged_by_a_few_of_its_layers(keeps_each_layer, small_is_worthwhile, monkeypatch):
    weights = [randn(WIDTH, WIDTH) / (8 + layer) for layer in range(9)]

    def forward(x):
        results = []
        for weight in weights:
            x = x + F.linear(x.softmax(-1), weight)
            results.append(x)
        return results if keeps_each_layer else x

    compared, outline = [], schedules._outline

    def comparing(branch, tape):
        layers = find_layers(tape)
        verify_tape(layers.shortened(tape, 2), "shortening", may_work_in_place)
        compared.append((layers.count, outline(branch, tape), schedules._scheduled(branch, tape)))
        return compared[-1][1]

    monkeypatch.setattr(schedules, "_outline", comparing)
    monkeypatch.setattr(program._Writer, "_write_specialised", lambda *_: None)
    compile_function(forward, [randn(2, WIDTH)], optimize=True, dynamic_shapes=({0: Dim("rows", max=32)},))
    assert len(compared) > 1
    assert all(count == 9 and estimated == whole for count, estimated, whole in compared)
