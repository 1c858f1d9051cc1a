"""examples/cpp, on the GPU and on a stand-in for it."""

import copy
import functools
import os

import pytest
import torch

import cpp_example
import kernel_lens as kl
import kl_ort
from comparing import assert_matches
from cpp_example import Failed
from production.models import MAX_ROWS, Scaled, rows, scaled

pytestmark = pytest.mark.skipif(not os.environ.get("KL_TEST_ORT_INCLUDE"), reason=cpp_example.NEEDS_HEADERS)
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
    return functools.cache(lambda device: cpp_example.build(tmp_path_factory.mktemp("cpp"), stand_in=device == "cpu"))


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
        (lambda inputs: (inputs[0][None], *inputs[1:]), (), "Invalid rank"),
        (lambda inputs: inputs, ("--calls", "0"), "'0' is no whole number from 1"),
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


def test_a_bundle_with_several_graphs_is_refused(program, request):
    with pytest.raises(Failed, match="several graphs"):
        cpp_example.run(program("cpu"), request.config.rootpath / "packages/kl-core/tests/format-2", ())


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
    assert f'"{";".join(kl_ort.DISABLED_OPTIMIZERS)}"' in cpp_example.SOURCE.with_name("model.h").read_text()
