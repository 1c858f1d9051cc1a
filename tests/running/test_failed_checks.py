"""A bad index or a failed assertion is an error in the call that passed it, and in no other."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import Dim

import kernel_lens as kl
from comparing import Function
from kl_core import GRAPH, IndexFaults
from support import ON_GPU, both_backends, device_of

ON_TENSORRT = pytest.param("tensorrt", marks=pytest.mark.gpu)
gpu_backends = pytest.mark.parametrize("backend", [ON_GPU, ON_TENSORRT])


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.tensor([10.0, 20.0, 30.0]))

    def forward(self, index):
        return self.table[index]

    def branching(self, index):
        return self.table[index] * 2 if index.shape[0] > 2 else self.table[index].flip(0)

    def staged(self, index):
        return self.table[index[index >= 0]]


@pytest.fixture(scope="module")
def lookups():
    made = {}

    def get(backend):
        if backend == "tensorrt":
            pytest.importorskip("tensorrt")
        if backend not in made:
            example = (torch.tensor([0, 1], device=device_of(backend), dtype=torch.int32),)
            method = kl.Method(example, dynamic_shapes=({0: Dim("n", min=2, max=8)},))
            names = ["forward"] if backend == "tensorrt" else ["forward", "branching", "staged"]
            module = Lookup().to(device_of(backend))
            made[backend] = kl.compile(module, methods=dict.fromkeys(names, method), backends=[backend]), module
        return kl.load(made[backend][0].path), made[backend][1]

    return get


def indices(values, backend="onnx"):
    return torch.tensor(values, device=device_of(backend), dtype=torch.int32)


@pytest.mark.parametrize("backend", ["reference", ON_GPU, ON_TENSORRT])
def test_each_call_of_each_graph_raises_its_own_fault(lookups, backend):
    model, module = lookups(backend)
    turns = range(3, 4 if backend == "reference" else 12)  # Plain, captured, replayed and patched.
    kept = []
    for index, name, padding in itertools.product(turns, model.methods, ([1], [1, 2, 0])):
        kept += [bad := indices([*padding, index], backend), good := indices([*padding, 0], backend)]
        with pytest.raises(kl.RunError, match=f"index {index} is out of range"):
            model.methods[name](bad)
        for other, method in model.methods.items():
            assert torch.equal(method(good), getattr(module, other)(good))
    assert getattr(model.runner(), "why_not_replayed", None) is None


@both_backends
def test_threads_get_only_their_own_faults(lookups, backend):
    model, _ = lookups(backend)

    def serve(index):
        stream = None if backend == "reference" else torch.cuda.Stream()
        with torch.cuda.stream(stream):
            try:
                return model(indices([0, index], backend)).tolist()
            except kl.RunError as error:
                return error.cause

    wanted = [turn if turn % 3 == 0 else 1 for turn in range(3, 12 if backend == "reference" else 600)]
    with ThreadPoolExecutor(4) as pool:
        for index, answer in zip(wanted, pool.map(serve, wanted), strict=True):
            assert answer == [10, 20] if index == 1 else f"index {index} is" in answer


@gpu_backends
def test_a_bound_call_keeps_its_fault_until_it_is_asked(lookups, backend, caplog):
    caplog.set_level("INFO", "kernel_lens")
    model, _ = lookups(backend)
    index = indices([0, 1])
    bound, other = model.bind((index,)), model.bind((indices([2, 2]),))
    for bad in range(3, 12):
        index[1] = bad
        bound()
        index[1] = 1
        assert bound().tolist() == model(index.clone()).tolist() == [10, 20] and other().tolist() == [30, 30]
        other.check()
        with pytest.raises(kl.RunError, match=f"index {bad} is"):
            bound.check()
        bound.check()
    assert "same addresses as before" not in caplog.text


@gpu_backends
@pytest.mark.parametrize("is_bound", [False, True])
def test_a_fault_in_the_callers_own_graph_is_kept_for_that_caller(lookups, backend, is_bound):
    model, _ = lookups(backend)
    index, graph = indices([0, 1]), torch.cuda.CUDAGraph()
    bound = model.bind((index,))
    call, ask = (bound, bound.check) if is_bound else (lambda: model(index), model.check_captured)
    call()
    with torch.cuda.graph(graph):
        result = call()
    index[1] = 7
    graph.replay()
    torch.cuda.synchronize()
    assert model(indices([2, 0])).tolist() == [30, 10]
    with pytest.raises(kl.RunError, match="index 7 is"):
        ask()
    index[1] = 2
    graph.replay()
    ask()
    assert result.tolist() == [10, 30]


@pytest.mark.gpu
def test_a_call_returns_before_the_work_after_its_check_is_done():
    def forward(table, index):
        rows = table[index]
        for _ in range(8):
            rows = rows @ table
        return rows

    table, index = torch.eye(8192, device="cuda"), torch.arange(8192, device="cuda")
    model = kl.compile(Function(forward), (table, index), backends=["onnx"], validate=False)
    model(table, index)
    with model.runner().plainly():
        torch.cuda.synchronize()
        model(table, index)
        assert not torch.cuda.current_stream().query()
    model.warm_up([(table, index)])
    result = model(table, index)
    assert not torch.cuda.current_stream().query() and torch.equal(result, table)


@both_backends
def test_a_failed_assertion_raises_in_its_own_call(backend):
    def forward(x):
        torch._assert_async((x >= 0).all())
        return x + 1

    good = torch.ones(4, device=device_of(backend))
    model = kl.compile(Function(forward), (good,), backends=[backend])
    for _ in range(4):
        with pytest.raises(kl.RunError):
            model(-good)
        assert torch.equal(model(good), good + 1)


@pytest.mark.gpu
def test_a_plugin_that_records_no_event_is_waited_for(lookups, monkeypatch):
    """As in a bundle of format 2."""
    monkeypatch.setattr(IndexFaults, "records_events", False)
    model, _ = lookups("onnx")
    with model.runner().plainly():
        for bad in range(3, 9):
            torch.cuda._sleep(10_000_000)
            with pytest.raises(kl.RunError, match=f"index {bad} is"):
                model(indices([0, bad]))


@pytest.mark.gpu
@pytest.mark.parametrize("replays", [False, True])
def test_a_host_that_names_no_word(replays):
    import onnxruntime

    bundle = kl.compile(Lookup().cuda(), (indices([0, 1]),), backends=["onnx"]).bundle
    library = str(bundle.file(bundle.built("onnx").libraries[0]))
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(library)
    provider = ("CUDAExecutionProvider", {"enable_cuda_graph": str(int(replays))})
    session = onnxruntime.InferenceSession(str(bundle.file(GRAPH)), options, [provider], enable_fallback=False)
    index, result, binding = indices([0, 1]), torch.empty(2, device="cuda"), session.io_binding()
    binding.bind_input(session.get_inputs()[0].name, "cuda", 0, 6, (2,), index.data_ptr())
    binding.bind_output(session.get_outputs()[0].name, "cuda", 0, 1, (2,), result.data_ptr())
    take_fault = ctypes.CDLL(library).kl_take_fault
    take_fault.restype = ctypes.c_int64

    def run(value):
        index[1] = value
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)

    for bad in range(3, 8):
        run(1)
        assert result.tolist() == [10, 20] and take_fault() == 0
        if replays:
            run(bad)
            assert take_fault() == bad << 16 | 1
        else:
            with pytest.raises(Exception, match=rf"value {bad}, .*index_checks\[0\]"):
                run(bad)
