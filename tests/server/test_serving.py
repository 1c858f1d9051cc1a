"""Bundles in the Python backend of the real server, called through `tritonclient`."""

import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.export import Dim

import faults
import kernel_lens as kl
from comparing import assert_matches
from kernels import scaled
from server import cpu_backend
from support import ON_GPU

FORMAT, MAX_BATCH, TOKENS = "triton-server-python", 8, 50


def compile_on(backend, module, name, **arguments):
    options = {"name": f"{name}-{backend}", "backends": backend, "optimize": backend != "cpu"}
    return kl.compile(module.to(device_of(backend)), **arguments, **options)


def device_of(backend):
    return "cuda" if backend == "onnx" else "cpu"


class Ranker(torch.nn.Module):
    def __init__(self, seed, backend):
        super().__init__()
        self.backend = backend
        torch.manual_seed(seed)
        self.embedding = torch.nn.Embedding(TOKENS, 6)

    def forward(self, x, *, token):
        if self.backend == "cpu":  # It launches no kernel, so no index may need a check.
            assert (token < TOKENS).all()
            token = token.clamp(0, TOKENS - 1)
        hidden = x + self.embedding(token)[:, None]
        scores = hidden * 2 if self.backend == "cpu" else scaled(hidden)
        return {"scores": scores, "first": scores[:, 0, 1] + 1}

    def compile(self):
        rows, device = Dim("rows", max=MAX_BATCH), device_of(self.backend)
        return compile_on(
            self.backend,
            self,
            "ranker",
            inputs=(torch.randn(4, 3, 6, device=device),),
            kwargs={"token": torch.tensor([0, 7, 3, TOKENS - 1], device=device)},
            dynamic_shapes={"x": {0: rows, 1: Dim("length", max=5)}, "token": {0: rows}},
        )

    def answer(self, request):
        with torch.no_grad():
            x, token = torch.from_numpy(request["x"]), torch.from_numpy(request["token"][:, 0])
            scores = 2 * (x + self.embedding.weight.cpu()[token][:, None])
        return {"output_scores": scores, "output_first": scores[:, 0, 1:2] + 1}


def ranking(seed, rows=1, length=3):
    random = np.random.default_rng(seed)
    return {"x": random.normal(size=(rows, length, 6)).astype("f4"), "token": random.integers(0, TOKENS, (rows, 1))}


def assert_outputs(found, expected):
    assert found.keys() == expected.keys()
    assert_matches([torch.tensor(found[name]) for name in expected], list(expected.values()))


def at_once(server, model, requests):
    """Each request's outputs or its error, with a client's thread for each."""
    barrier = threading.Barrier(len(requests))

    def call(request):
        barrier.wait()
        try:
            return server.infer(model, request)
        except server.Error as error:
            return error

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(call, requests))


