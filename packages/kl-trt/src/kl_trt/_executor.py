"""TensorRT execution contexts that run on memory that they do not own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kl_core import (
    BackendError,
    Bundle,
    Gpu,
    GpuWeights,
    IndexFaults,
    RunError,
    Shape,
    Shared,
    TensorInfo,
    TensorRtExport,
    cuda_call,
    cuda_driver,
    format_shape,
    shape_at,
)
from kl_trt._engine.builder import shape_range
from kl_trt._engine.parts import BACKEND, Engines
from kl_trt._runtime import api_of, import_runtime, log_of
from kl_trt._shapes.forms import WORD_BYTES, engine_signature
from kl_trt._shapes.profile import EngineProfile, known_tensors, profile_around

_TYPE_NAMES = {
    "float32": "FLOAT",
    "float16": "HALF",
    "bfloat16": "BF16",
    "float8_e4m3fn": "FP8",
    "bool": "BOOL",
    "int8": "INT8",
    "uint8": "UINT8",
    "int32": "INT32",
    "int64": "INT64",
}
_DEBUG = "Set KERNEL_LENS_DEBUG=1 to see each launch, and call set_verbose() for TensorRT's warnings."


@dataclass(frozen=True)
class _Loaded:
    """An engine and the working memory that its contexts share.

    `tensors` are those that the engine binds, by their positions among a step's addresses. `stand_ins` has the
    memory that it gets in the place of those that the host holds.
    """

    profile: EngineProfile
    engine: Any
    memory: int
    memory_bytes: int
    tensors: dict[int, TensorInfo]
    stand_ins: dict[int, int]


class EngineExecutor:
    """An executor that runs TensorRT engines on `gpu` and its `stream`.

    Sizes that no engine so far covers get an engine of their own.
    `in_memory_order` is as for `CudaRunner`. It needs a bundle that has the runner's `own` graphs: see `Parts`.
    """

    alignment = 256
    aliases: bool
    not_capturable: str | None = None

    def __init__(self, bundle: Bundle, gpu: Gpu, stream: int, *, in_memory_order: bool = False) -> None:
        self.trt = import_runtime()
        self.stream = stream
        self.manifest = bundle.manifest
        self.log = log_of(self.trt)
        self.signature = self.manifest.signature.in_memory_order() if in_memory_order else self.manifest.signature
        # Without this setting, a bundle's engines take each tensor as the signature has it.
        has_forms = TensorRtExport.SCALAR_RANK in bundle.built(BACKEND).settings
        self._engines = Engines(self.trt, bundle, gpu, own=in_memory_order)
        self.writes = self._engines.bindings.held
        self.edges = engine_signature(self.signature, api_of(self.trt), self.writes) if has_forms else self.signature
        self.plugins = self._engines.plugins
        self.aliases = self._engines.bindings.aliases
        self._loaded: list[_Loaded] = []
        with contextlib.ExitStack() as held:
            held.callback(self._unload)
            self._load(self._engines.parts.profile)
            shared = bundle.shared or Shared()
            key = (GpuWeights, gpu.ordinal)
            self.gpu_weights = shared.acquire(key, GpuWeights)
            held.callback(shared.release, key)
            self.weights = self.gpu_weights.upload(bundle, self._engines.bindings.weights, stream)
            self.faults = IndexFaults.of(self.manifest, self.plugins.path, gpu)
            if self.faults is not None:
                held.callback(self.faults.close)
            self._held = held.pop_all()

    def prepare(self, shapes: Sequence[Shape]) -> _Step:
        return _Step(self, shapes)

    def sizes_of(self, shapes: Sequence[Shape]) -> dict[str, int]:
        return {source.symbol: source.read(shapes) for source in self.signature.sources}

    def engine_for(self, sizes: dict[str, int]) -> _Loaded:
        loaded = next((loaded for loaded in self._loaded if loaded.profile.covers(sizes)), None)
        if loaded is None:
            loaded = self._load(profile_around(self.signature.domain, sizes, known_tensors(self.manifest)))
        return loaded

    def close(self) -> None:
        self._held.close()

    def _unload(self) -> None:
        while self._loaded:
            cuda_driver().cuMemFree(self._loaded.pop().memory)

    def _load(self, profile: EngineProfile) -> _Loaded:
        engine = self._engines.get(profile)
        tensors = self._bound_tensors(engine)
        size = engine.device_memory_size_v2 if hasattr(engine, "device_memory_size_v2") else engine.device_memory_size
        size = max(size, self.alignment)
        offsets, end = self._place_stand_ins(profile, size)
        memory = int(cuda_call("cuMemAlloc", end))
        stand_ins = {at: memory + offset for at, offset in offsets.items()}
        self._loaded.append(_Loaded(profile, engine, memory, size, tensors, stand_ins))
        return self._loaded[-1]

    def _place_stand_ins(self, profile: EngineProfile, end: int) -> tuple[dict[int, int], int]:
        """The offset of each stand-in, by its position, after `end` bytes of other memory. Also gives the new end."""
        inputs = self.edges.graph_inputs
        offsets = {}
        for at, update in enumerate(self.edges.updates, len(inputs) + len(self.edges.results)):
            for position in (update.target, at) if update.target in self.writes else ():
                *_, largest = shape_range(inputs[update.target], profile)
                offsets[position] = end + -end % self.alignment
                end = offsets[position] + WORD_BYTES * max(math.prod(largest), 1)
        return offsets, end

    def _bound_tensors(self, engine: Any) -> dict[int, TensorInfo]:
        """The tensors that `engine` binds, by position, checked against the signature. It may lack an input."""
        signature = self.edges
        names = {engine.get_tensor_name(index) for index in range(engine.num_io_tensors)}
        tensors = {}
        for at, tensor in enumerate((*signature.graph_inputs, *signature.graph_outputs)):
            if tensor.name not in names and at < len(signature.graph_inputs):
                continue
            found = "missing"
            expected = f"{_TYPE_NAMES[tensor.dtype]} in DEVICE memory"
            if tensor.name in names:
                dtype = engine.get_tensor_dtype(tensor.name)
                place = engine.get_tensor_location(tensor.name)
                found = f"{dtype.name} in {place.name} memory"
            if found != expected:
                raise BackendError(
                    f"In the TensorRT engine of {self.manifest.name!r}, {tensor.label!r} is {found}, not {expected}.",
                    'Give it another dtype, or use the backend "onnx".',
                )
            tensors[at] = tensor
        return tensors


class _Step:
    """Runs an engine at one set of shapes. It has its own context, since a captured run refers to a context's state."""

    _loaded: _Loaded

    def __init__(self, executor: EngineExecutor, shapes: Sequence[Shape]) -> None:
        self._executor = executor
        self._context: Any = None
        self.reshape(shapes)

    def reshape(self, shapes: Sequence[Shape]) -> None:
        executor = self._executor
        sizes = self._executor.sizes_of(shapes)
        loaded = executor.engine_for(sizes)
        self._mark = executor.log.mark()
        if self._context is None or loaded is not self._loaded:
            self._context = None
            self._loaded = loaded
            self._context = self._create_context()
        context = self._context
        inputs = executor.edges.graph_inputs
        input_count = len(inputs)
        self._writes = sum(count for at, count in executor.writes.items() if all(shape_at(inputs[at].shape, sizes)))
        for at, tensor in loaded.tensors.items():
            shape = shape_at(tensor.shape, sizes)
            if at >= input_count:
                found = context.get_tensor_shape(tensor.name)
                if _dims(found) != shape:
                    raise self._failure(f"give {tensor.label!r} the shape {format_shape(shape)} (it has {found})")
            elif any(dim.symbols for dim in tensor.shape) and not context.set_input_shape(tensor.name, shape):
                raise self._failure(f"take the shape {format_shape(shape)} for {tensor.label!r}")

    def _create_context(self) -> Any:
        trt = self._executor.trt
        loaded = self._loaded
        engine = loaded.engine
        if hasattr(trt, "ExecutionContextAllocationStrategy"):
            context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        else:
            context = engine.create_execution_context_without_device_memory()
        if context is None:
            raise self._failure("create an execution context")
        if context.active_optimization_profile and not context.set_optimization_profile_async(0, self._executor.stream):
            raise self._failure("select the engine's profile")
        if hasattr(context, "set_device_memory"):
            context.set_device_memory(loaded.memory, loaded.memory_bytes)
        else:
            context.device_memory = loaded.memory
        for name, address in self._executor.weights.items():
            if not context.set_tensor_address(name, address):
                raise self._failure(f"bind the weight {name!r}")
        return context

    def _failure(self, action: str, reason: str = "") -> RunError:
        executor = self._executor
        details = f"{reason or executor.plugins.take_failure()}{executor.log.since(self._mark)}"
        return RunError(f"TensorRT could not {action} in {executor.manifest.name!r}.{details}", _DEBUG)

    def enqueue(self, addresses: Sequence[int]) -> None:
        executor = self._executor
        context = self._context
        self._mark = executor.log.mark()
        for at, tensor in self._loaded.tensors.items():
            # TensorRT takes no null address, even for an empty tensor.
            address = self._loaded.stand_ins.get(at) or addresses[at] or self._loaded.memory
            if not context.set_tensor_address(tensor.name, address):
                raise self._failure(f"bind {tensor.label!r}")
        with executor.plugins.holding(addresses if executor.writes else ()) as writes:
            queued = context.execute_async_v3(executor.stream)
        if (reason := executor.plugins.take_failure()) or not queued:
            raise self._failure("queue a run", reason)
        if writes.value != self._writes:
            raise self._failure(f"make each update once (it queued {writes.value} of {self._writes} writes)")

    def close(self) -> None:
        self._context = None


def _dims(dims: Any) -> Shape | None:
    try:
        return tuple(dims[axis] for axis in range(len(dims)))
    except ValueError:  # A failed query gives a negative length.
        return None
