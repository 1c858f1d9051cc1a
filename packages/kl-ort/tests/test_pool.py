"""The plugin's allocator under ONNX Runtime's CPU provider, with host memory behind it."""

import mmap

import numpy as np
import pytest
from onnx import TensorProto, helper

import kl_ort
from kl_core import RunError
from kl_ort._pool import Pool
from kl_ort._runtime import import_runtime, runtime_version

LIMIT = 64 << 20

pytestmark = pytest.mark.skipif(runtime_version() < (1, 23), reason="ONNX Runtime takes the pool from 1.23 on")


class HostMemory:
    def __init__(self):
        self.bytes = np.frombuffer(mmap.mmap(-1, LIMIT), np.uint8)
        self.address, self.size = self.bytes.ctypes.data, 0

    def grow(self, size):
        if size > LIMIT:
            raise RunError("The host is out of memory.", "Use smaller inputs.")
        self.size = size

    def shrink(self, size):
        self.size = size

    def close(self):
        self.size = 0


@pytest.fixture
def pooled(tmp_path, monkeypatch):
    """Runs `sum(concat(-x, |x|, -x))`, whose tensors inside take six times the memory of `x`."""
    monkeypatch.setattr("kl_ort._pool.cuda_call", lambda name, stream: None)  # The CPU has no stream to wait for.
    nodes = [
        helper.make_node("Neg", ["x"], ["a"]),
        helper.make_node("Abs", ["x"], ["b"]),
        helper.make_node("Neg", ["b"], ["c"]),
        helper.make_node("Concat", ["a", "b", "c"], ["d"], axis=0),
        helper.make_node("ReduceSum", ["d"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.INT32, [size]) for name, size in (("x", "n"), ("y", 1)))
    graph = helper.make_graph(nodes, "sums", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    runtime, library, memory = import_runtime(), kl_ort.build_plugin([], tmp_path), HostMemory()
    options = runtime.SessionOptions()
    options.enable_mem_pattern = options.enable_mem_reuse = False
    options.register_custom_ops_library(str(library))
    options.add_session_config_entry("session.use_env_allocators", "1")
    pool = Pool(library, memory, "Cpu", 0)
    with pool.offered() as accepted:
        assert accepted
        session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(count):
        given, result, binding = np.ones(count, np.int32), np.empty(1, np.int32), session.io_binding()
        binding.bind_input("x", "cpu", 0, np.int32, [count], given.ctypes.data)
        binding.bind_output("y", "cpu", 0, np.int32, [1], result.ctypes.data)
        try:
            session.run_with_iobinding(binding)
        finally:
            pool.end_run(0)
        return int(result[0])

    yield run, memory, pool
    pool.close()


def test_growing_shapes_take_what_the_largest_takes(pooled):
    run, memory, pool = pooled
    for count in range(1 << 10, (1 << 18) + 1, 1 << 10):
        assert run(count) == -count
    assert 6 << 20 <= memory.size <= (6 << 20) + 4096 and memory.bytes.any() and pool.moves == 0


def test_a_run_that_finds_no_memory_fails_and_gives_back_what_it_took(pooled):
    run, memory, _ = pooled
    run(1000)
    before = memory.size
    with pytest.raises(RunError, match="out of memory"):
        run(LIMIT // 16)
    assert memory.size == before and run(2000) == -2000
