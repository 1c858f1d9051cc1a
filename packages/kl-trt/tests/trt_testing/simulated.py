"""Runs a bundle through the real executor and plugins, with no GPU and no TensorRT.

An engine is its graph on ONNX's reference implementation, with the plugins in `Host`, on the reference driver.
"""

import contextlib
import ctypes
import functools
import math
import shutil
import subprocess
import tempfile
import types
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

from kernel_lens._reference.driver import attach_driver
from kl_codegen import find_compiler
from kl_core import DTYPES, Gpu, HostRunner, IndexFaults, LoadedModel, cache_dir
from kl_core._run import gpu_weights
from kl_trt import _executor
from kl_trt._api import APIS
from kl_trt._engine import parts
from kl_trt._engine.plugins import PluginLibrary
from trt_testing.graphs import NAMES, evaluate
from trt_testing.plugin_host import Host

GPU = Gpu(0, "Simulated", "sm_90", 13000)


@functools.cache
def load_cublas():
    """The reference driver claims to be CUDA 99, so a plugin takes the stand-in before any real cuBLAS."""
    with tempfile.TemporaryDirectory() as folder:
        file, source = Path(folder) / "libcublasLt.so.99", Path(__file__).with_name("cublas_on_host.cpp")
        options = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{file.name}"]
        subprocess.run([*find_compiler(), *options, source, "-o", file], check=True)
        return ctypes.CDLL(str(file))


def on_reference_driver(library, bundle):
    """The driver and a copy of the library, since a driver is swapped for good."""
    copy = cache_dir() / f"simulated_{library.name}"
    if not copy.exists():
        shutil.copy(library, copy)
    return attach_driver(copy, bundle), copy


class Engine:
    device_memory_size = 0

    def __init__(self, source, api, bundle):
        self.model = onnx.load(source.graph, load_external_data=False)
        onnx.load_external_data_for_model(self.model, str(source.root))
        self.tensors = {one.name: one.type.tensor_type for one in (*self.model.graph.input, *self.model.graph.output)}
        self.num_io_tensors, self.signature = len(self.tensors), bundle.manifest.signature
        self.driver, library = on_reference_driver(source.library, bundle) if source.library else (None, None)
        self.host = library and Host(library, api)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_dtype(self, name):
        return types.SimpleNamespace(name=_executor._TYPE_NAMES[NAMES[self.tensors[name].elem_type]])

    def get_tensor_location(self, name):
        return types.SimpleNamespace(name="DEVICE")

    def create_execution_context_without_device_memory(self):
        return Context(self)


class Context:
    active_optimization_profile = 0

    def __init__(self, engine):
        self._engine, self._addresses = engine, {}
        self._shapes = {name: tuple(dim.dim_value for dim in one.shape.dim) for name, one in engine.tensors.items()}

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        return len(shape) == len(self._engine.tensors[name].shape.dim)

    def get_tensor_shape(self, name):
        sizes = {
            dim.dim_param: size
            for value in self._engine.model.graph.input
            for dim, size in zip(value.type.tensor_type.shape.dim, self._shapes[value.name], strict=True)
            if dim.dim_param.isidentifier()
        }
        dims = self._engine.tensors[name].shape.dim
        self._shapes[name] = tuple(eval(dim.dim_param, sizes) if dim.dim_param else dim.dim_value for dim in dims)
        return self._shapes[name]

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % 256 == 0

    def _array(self, name):
        dtype, shape = DTYPES[NAMES[self._engine.tensors[name].elem_type]], self._shapes[name]
        memory = (ctypes.c_char * (dtype.itemsize * math.prod(shape))).from_address(self._addresses[name])
        return np.frombuffer(memory, dtype.numpy()).reshape(shape)

    def execute_async_v3(self, stream):
        engine, graph = self._engine, self._engine.model.graph
        try:
            results = evaluate(engine.model, [self._array(value.name) for value in graph.input], engine.host)
        finally:
            if engine.driver:
                engine.driver.raise_pending()
        for value, result in zip(graph.output, [np.array(result) for result in results], strict=True):
            target = self._array(value.name)
            assert (result.shape, result.dtype) == (target.shape, target.dtype), value.name
            target[...] = result
        return True


class Simulation:
    """A backend. `memory` has what its executors allocated and have not freed, by address."""

    name, schema_version, automatic = "tensorrt", 2, False

    def __init__(self, api):
        self.api, self.memory, self.sources, self.executors = api, {}, [], []

    def check(self):
        return []

    def load(self, bundle):
        self._bundle, own = bundle, parts.Parts.of(bundle, APIS[self.api]).own is not None
        self.executors.append(_executor.EngineExecutor(bundle, GPU, 0, in_memory_order=own))
        return HostRunner(bundle, self.executors[-1], in_memory_order=own)

    def cuda_call(self, name, *arguments):
        if name == "cuMemAlloc":
            block = np.empty(arguments[0] + 256, np.uint8)
            self.memory[address := block.ctypes.data + -block.ctypes.data % 256] = block
            return address
        if name == "cuMemcpyHtoDAsync":
            ctypes.memmove(*arguments[:3])

    def patches(self, folder):
        def build_engine(trt, gpu, source, profile):
            self.sources.append(source)
            return b"%d" % (len(self.sources) - 1)

        def load_plugins(trt, library, namespace):
            return PluginLibrary(library and on_reference_driver(library, self._bundle)[1])

        trt = types.ModuleType("tensorrt")
        trt.__version__, trt.ILogger = "0", type("ILogger", (), {"Severity": types.SimpleNamespace(ERROR=1, WARNING=2)})
        trt.Runtime = lambda logger: types.SimpleNamespace(
            deserialize_cuda_engine=lambda data: Engine(self.sources[int(data)], self.api, self._bundle)
        )
        if self.api == "v3":
            trt.IPluginV3 = None
        driver = types.SimpleNamespace(cuMemFree=self.memory.pop)
        yield mock.patch.object(_executor, "import_runtime", lambda: trt)
        yield mock.patch.object(_executor.IndexFaults, "of", lambda m, library, _: IndexFaults(m, library, None))
        yield mock.patch.multiple(
            parts, build_engine=build_engine, load_plugins=load_plugins, cache_folder=lambda *_: folder
        )
        for module in (_executor, gpu_weights):
            yield mock.patch.multiple(module, cuda_call=self.cuda_call, cuda_driver=lambda: driver)


@contextlib.contextmanager
def simulated(bundle, api):
    """The loaded model, and its backend."""
    backend = Simulation(api)
    with contextlib.ExitStack() as stack:
        load_cublas()
        for patch in backend.patches(Path(stack.enter_context(tempfile.TemporaryDirectory()))):
            stack.enter_context(patch)
        yield stack.enter_context(LoadedModel(bundle, backend)), backend
    assert not backend.memory, "an executor kept memory"
