"""MODULE BUNDLE: drives the executor against stand-ins for a runtime, an engine and a context.

The stand-ins have only the attributes that the real bindings' classes have, and take only as many
arguments as their signatures allow. The bundle maps x[n] to y[n], and its first profile ends below 1000.
"""

import importlib
import re
import sys
from pathlib import Path

from kl_core import Bundle, Gpu, RunError, cache_dir
from kl_trt import _executor
from kl_trt._engine import parts as engine_parts
from kl_trt._runtime import log_of

trt = importlib.import_module(sys.argv[1])
built, contexts, freed, failing = [], [], [], set()


class Strict:
    def __getattribute__(self, name):
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        real, found = getattr(type(self)._real, name), object.__getattribute__(self, name)
        assert callable(found) == callable(real), name
        if not callable(found):
            return found

        def checked(*arguments):
            signatures = re.findall(rf"{name}\((self:.*)\) ->", real.__doc__)
            counts = [(len(re.findall(r"\w+: ", text)) - 1, text.count(" = ")) for text in signatures]
            assert any(total - optional <= len(arguments) <= total for total, optional in counts), real.__doc__
            if name in failing:
                log_of(trt).logger.log(trt.ILogger.Severity.ERROR, f"why {name} failed")
                return None
            return found(*arguments)

        return checked

    def __setattr__(self, name, value):
        assert name.startswith("_") or getattr(type(self)._real, name).fset is not None
        object.__setattr__(self, name, value)


class Context(Strict):
    _real, active_optimization_profile = trt.IExecutionContext, 0

    def __init__(self):
        self._addresses, self._runs = {}, []
        contexts.append(self)

    def set_device_memory(self, address, size):
        self.__dict__["device_memory"] = address

    def set_input_shape(self, name, shape):
        self._shape = trt.Dims(shape)
        return True

    def get_tensor_shape(self, name):
        return trt.Dims([7]) if "the shape" in failing else self._shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        self._runs.append((tuple(self._shape), dict(self._addresses), self.__dict__["device_memory"], stream))
        return True


class Engine(Strict):
    _real, num_io_tensors, device_memory_size, device_memory_size_v2 = trt.ICudaEngine, 2, 4096, 4096

    def get_tensor_name(self, index):
        return "xy"[index]

    def get_tensor_dtype(self, name):
        return trt.float32

    def get_tensor_location(self, name):
        return trt.TensorLocation.DEVICE

    def create_execution_context(self, strategy):
        assert strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return Context()

    def create_execution_context_without_device_memory(self):
        return Context()


class Runtime(Strict):
    _real = trt.Runtime

    def __init__(self, logger):
        assert isinstance(logger, trt.ILogger)

    def deserialize_cuda_engine(self, data):
        return Engine() if data == b"engine" else None


class Driver:
    cuMemFree = staticmethod(freed.append)


def build_engine(trt, gpu, source, profile):
    built.append(profile.high["n"])
    return b"engine"


def failure_of(name, action):
    failing.add(name)
    try:
        action()
    except RunError as error:
        return str(error)
    finally:
        failing.clear()
    raise AssertionError(f"a failure of {name} went unnoticed")


def main(path):
    sys.modules["tensorrt"], trt.Runtime, engine_parts.build_engine = trt, Runtime, build_engine
    blocks = iter(range(1 << 20, 1 << 30, 1 << 20))
    _executor.cuda_call, _executor.cuda_driver = lambda name, size: next(blocks), Driver
    bundle, gpu = Bundle.open(Path(path)), Gpu(0, "Some GPU", "sm_90", 13000)

    executor = _executor.EngineExecutor(bundle, gpu, 7)
    steps = {size: executor.prepare([(size,), (size,)]) for size in (5, 3, 1000, 900)}
    for size, step in steps.items():
        step.enqueue([256 * size, 512 * size])
    memories = (1 << 20, 1 << 20, 2 << 20, 2 << 20)
    expected = [[((n,), {"x": 256 * n, "y": 512 * n}, memory, 7)] for n, memory in zip(steps, memories, strict=True)]
    assert [context._runs for context in contexts] == expected
    assert len(built) == 2
    assert built[0] < 900
    assert built[1] == 1024

    for size, memory in ((4, 1 << 20), (950, 2 << 20)):
        steps[3].reshape([(size,), (size,)])
        steps[3].enqueue([256, 512])
        assert contexts[1 if size == 4 else 4]._runs[-1] == ((size,), {"x": 256, "y": 512}, memory, 7)

    for name in ("set_tensor_address", "execute_async_v3"):
        assert f"why {name} failed" in failure_of(name, lambda: steps[5].enqueue([256, 512]))
    assert "why set_input_shape failed" in failure_of("set_input_shape", lambda: executor.prepare([(4,), (4,)]))
    assert "the shape (4) (it has (7,))" in failure_of("the shape", lambda: executor.prepare([(4,), (4,)]))
    executor.close()
    assert sorted(freed) == [1 << 20, 2 << 20]

    _executor.EngineExecutor(bundle, gpu, 7)
    assert len(built) == 2, "a cached engine was built again"
    _executor.EngineExecutor(bundle, Gpu(0, "Another GPU", "sm_90", 13000), 7)
    assert len(built) == 3, "an engine served another GPU"
    for file in cache_dir().rglob("*.cached"):
        file.write_bytes(b"x" + file.read_bytes()[1:-1])
    _executor.EngineExecutor(bundle, gpu, 7)
    assert len(built) == 4, "a damaged engine was used"
    print("passed")


if __name__ == "__main__":
    main(sys.argv[2])
