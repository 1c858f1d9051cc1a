"""An index that PyTorch rejects touches no memory, reads NaN, and is an error in the call that passed it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import assert_matches
from generated import operators, randn
from kernel_lens._reference.driver import attach_driver
from kl_core import GRAPH, IndexFaults
from kl_trace import graph_for_cpu
from support import both_backends, check, compile_function, device_of

ROWS = 5
X = randn(ROWS, 4, dtype=torch.float32)
VALID = torch.tensor([3, 0, 1])


def columns(places):
    return places[:, None].expand(-1, 4)


# By the operator that the error names: a use of three places among the rows of `x`, and whether negative ones count.
GATHERS = {
    "embedding": (lambda x, i: F.embedding(i, x), False),
    "index_select": (lambda x, i: x.T.index_select(1, i).T, False),
    "gather": (lambda x, i: x.gather(0, columns(i)), False),
    "index": (lambda x, i: x.T[torch.arange(4), i[:, None]], True),
}
SCATTERS = {
    "index_put": (lambda x, i: x.index_put((i,), x[:3] + 10), True),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:3] + 10), False),
    "index_add": (lambda x, i: x.index_add(0, i, x[:3], alpha=2), False),
    "index_fill": (lambda x, i: x.index_fill(0, i, 7), True),
    "scatter": (lambda x, i: x.scatter(0, columns(i), 7.0), False),
    "scatter_add": (lambda x, i: x.scatter_add(0, columns(i), x[:3]), False),
}
WITH_THE_RUNTIME = {
    "nll_loss": (lambda x, i: F.nll_loss(x.T[:3], i), False),
}
USES = GATHERS | SCATTERS | WITH_THE_RUNTIME


def all_uses(x, places):
    return [use(x, places[at]) for at, (use, _) in enumerate(USES.values())]


def places_with(name, index):
    places = VALID.repeat(len(USES), 1)
    places[list(USES).index(name), 1] = index
    return places


def rejected(name):
    return ROWS, -ROWS - 1 if USES[name][1] else -1, 2**32 + 1, -(2**63)


@pytest.fixture(scope="module")
def compiled_uses():
    made = {}

    def get(backend, optimize):
        if (backend, optimize) not in made:
            inputs = [X, VALID.repeat(len(USES), 1)]
            made[backend, optimize] = compile_function(all_uses, inputs, backend, optimize=optimize)
        return made[backend, optimize]

    return get


def fails(compiled, backend, bad, match):
    """Gives the results of the bad call, which only a bound call has."""
    bound = compiled.bind(tuple(tensor.to(device_of(backend)) for tensor in bad))
    with pytest.raises(kl.RunError, match=match):
        bound()
        bound.check()
    return bound.outputs


def assert_shows(name, results, *, poisons):
    """Only the use that got the index differs from a valid call. If it `poisons`, a scatter gives only NaN."""
    expected = dict(zip(USES, all_uses(X, VALID.repeat(len(USES), 1)), strict=True))
    if name in GATHERS:
        expected[name] = expected[name].index_fill(0, torch.tensor([1]), torch.nan)
    elif poisons:
        expected[name] = torch.full_like(expected[name], torch.nan)
    else:
        expected[name][VALID[1]] = X[VALID[1]]
    assert_matches([result.cpu() for result in results], list(expected.values()))


@both_backends
@pytest.mark.parametrize("optimize", ["auto", False])
@pytest.mark.parametrize("name", USES)
def test_it_is_an_error_and_the_model_goes_on(name, optimize, backend, compiled_uses):
    compiled, good = compiled_uses(backend, optimize), [X, VALID.repeat(len(USES), 1)]
    for index in rejected(name):
        shown = index if abs(index) < 2**47 else r"-\d+ or beyond"
        message = rf"index {shown} is out of range for {name} at \S*test_indices.py:\d+, on an axis of size {ROWS}\."
        bad = [X, places_with(name, index)]
        with pytest.raises(kl.RunError, match=message):
            compiled(*(tensor.to(device_of(backend)) for tensor in bad))
        assert_shows(name, fails(compiled, backend, bad, message), poisons=name in WITH_THE_RUNTIME or not optimize)
    check(compiled, all_uses, good, backend)


def test_without_the_optimiser_only_the_checks_are_generated(compiled_uses):
    compiled = compiled_uses("reference", False)
    assert {kernel.name for kernel in compiled.generated_kernels} == {"fused_check"}


@both_backends
def test_a_check_runs_in_the_first_kernel_that_can_take_it(backend):
    def forward(x, places):
        for _ in range(3):
            x = (x @ x.T).softmax(-1) @ x
        return x[places]

    manifest = compile_function(forward, [X, VALID], backend).bundle.manifest
    params = [manifest.kernel(launch.op_type).variants[0].params for launch in manifest.generated]
    assert [any(param.fault_word for param in each) for each in params] == [True] + [False] * (len(params) - 1)
    assert len(params) > 2


@both_backends
@pytest.mark.parametrize("optimize", ["auto", False])
def test_valid_negative_indices_are_no_error(optimize, backend, compiled_uses):
    places = torch.stack([torch.tensor([-1, -ROWS, 2]) if wraps else VALID for _, wraps in USES.values()])
    places[list(USES).index("nll_loss"), 0] = -100
    for _ in range(2):
        check(compiled_uses(backend, optimize), all_uses, [X, places], backend)


def bags(offsets):
    return F.embedding_bag(torch.arange(4, device=offsets.device), X.to(offsets.device), offsets)


def repeated(counts):
    return X[:3].to(counts.device).repeat_interleave(counts, 0, output_size=4)


@both_backends
@pytest.mark.parametrize(
    ("forward", "good", "bad"),
    [(bags, [0, 1, 4], [[1, 1, 4], [0, 1, 5], [0, 3, 1]]), (repeated, [3, 0, 1], [[3, 0, 0], [3, 1, 1], [3, -1, 2]])],
)
def test_counts_that_do_not_add_up(forward, good, bad, backend):
    good = [torch.tensor(good)]
    compiled = compile_function(forward, good, backend)
    for each in bad:
        fails(compiled, backend, [torch.tensor(each)], r"out of range .* at \S*test_indices.py")
    check(compiled, forward, good, backend)


@both_backends
@pytest.mark.parametrize("optimize", [True, False])
def test_a_column_past_the_end_is_not_the_next_row(optimize, backend):
    def forward(x, rows, places):
        return x[rows, places], (x > 0)[rows, places], x.long().index_put((rows, places), rows + 50)

    good, bad = [X, VALID, VALID], [X.abs() + 1, VALID, torch.tensor([3, 4, 1])]
    compiled = compile_function(forward, good, backend, optimize=optimize)
    floats, tests, integers = fails(compiled, backend, bad, "index 4 .* size 4")
    assert floats.isnan().tolist() == [False, True, False]
    assert tests.tolist() == [True, False, True]
    assert 50 not in integers


@both_backends
def test_positions_past_a_table_and_a_padded_lookup(backend):
    table = X.to(device_of(backend))

    def forward(x, tokens):
        positions = F.embedding(torch.arange(x.shape[0], device=x.device), table)
        # The lanes of the padding read no token, and would compute -1.
        return torch.cat([x + positions, F.pad(F.embedding(tokens - 1, table), (0, 0, 2, 1))])

    tokens, shapes = VALID + 1, ({0: torch.export.Dim("n", max=9)}, None)
    compiled = compile_function(forward, [X[:3], tokens], backend, dynamic_shapes=shapes, optimize=True)
    assert operators(compiled)["launch"] == 1
    for _ in range(5):
        check(compiled, forward, [X, tokens], backend)
    result = fails(compiled, backend, [torch.zeros(ROWS + 1, 4), tokens], f"index {ROWS} .* embedding")
    assert result.isnan().any(1).nonzero().tolist() == [[ROWS]]
    fails(compiled, backend, [X, VALID], "index -1 .* embedding")


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("layers", torch.zeros(2, ROWS, 4))
        self.register_buffer("place", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        for layer in self.layers:
            layer.index_copy_(0, self.place, x)
            x = layer.sum(0, keepdim=True)
        self.place += 1
        return self.layers + 0


@both_backends
def test_a_write_past_a_cache_after_many_calls(backend):
    model, x = Cache().to(device_of(backend)), X[:1].to(device_of(backend))
    compiled = kl.compile(model, (x,), backends=[backend])
    manifest = compiled.bundle.manifest
    params = [manifest.kernel(launch.op_type).variants[0].params for launch in manifest.generated]
    assert sum(param.fault_word for each in params for param in each) == 1
    for _ in range(ROWS):
        assert_matches(compiled(x), full := model(x))
    assert_matches(fails(compiled, backend, [x], f"index {ROWS} .* index_copy"), full)
    compiled.reset_state()
    assert_matches(compiled(x), Cache().to(x.device)(x))


class Totals(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", X.clone())
        self.register_buffer("calls", torch.zeros(1))
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("history", torch.zeros(3, 4))

    def forward(self, places, seen):
        self.calls += 1
        rows = self.table[places]
        self.total += rows.sum(0)
        self.history[1] += rows[0]
        self.history.index_add_(0, places % 3, rows)
        seen += 1
        torch._assert_async(places[0] != 2)
        self.history[0] = 7
        return self.total + self.history + self.calls


@both_backends
def test_a_failed_call_leaves_the_state_as_pytorch_does(backend):
    device, model, seen = device_of(backend), Totals(), torch.zeros(1)
    ours = seen.to(device, copy=True)
    shapes = ({0: torch.export.Dim("n", max=64)}, None)
    compiled = kl.compile(Totals().to(device), (VALID.to(device), ours), backends=[backend], dynamic_shapes=shapes)
    for places in ([1, 0, 9, 3, 3, 4], [2, 1], [-6]):
        with pytest.raises((IndexError, RuntimeError)):
            model(torch.tensor(places), seen)
        with pytest.raises(kl.RunError):
            compiled(torch.tensor(places, device=device), ours)
        assert_matches(
            {name: torch.from_numpy(array) for name, array in sorted(compiled.get_state().items())},
            {name: getattr(model, name) for name in ("calls", "history", "total")},
        )
        assert_matches(compiled(VALID.to(device), ours).cpu(), model(VALID, seen))
    assert ours.item() == seen.item()


@both_backends
def test_a_check_that_no_kernel_takes_in_stays_in_the_graph(backend):
    def forward(x, places):
        return F.nll_loss(x, places)

    good = [X.T[:3].contiguous(), VALID]
    compiled = compile_function(forward, good, backend)
    assert operators(compiled)["launch"] == 1
    assert fails(compiled, backend, [good[0], VALID + 2], "nll_loss").isnan().all()
    check(compiled, forward, good, backend)


def test_indices_that_are_always_valid_keep_the_plain_graph():
    order = torch.tensor([3, -1, 0])

    def forward(x, places):
        top = x.gather(1, x.topk(2).indices)
        reverse = x[x.shape[0] - 1 - torch.arange(x.shape[0])]
        return (
            top,
            reverse,
            x[:, order],
            F.embedding(places.clamp(0, ROWS - 1), X),
            X[places % ROWS],
            X[(places > 0) * 4],
        )

    compiled = compile_function(forward, [X, VALID], dynamic_shapes=({0: torch.export.Dim("n", max=9)}, None))
    assert not compiled.bundle.manifest.kernels
    check(compiled, forward, [X[:2], VALID * 9 - 7])


@pytest.fixture(scope="module")
def plain_host():
    """A bare embedding in a session that knows nothing of the fault word, with its bundle and its library."""
    onnxruntime = pytest.importorskip("onnxruntime")
    bundle = kl.compile(torch.nn.Embedding.from_pretrained(X), (VALID,), backends=["reference"]).bundle
    library = bundle.file(bundle.manifest.backends["reference"].libraries[0])
    attach_driver(library, bundle)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(bundle.path))
    options.register_custom_ops_library(str(library))
    session = onnxruntime.InferenceSession(graph_for_cpu(bundle.file(GRAPH)), options, ["CPUExecutionProvider"])

    def run(tokens):
        return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: tokens.numpy()})[0])

    return run, bundle, library


def test_a_plain_host_gets_the_error_in_the_same_run(plain_host):
    run, _, _ = plain_host
    with pytest.raises(Exception, match=r"value -7, .*index_checks\[0\]"):
        run(torch.tensor([0, -7, 1]))
    assert torch.equal(run(VALID), X[VALID])


def test_a_word_serves_one_thread_while_it_is_named(plain_host):
    run, bundle, library = plain_host
    with contextlib.closing(IndexFaults.of(bundle.manifest, library, None)) as faults:
        with faults.reporting():
            with ThreadPoolExecutor(1) as other, pytest.raises(Exception, match="value 5, "):
                other.submit(run, VALID + 2).result()
            assert faults.word.value == 0
            run(VALID + 3)
        with pytest.raises(kl.RunError, match="index 6 "):
            faults.raise_pending()
        run(VALID)
        faults.raise_pending()


@both_backends
def test_a_class_past_those_of_one_hot(backend):
    compiled = compile_function(lambda classes: F.one_hot(classes, 4), [VALID], backend)
    check(compiled, lambda classes: F.one_hot(classes, 4), [VALID], backend)
    result = fails(compiled, backend, [torch.tensor([3, 4, 1])], "index 4 is out of range")
    assert result.tolist() == [[0, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]]


@both_backends
def test_reducing_scatters_skip_the_index(backend):
    def forward(x, places):
        return [x.scatter_reduce(0, columns(places), x[: len(places)] + 1, how) for how in ("amax", "prod")]

    compiled = compile_function(forward, [X, VALID], backend)
    results = fails(compiled, backend, [X, torch.tensor([3, 0, ROWS])], "out of range for scatter_reduce")
    assert_matches([result.cpu() for result in results], forward(X, VALID[:2]))


def test_a_plain_scatter_draws_no_warning_from_the_onnx_libraries(caplog):
    compile_function(lambda x, i: x.index_put((i, i), x[0, :3]), [X, VALID], "reference", optimize=False)
    assert not [record for record in caplog.records if record.name.startswith("onnx")]
