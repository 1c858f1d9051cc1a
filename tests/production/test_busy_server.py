"""What a server does to a runner: many shapes, threads that come and go, other work beside it, and failures."""

import mmap
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import kernel_lens as kl
from comparing import assert_matches
from kernels import scaled
from kl_core import get_gpu
from support import compile_function

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _exact(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def rows(count, width=64):
    return torch.randn(count, width, device="cuda")


def delay():
    torch.cuda._sleep(20_000_000)


class Layers(nn.Module):
    """Its products are in float32, so cuBLAS runs between its launches."""

    def __init__(self, width=64):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(4 * width, width)
        self.cuda().requires_grad_(False)

    def forward(self, x):
        return scaled(self.down(torch.cat([F.gelu(self.up(scaled(x))), x, x], -1)).tanh())


@pytest.fixture(scope="module")
def layers():
    return Layers()


@pytest.fixture(scope="module")
def path(layers):
    return kl.compile(layers, rows(8), "layers", "onnx", dynamic_shapes=({0: Dim("n", max=2048)},)).path


@pytest.fixture
def model(path):
    with kl.load(path) as loaded:
        yield loaded


class Convolutions(nn.Module):
    def __init__(self, launches):
        super().__init__()
        self.first, self.up = nn.Conv2d(3, 64, 7, 2, 3), nn.ConvTranspose2d(64, 8, 4, 2, 1)
        self.second, self.launches = nn.Conv2d(64, 64, 3, padding=1), launches

    def forward(self, x):
        hidden = self.second(self.first(x).tanh())
        return self.up(scaled(hidden.contiguous()) if self.launches else hidden)


@pytest.mark.parametrize("launches", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_convolutions_are_replayed_at_shapes_that_alternate(dtype, launches):
    module, rng = Convolutions(launches).to("cuda", dtype).requires_grad_(False), random.Random(0)
    shapes = ({0: Dim("b", max=16), 2: 2 * Dim("h", min=8, max=64), 3: 2 * Dim("w", min=8, max=64)},)

    def images(batch, height, width):
        return torch.randn(batch, 3, height, width, device="cuda", dtype=dtype)

    with kl.compile(module, images(2, 32, 32), backends="onnx", dynamic_shapes=shapes) as model:
        kept = []
        for _ in range(80):
            x = images(*rng.choice([(16, 128, 128), (1, 16, 16), (2, 32, 32), (8, 64, 96), (3, 126, 18)]))
            kept = [*kept[-rng.randrange(1, 9) :], x, model(x)]
            assert_matches(kept[-1], module(x))
        assert model.runner().why_not_replayed is None


def test_threads_that_come_and_go_are_replayed(model, layers):
    def serve(turn):
        x = rows(5 + turn % 7)
        host = x.cpu().numpy()
        given = [host, np.asfortranarray(host), np.repeat(host, 2, 1)[:, ::2], x][turn % 4]
        assert_matches(torch.as_tensor(model(given)).cuda(), layers(x))
        assert model.runner().why_not_replayed is None

    for _ in range(6):
        with ThreadPoolExecutor(3) as pool:
            assert len(list(pool.map(serve, range(20)))) == 20


def test_closing_during_runs(path, layers):
    for attempt in range(8):
        model, inputs, last = kl.load(path), [rows(4 + at) for at in range(3)], {}
        bound = model.bind(inputs[0])
        torch.cuda.synchronize()

        def serve(at, model=model, inputs=inputs, last=last, bound=bound):
            with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(kl.UsageError, match="closed"):
                while True:
                    last[at] = model(inputs[at]) if at else bound()

        with ThreadPoolExecutor(3) as pool:
            served = [pool.submit(serve, at) for at in range(3)]
            time.sleep(0.01 * attempt**2)
            model.close()
            assert [future.result() for future in served] == [None] * 3
        assert_matches(list(last.values()), [layers(inputs[at]) for at in last])


def serve_beside(action, model, layers, counts):
    """The errors that another thread gets from `action` while the model serves these row counts."""
    done, errors = threading.Event(), []

    def other():
        while not done.wait(0.0002):
            try:
                action()
            except RuntimeError as error:
                errors.append(error)

    thread = threading.Thread(target=other)
    thread.start()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            for x in (rows(count) for count in counts for _ in range(5)):
                assert_matches(model(x), layers(x))
    finally:
        done.set()
        thread.join()
    return errors


@pytest.mark.parametrize("action", [lambda: (rows(64) @ rows(64)).sum().item(), torch.cuda.synchronize])
def test_other_threads_do_not_notice_captures(model, layers, action, caplog):
    assert not serve_beside(action, model, layers, range(40, 0, -1))
    assert "capture" not in caplog.text


def test_after_stop_capturing_other_threads_may_wait_for_the_device(model, layers, monkeypatch):
    monkeypatch.setitem(vars(get_gpu(0)), "_green_context", None)  # As on older drivers.
    model.warm_up([{"n": count} for count in (1, 7, 60)])
    model.stop_capturing()
    assert not serve_beside(torch.cuda.synchronize, model, layers, range(1, 61))
    residents = model.runner()._sessions[0]._shapes.residents
    assert [len(plan.replays.ready) > 1 for plan in residents] == [True] * 3


def test_running_out_of_memory_is_an_error_that_passes():
    def forward(x):
        table = scaled(x[:, None] * x[None, :])
        return table.amax(1)

    small = torch.randn(64, device="cuda")
    model = compile_function(forward, [small], "onnx", dynamic_shapes=({0: Dim("n", min=2, max=400_000)},))
    for _ in range(3):
        for _ in range(4):
            assert_matches(model(small.normal_()), forward(small))
        assert model.runner().why_not_replayed is None
        with pytest.raises(kl.RunError, match="Free GPU memory"):
            model(torch.randn(400_000, device="cuda"))


def test_working_memory_is_that_of_the_largest_shape():
    module, x = Layers(512), rows(2048, 512)
    path = kl.compile(module, x[:8], backends="onnx", dynamic_shapes=({0: Dim("n", min=2, max=2048)},)).path

    def working_memory(counts):
        with kl.load(path) as model:
            for count in counts:
                result = model(x[:count])
            assert_matches(result, module(x))
            return model.runner()._sessions[0].executor._pool._memory.size

    assert 2048 * 2048 * 4 <= working_memory(range(2, 2049, 3)) <= 1.25 * working_memory([2048])


def test_plain_runs_keep_no_host_memory():
    def forward(x):
        return [torch.cat([x[:count], x]) for count in range(1, 9)]

    def resident_bytes_after(count):
        for _ in range(count):
            results = model(x)
        assert_matches(results, forward(x))
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    x = rows(16)
    with compile_function(forward, [x], "onnx") as model, model.runner().plainly():
        before = resident_bytes_after(3000)
        assert resident_bytes_after(12_000) - before < 16 << 20


def test_an_input_that_is_freed_after_a_call_on_another_stream(model, layers):
    side = torch.cuda.Stream()
    for _ in range(6):
        with torch.cuda.stream(side):
            delay()
        x = rows(512)
        expected, result = layers(x), model.run(x, stream=side)
        del x
        overwriting = [torch.full((512, 64), 1e3, device="cuda") for _ in range(8)]
        torch.cuda.synchronize()
        assert_matches(result, expected)
        del overwriting


def test_a_call_on_another_stream_waits_for_the_current_one(model, layers):
    side, x = torch.cuda.Stream(), rows(512)
    for _ in range(6):
        delay()
        result = model.run(x.normal_(), stream=side)
        torch.cuda.synchronize()
        assert_matches(result, layers(x))


@pytest.mark.parametrize("moment", ["ready", "pending", "freed"])
def test_jax_arrays(model, layers, moment, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    slowly = jax.jit(lambda x, w: x + 0 * jax.lax.fori_loop(0, 60, lambda _, v: jax.numpy.tanh(v @ w), w)[:1, :64])
    weights = jax.numpy.ones((2048, 2048))
    for _ in range(8):
        x = rows(512)
        expected, given = layers(x).cpu(), jax.numpy.array(x.cpu().numpy()).block_until_ready()
        if moment == "freed":
            delay()
        result = model(slowly(given, weights) if moment == "pending" else given)
        del given
        jax.block_until_ready([jax.numpy.full((512, 64), 1e3 + at, "float32") for at in range(8)])
        assert_matches(torch.as_tensor(np.array(jax.numpy.from_dlpack(result))), expected)
