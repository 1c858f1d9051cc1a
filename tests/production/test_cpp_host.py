"""The C++ host of an export, on the GPU and on a stand-in for it."""

import copy
import functools
import json
import re
import shutil
import subprocess

import pytest
import torch

import cpp_example
import kernel_lens as kl
import kl_ort
from comparing import assert_matches
from cpp_example import Failed
from kl_core import DTYPES, FORMAT_VERSION
from kl_ort._library import HOST_DIR
from production.models import MAX_ROWS, Scaled, rows, scaled

pytestmark = pytest.mark.skipif(not cpp_example.CAN_BUILD, reason=cpp_example.NEEDS_HEADERS)
both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Stateful(torch.nn.Module):
    """It has several types, a scalar, an input that it ignores and one that it writes, and three states."""

    def __init__(self, launches):
        super().__init__()
        torch.manual_seed(0)
        self.launches, self.table = launches, torch.nn.Embedding(10, 16)
        self.register_buffer("total", torch.arange(16.0))
        self.register_buffer("previous", torch.ones(16))
        self.register_buffer("cache", torch.zeros(32, 16))  # A generated kernel updates it in place.

    def forward(self, ids, shift, ignored, position):
        place = position[None]
        if not self.launches:  # Any other index gets a check, which is a launch.
            ids, place = ids.clamp(0, 9), place.clamp(0, 31)
        x = self.table(ids) + shift.float() + position + self.previous
        self.previous.copy_(self.total.flip(0))
        self.total += (scaled(x, 0.5) if self.launches else x).sum(0)
        self.cache[place] = x[:1]
        position += 1
        return x.bfloat16(), self.total * 2, self.cache.sum(1)


def inputs_on(device, ids=(3, 9, 0)):
    made = torch.tensor(ids), torch.arange(16).bfloat16(), torch.zeros(2), torch.tensor(5)
    return tuple(tensor.to(device) for tensor in made)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """`run_model`, as the CMake project of an export builds it, by device."""

    @functools.cache
    def build(device):
        folder = tmp_path_factory.mktemp("cpp")
        compiled = kl.compile(torch.nn.ReLU(), (torch.ones(3, device=device),), "any", ["onnx"])
        return cpp_example.build(folder, compiled.export(folder / "deploy") / "onnx/cpp", stand_in=device == "cpu")

    return build


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    """The module and its export, by device."""

    @functools.cache
    def export(device):
        module = Stateful(launches=device == "cuda").to(device).requires_grad_(False)
        shapes = ({0: torch.export.Dim("length", min=1, max=64)}, None, None, None)
        options = {"dynamic_shapes": shapes, "optimize": device == "cuda"}
        compiled = kl.compile(module, inputs_on(device), "stateful", ["onnx"], **options)
        return module, compiled.export(tmp_path_factory.mktemp("stateful"))

    return export


def assert_like_eager(program, module, bundle, device, calls, *options, **variables):
    inputs, module = inputs_on(device, (1, 2, 3, 4, 9)), copy.deepcopy(module)
    outcome = cpp_example.run(program(device), bundle, inputs, "--calls", calls, *options, **variables)
    for _ in range(calls):
        expected = module(*inputs)
    assert_matches(outcome.results, [tensor.cpu() for tensor in expected])
    return outcome


@both_devices
@pytest.mark.parametrize("calls", [1, 4])
def test_replays_keep_the_state_and_give_eagers_numbers(program, stateful, device, calls):
    outcome = assert_like_eager(program, *stateful(device), device, calls, "--time", 2)
    assert outcome.replay == "yes" and outcome.median_us > 0


@both_devices
def test_so_do_plain_runs(program, stateful, device):
    assert "turned off" in assert_like_eager(program, *stateful(device), device, 3, "--no-replay").replay


@pytest.mark.parametrize(("capture", "reason"), [("refused", "graph capture"), ("on-host", "read on the CPU")])
def test_a_graph_that_cannot_be_replayed_runs_plainly(program, stateful, capture, reason):
    assert reason in assert_like_eager(program, *stateful("cpu"), "cpu", 3, KL_TEST_CAPTURE=capture).replay


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda inputs: inputs[1:], (), "takes 4 inputs, not 3"),
        (lambda inputs: (inputs[0].int(), *inputs[1:]), (), "is int64 and takes 24 bytes at that shape, not 12"),
        (lambda inputs: (inputs[0][None], *inputs[1:]), (), r'"ids" has the shape \[1,3\], not \["length"\]'),
        (lambda inputs: (inputs[0].repeat(22), *inputs[1:]), (), "length is 66, outside the compiled range 1..64"),
        (lambda inputs: (inputs[0], inputs[1][:5], *inputs[2:]), (), r'"shift" has the shape \[5\], not \[16\]'),
        (lambda inputs: ("backward", *inputs), (), r'has the methods \["forward"\], and no backward'),
        (lambda inputs: inputs, ("--calls", "0"), "'0' is no whole number from 1"),
        (lambda inputs: inputs, ("absent:3,4",), "is not FILE:SHAPE, such as input.bin:8x32"),
        (lambda inputs: inputs, ("absent:3",), "cannot read absent"),
    ],
)
def test_a_mistake_is_an_error(program, stateful, change, options, cause):
    with pytest.raises(Failed, match=cause):
        cpp_example.run(program("cpu"), stateful("cpu")[1], change(inputs_on("cpu")), *options)