@pytest.fixture(scope="module")
def server(start_server, tmp_path_factory):
    cpu_backend.install(folder := tmp_path_factory.mktemp("site"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield start_server()


@pytest.fixture(scope="module", params=["cpu", pytest.param("reference", marks=pytest.mark.slow), ON_GPU])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def ranker(server, backend):
    """The server waits up to a minute for a batch to fill, so each test sends whole batches."""
    module = Ranker(0, backend)
    module.compile().export(server.repository, FORMAT, max_batch_size=MAX_BATCH, max_queue_delay_us=60_000_000)
    files = faults.contents(server.repository)
    server.load(name := f"ranker-{backend}_python")
    assert faults.contents(server.repository) == files
    return name, module


def test_concurrent_clients_are_batched_and_right(server, ranker):
    name, module = ranker
    for turn, rows in enumerate([[1] * 8, [3, 1, 2, 2], [1] * 16]):
        requests = [ranking(100 * turn + at, count, length=3 + turn) for at, count in enumerate(rows)]
        answered, executions = server.counts(name)
        for request, found in zip(requests, at_once(server, name, requests), strict=True):
            assert_outputs(found, module.answer(request))
        executions += sum(rows) // MAX_BATCH
        assert server.counts(name, executions) == (answered + sum(rows), executions)
    assert "Traceback" not in server.log.read_text()


def test_a_bad_request_harms_no_other_of_its_batch(server, ranker):
    name, module = ranker
    requests = [ranking(seed) for seed in range(MAX_BATCH)]
    requests[2]["token"][0] = TOKENS
    requests[5]["x"][0, 0, 0] = np.nan
    executions, answers = server.counts(name)[1], at_once(server, name, requests)
    assert server.counts(name, executions + 1)[1] == executions + 1
    assert re.search(
        rf"^RunError.*index {TOKENS} is out of range|InputError.*test_serving.py", answers.pop(2).message()
    )
    for request, found in zip(requests[:2] + requests[3:], answers, strict=True):
        assert_outputs(found, module.answer(request))


def test_a_size_out_of_range_is_the_clients_error(server, ranker):
    with pytest.raises(server.Error, match=r"INVALID_ARGUMENT.*length is 6, outside the compiled range 1\.\.5"):
        server.infer(ranker[0], ranking(0, MAX_BATCH, length=6))


def test_a_model_is_replaced_while_it_serves(server, ranker, backend):
    (name, old), new = ranker, Ranker(1, backend)
    compiled, request, seen, done = new.compile(), ranking(0, MAX_BATCH), [], threading.Event()

    def keep_calling():
        while not done.wait(0.1):
            seen.append(server.infer(name, request))

    assert_outputs(server.infer(name, request), old.answer(request))
    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(keep_calling)
        try:
            compiled.export(server.repository, FORMAT, max_batch_size=MAX_BATCH, check_rows=False)
            unseen = ranking(1, MAX_BATCH, length=1)
            assert_outputs(server.infer(name, unseen), old.answer(unseen))
            server.load(name)
        finally:
            done.set()
        calling.result()
    seen.append(server.infer(name, request))
    is_new = [np.allclose(found["output_first"], new.answer(request)["output_first"]) for found in seen]
    assert [key for key, _ in itertools.groupby(is_new)] == [False, True]
    for found, replaced in zip(seen, is_new, strict=True):
        assert_outputs(found, (new if replaced else old).answer(request))


class Ledger(torch.nn.Module):
    """Its methods have a scalar, no input, an updated input, a read on the host, and types that NumPy lacks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def add(self, amounts, times):
        self.total += amounts * times
        return self.total.sum()

    def read(self):
        return self.total.bfloat16(), self.total > 4

    def take(self, x):
        x.neg_()
        return x[: int((x > self.total[0]).sum())] * 2


@pytest.fixture(scope="module")
def ledger(server, backend):
    device = device_of(backend)
    methods = {
        "add": kl.Method((torch.ones(3, device=device), torch.tensor(2, device=device))),
        "read": kl.Method(),
        "take": kl.Method((-torch.arange(4.0, device=device),)),
    }
    compiled = compile_on(backend, Ledger(), "ledger", methods=methods)
    compiled.export(server.repository, FORMAT, max_sequences=3)
    server.load(name := f"ledger-{backend}_python")

    def call(key, method, start=False, end=False, **inputs):
        named = {f"{method}.{label}": value for label, value in inputs.items()}
        sequence = {"sequence_id": key, "sequence_start": start, "sequence_end": end}
        return server.infer(name, named, parameters={"method": method}, **sequence)

    return call


def test_interleaved_sequences_keep_their_own_state(ledger):
    def client(key):
        module, random = Ledger(), np.random.default_rng(len(str(key)))
        for start in (True, False, False, True, False):
            module = Ledger() if start else module
            amounts, times = random.integers(0, 4, 3).astype("f4"), random.integers(1, 4)
            found = ledger(key, "add", start, amounts=amounts, times=times)
            assert found["add.output"].tolist() == [module.add(torch.from_numpy(amounts), times).item()]
            barrier.wait(60)
        found = ledger(key, "read", end=True)
        assert found["read.output_0"].dtype == ml_dtypes.bfloat16
        assert [found[f"read.output_{at}"].tolist() for at in (0, 1)] == [part.tolist() for part in module.read()]

    barrier = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(client, [7, 1234, "a text"]))


def test_a_bad_request_leaves_its_sequence_and_the_others_whole(server, ledger):
    ones = {"amounts": np.ones(3, "f4"), "times": 1}
    ledger(1, "add", start=True, **ones)
    with pytest.raises(server.Error, match=r"takes the inputs \['add.amounts', 'add.times'\]"):
        ledger(2, "add", start=True, times=1)
    with pytest.raises(server.Error, match=r"has no method 'erase'(.|\n)*parameter `method`"):
        ledger(1, "erase")
    assert [ledger(key, "add", end=True, **ones)["add.output"].item() for key in (1, 2)] == [9, 6]
    with pytest.raises(server.Error, match="START flag"):
        ledger(1, "read")


@pytest.mark.parametrize(("x", "kept"), [([-3, 5, -1, -2], [6, -10]), ([1, 1, 1, 1], [])])
def test_a_method_of_several_graphs_and_an_updated_input(ledger, x, kept):
    found = ledger(9, "take", start=True, end=True, x=np.array(x, "f4"))
    assert {name: array.tolist() for name, array in found.items()} == {
        "take.output": kept,
        "take.x_updated": [-value for value in x],
    }


@pytest.mark.slow
def test_branches_float8_and_random_numbers(server):
    def mixed(x):
        y = x.float() + 1 if len(x) > 2 else x.float() - 1
        return y.to(x.dtype), torch.rand(4)

    example = torch.ones(4).to(torch.float8_e4m3fn)
    compiled = kl.compile(mixed, example, dynamic_shapes=({0: Dim("n", max=9)},), name="mixed", backends="reference")
    compiled.export(server.repository, FORMAT)
    drawn = []
    for length, expected in ((2, 2), (5, 4)):
        server.client.unload_model("mixed_python")
        server.load("mixed_python")
        found = server.infer("mixed_python", {"x": np.full(length, 3, ml_dtypes.float8_e4m3fn).view("u1")})
        assert found["output_0"].view(ml_dtypes.float8_e4m3fn).tolist() == [expected] * length
        drawn.append(found["output_1"].tolist())
    assert drawn[0] != drawn[1]


@pytest.mark.slow
def test_a_request_cannot_ask_for_another_constant(server, caplog):
    def scale(x, factor=1):
        return x * factor

    kl.compile(scale, (torch.ones(3), 5), name="scale", backends=["cpu"], optimize=False).export(
        server.repository, FORMAT
    )
    assert "with the example's ['factor']" in caplog.text
    server.load("scale_python")
    request = {"x": np.ones(3, "f4")}
    assert server.infer("scale_python", request, parameters={"factor": 5})["output"].tolist() == [5] * 3
    with pytest.raises(server.Error, match="compiled for factor=5, and 1 came"):
        server.infer("scale_python", request, parameters={"factor": 1})


def test_a_kernel_that_mixes_rows_is_not_batched(tmp_path):
    shapes = ({0: Dim("rows", max=MAX_BATCH)},)
    mixing = kl.compile(lambda x: scaled(x.cumsum(0)), torch.ones(4, 3), dynamic_shapes=shapes, backends="reference")
    with pytest.raises(kl.UsageError, match="changes with the other rows"):
        mixing.export(tmp_path, FORMAT, max_batch_size=MAX_BATCH)


@pytest.mark.slow
def test_a_damaged_bundle_never_gets_ready(server):
    kl.compile(torch.nn.Linear(64, 64), torch.ones(64), name="torn", backends="reference").export(
        server.repository, FORMAT
    )
    (server.repository / "torn_python/1/bundle/model.onnx").write_bytes(b"")
    with pytest.raises(server.Error, match=r"BundleError.*model\.onnx"):
        server.load("torn_python")