class ShowsItsSeed(torch.nn.Module):
    """Drawing takes a generated kernel, which the stand-in cannot launch. This has the same state, and returns it."""

    def __init__(self):
        super().__init__()
        self.torch = torch.nn.Module()
        self.torch.register_buffer("random", torch.zeros(2, dtype=torch.int64))

    def forward(self, step):
        return self.torch.random.add_(step) * 1


def test_each_process_has_a_seed_of_its_own(program, tmp_path):
    step = torch.tensor([0, 1])
    bundle = kl.compile(ShowsItsSeed(), (step,), "seed", ["onnx"]).export(tmp_path / "seed")
    first, second = (cpp_example.run(program("cpu"), bundle, (step,)).results[0] for _ in range(2))
    assert first[0] != second[0] and first[1] == second[1] == 1


class Transposing(torch.nn.Module):
    """ONNX Runtime cancels its two transposes, and transposes the weight between them under that weight's own name."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(64, 64))

    def forward(self, x):
        return (x.T.contiguous() + self.table).T.contiguous()


@both_devices
def test_a_weight_that_the_runtime_rewrites_is_left_to_it(program, device, tmp_path):
    module, x = Transposing().to(device), torch.randn(64, 64, device=device)
    bundle = kl.compile(module, (x,), "transposing", ["onnx"]).export(tmp_path / "transposing")
    assert_matches(cpp_example.run(program(device), bundle, (x,)).results, [module(x).cpu()])


class Accumulator(torch.nn.Module):
    """Its methods share a weight and a state, and `recall` does something else for few rows."""

    def __init__(self, launches):
        super().__init__()
        torch.manual_seed(0)
        self.launches, self.linear = launches, torch.nn.Linear(128, 128, bias=False)
        self.register_buffer("total", torch.zeros(128))

    def store(self, x):
        y = self.linear(x)
        self.total += (scaled(y, 0.5) if self.launches else y).sum(0)
        return y

    def recall(self, x):
        y = self.linear(x) + self.total
        self.total *= 0.5
        return y[::2] * 2 if x.shape[0] > 4 else y


@pytest.fixture(scope="module")
def accumulator(tmp_path_factory):
    """The module and its export, by device."""

    @functools.cache
    def export(device):
        module = Accumulator(launches=device == "cuda").to(device).requires_grad_(False)
        shapes = ({0: torch.export.Dim("rows", min=2, max=12)},)
        example = kl.Method((torch.randn(8, 128, device=device),), dynamic_shapes=shapes)
        methods = {"store": example, "recall": example}
        compiled = kl.compile(module, name="two", backends=["onnx"], methods=methods, optimize=device == "cuda")
        return module, compiled.export(tmp_path_factory.mktemp("accumulator"))

    return export


@both_devices
@pytest.mark.parametrize("options", [(), ("--no-replay",)], ids=["replayed", "plain"])
def test_methods_share_their_state_and_each_call_gets_its_graph(program, accumulator, device, options, monkeypatch):
    """The program makes each call after the earlier ones have run, so its capture must put their state back."""
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")
    module, bundle = accumulator(device)
    calls = [("store", torch.randn(5, 128)), ("recall", torch.randn(9, 128)), ("recall", torch.randn(3, 128))]
    arguments = [part for call in calls for part in call]
    outcome = cpp_example.run(program(device), bundle, arguments, "--calls", 3, *options)
    module = copy.deepcopy(module)
    for _ in range(3):
        expected = [getattr(module, method)(x.to(device)).cpu() for method, x in calls]
    assert_matches(outcome.results, expected)
    assert len(set(outcome.printed["graph"])) == 3
    assert [answer == "yes" for answer in outcome.printed["replay"]] == [not options] * 3
    if device == "cpu":
        addresses = outcome.printed["weight"]
        assert len(addresses) == 3 and len(set(addresses)) == 1


def edited(bundle, folder, change):
    """A copy of the bundle, whose manifest `change` has edited in place."""
    copied = shutil.copytree(bundle, folder / "edited")
    manifest = json.loads((copied / "manifest.json").read_text())
    change(manifest)
    (copied / "manifest.json").write_text(json.dumps(manifest))
    return copied


@pytest.mark.parametrize(
    "second, arch, count, graph",
    [
        ({}, 90, 9, 0),
        ({"archs": ["sm_90"]}, 90, 9, 1),
        ({"archs": ["sm_90"]}, 86, 9, 0),
        ({"archs": ["sm_80"]}, 86, 9, 1),
        ({"specialised": True}, 90, 9, 1),
        ({"specialised": True}, 90, 3, 0),
        ({"specialised": True, "archs": ["sm_90"]}, 80, 9, 0),
    ],
)
def test_a_graph_for_some_archs_or_sizes_comes_first(program, accumulator, tmp_path, second, arch, count, graph):
    """The graph that recalls over four rows poses as a second graph of `store`."""

    def change(manifest):
        for each in (manifest, *manifest["more_graphs"]):
            each["archs"] = ["sm_80", "sm_90"]
        manifest["more_graphs"][0] |= {"method": "store", **second}

    bundle = edited(accumulator("cpu")[1], tmp_path, change)
    outcome = cpp_example.run(program("cpu"), bundle, ["store", torch.randn(count, 128)], KL_TEST_ARCH=str(arch))
    assert outcome.printed["graph"] == [str(graph)]


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"format_version": FORMAT_VERSION + 1}, "format is newer"),
        ({"backends": {}}, "not built for ONNX Runtime"),
        ({"stage": {"number": 0, "follows": None, "reads": []}}, "store reads values on the host"),
    ],
)
def test_what_the_host_cannot_run_is_refused(program, accumulator, tmp_path, fields, cause):
    bundle = edited(accumulator("cpu")[1], tmp_path, lambda manifest: manifest.update(fields))
    with pytest.raises(Failed, match=cause):
        cpp_example.run(program("cpu"), bundle, ["store", torch.randn(5, 128)])


def test_kernels_for_another_gpu_are_refused(program, exported):
    with pytest.raises(Failed, match=r"compiled for .*, and this GPU is sm_75"):
        cpp_example.run(program("cpu"), exported, [torch.from_numpy(rows(5))], KL_TEST_ARCH="75")


@pytest.mark.parametrize(
    "name, damage, cause",
    [
        ("weights.bin", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "does not match its checksum"),
        ("graphs/2/model.onnx", lambda data: data[:-1], r"has \d+ bytes, not"),
        ("manifest.json", lambda data: data[:100], "is no manifest"),
    ],
)
def test_a_damaged_file_is_named(program, accumulator, tmp_path, name, damage, cause):
    bundle = shutil.copytree(accumulator("cpu")[1], tmp_path / "damaged")
    (bundle / name).write_bytes(damage((bundle / name).read_bytes()))
    with pytest.raises(Failed, match=f"{name} {cause}"):
        cpp_example.run(program("cpu"), bundle, ["store", torch.randn(5, 128)])


@pytest.mark.slow
def test_the_last_releases_program_runs_after_its_upgrade_step(stateful, tmp_path, request):
    """It is built as a project of the user's own, which adds the export's."""
    show = ["git", "-C", request.config.rootpath, "show", "00182c2:examples/cpp/run_model.cc"]
    if (old := subprocess.run(show, capture_output=True)).returncode:
        pytest.skip("needs a clone that has the releases' commits")
    module, bundle = stateful("cpu")
    (tmp_path / "main.cc").write_bytes(old.stdout)
    upgrade = 's|"model.h"|"kernel_lens/model.h"|; s/example::/kernel_lens::/g'
    subprocess.run(["sed", "-i", upgrade, tmp_path / "main.cc"], check=True)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(own CXX)\n"
        f'add_subdirectory("{bundle}/onnx/cpp" kernel_lens)\n'
        "add_executable(run_model main.cc)\ntarget_link_libraries(run_model kernel_lens::host)\n"
    )
    built = cpp_example.build(tmp_path, tmp_path, stand_in=True)
    assert assert_like_eager(lambda device: built, module, bundle, "cpu", 3).replay == "yes"


@pytest.mark.gpu
def test_an_index_out_of_range_fails_its_replay(program, stateful):
    with pytest.raises(Failed, match="the index 77 is out of range for embedding"):
        cpp_example.run(program("cuda"), stateful("cuda")[1], inputs_on("cuda", (1, 77)))


@pytest.mark.gpu
def test_a_product_is_replayed_at_the_shapes_in_range(program, exported):
    with kl.load(exported) as model:
        model.run((rows(1),))
    for x in map(torch.from_numpy, (rows(1), rows(37))):
        outcome = cpp_example.run(program("cuda"), exported, (x,), "--calls", 2)
        assert outcome.replay == "yes"
        assert_matches(outcome.results, [Scaled()(x.cuda()).cpu()])
    with pytest.raises(Failed, match=f"outside the compiled range 1..{MAX_ROWS}"):
        cpp_example.run(program("cuda"), exported, (torch.from_numpy(rows(MAX_ROWS + 1)),))


def test_it_switches_off_the_optimisers_that_the_runner_does():
    assert f'"{";".join(kl_ort.DISABLED_OPTIMIZERS)}"' in (HOST_DIR / "kernel_lens/bundle.h").read_text()


def test_it_knows_each_type_as_the_runner_does():
    listed = re.findall(r'\{"(\w+)", \{(\d+), (\d+)\}\}', (HOST_DIR / "kernel_lens/gpu.h").read_text())
    assert set(listed) == {(dtype.name, str(dtype.onnx), str(dtype.itemsize)) for dtype in DTYPES.values()}
