"""ONNX Runtime sessions that run on memory that they do not own."""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from kl_core import (
    DTYPES,
    FREE_MEMORY,
    GRAPH,
    BackendError,
    Bundle,
    Gpu,
    GpuWeights,
    GrowingMemory,
    IndexFaults,
    RunError,
    Shape,
    Shared,
    call_with_its_callbacks,
    cuda_call,
    is_out_of_memory,
    logger,
)
from kl_ort._gpu_code import OTHER_BUILD
from kl_ort._graph_needs import cudnn_options, may_convolve, may_use_cublas, unread_inputs
from kl_ort._pool import Pool, has_pool
from kl_ort._runner_graph import RUNNER_GRAPH, WeightInput, weight_inputs
from kl_ort._runtime import forget_last_error, import_runtime
from kl_ort._weights import initializers
from kl_ort._workspace import Workspace, finder_of

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"

DISABLED_OPTIMIZERS = (
    # Folding turns fills into stored tensors.
    "ConstantFolding",
    # A fused bias makes Gemm keep a buffer that it later replaces.
    "MatMulAddFusion",
    "GemmSumFusion",
    # A fused factor or padding of 0 is skipped, and so hides a NaN or an infinity.
    "MatMulScaleFusion",
    "Pad_Fusion",
    # A slice that is made from a gather computes its ends on the GPU, and then waits for them on the host.
    "GatherToSliceFusion",
)
"""The optimisers of ONNX Runtime that a session must switch off to run a bundle's graph."""

# The graph computes its dynamic sizes with these, and ONNX Runtime rightly keeps that on the CPU.
_SIZE_ARITHMETIC = frozenset(
    {"Add", "Concat", "Div", "Gather", "Max", "Min", "Mod", "Mul", "Reshape", "Slice", "Squeeze", "Sub", "Unsqueeze"}
)
_MAX_SESSIONS = 16
_RUNS_BETWEEN_WAITS = 1024
_Held = TypeVar("_Held", Pool, GpuWeights, Workspace)


@dataclass
class _Session:
    """A session of ONNX Runtime, with its count of runs and each thread's cuBLAS handle."""

    runtime_session: Any
    runs: int = 0
    cublas: threading.local = field(default_factory=threading.local)


class SessionExecutor:
    """An executor that runs a graph in ONNX Runtime: on `gpu` and its `stream`, or with no `gpu` on the CPU.

    `graph` replaces the bundle's own. `in_memory_order` picks the bundle's graph that takes inputs in that order.
    On a GPU, that is the `RUNNER_GRAPH` if the bundle has one, and each step binds its `weight_inputs`.

    A convolution keeps cuDNN's plan only for its last shape. Dropping a plan unloads its kernels, which a CUDA graph
    may still need. So if a graph has a convolution and dynamic shapes, each of its steps has a session of its own.
    """

    alignment = 16
    aliases = True

    def __init__(
        self,
        bundle: Bundle,
        library: Path | None,
        gpu: Gpu | None,
        stream: int = 0,
        graph: bytes | None = None,
        *,
        in_memory_order: bool = False,
    ) -> None:
        signature = bundle.manifest.signature
        self.name = bundle.manifest.name
        self.tensors = (*signature.graph_inputs, *signature.graph_outputs)
        self.input_count = len(signature.graph_inputs)
        self.device = ("cpu", 0) if gpu is None else ("cuda", gpu.ordinal)
        self.run_options = _run_options(waits=False)
        self.not_capturable: str | None = None
        self.unread: set[int] = set()
        self._bundle = bundle
        self._library = library
        self._gpu = gpu
        self._stream = stream
        file = bundle.graph_in_memory_order if in_memory_order else bundle.file(GRAPH)
        self._binds_weights = (
            gpu is not None and in_memory_order and not graph and RUNNER_GRAPH in bundle.manifest.files
        )
        if self._binds_weights:
            file = bundle.file(RUNNER_GRAPH)
        finder = b"" if gpu is None or library is None else finder_of(bundle)
        self._graph: bytes | str
        if graph:
            self._graph = graph
        elif file.parent != bundle.path or finder:
            # Given a path, ONNX Runtime looks for the weights beside it, where only the first graph has them.
            self._graph = file.read_bytes() + finder
        else:
            self._graph = str(file)
        self._shared = bundle.shared or Shared()
        self._held = contextlib.ExitStack()
        self._initializers: dict[str, Any] = {}
        self.gpu_weights = GpuWeights()
        self.weight_inputs: list[WeightInput] = []
        self.faults: IndexFaults | None = None
        self._pool: Pool | None = None
        self._workspace: Workspace | None = None
        self._sessions: list[_Session] = []
        self._steps = 0
        self._session_per_step = False
        try:
            if gpu is not None:
                self._prepare_gpu(gpu)
            self._sessions.append(self._load())
            if gpu is not None:
                self._require_gpu()
        except BaseException:
            self.close()
            raise

    @property
    def session(self) -> Any:
        return self._sessions[0].runtime_session if self._sessions else None

    @property
    def moves(self) -> int:
        return 0 if self._pool is None else self._pool.moves

    def _prepare_gpu(self, gpu: Gpu) -> None:
        record = self._bundle.built("onnx")
        library = self._library
        self.faults = IndexFaults.of(self._bundle.manifest, library, gpu)
        self.unread = unread_inputs(record)
        varies = bool(self._bundle.manifest.signature.domain.symbols)
        if varies and may_convolve(record):
            self._session_per_step = True
            self.max_steps = _MAX_SESSIONS
        if library is not None and may_use_cublas(record):
            self._workspace = self._hold(Workspace, lambda: Workspace(self._stream))
        needs_pool = varies or self._bundle.shared is not None
        if needs_pool and library is not None and has_pool(library) and GrowingMemory.is_supported(gpu):
            self._pool = self._hold(Pool, lambda: Pool(library, GrowingMemory(gpu), "Cuda", gpu.ordinal))
        with self._loading():
            self.gpu_weights = weights = self._hold(GpuWeights, GpuWeights)
            if self._binds_weights:
                self.weight_inputs = weight_inputs(weights, self._bundle, self._stream)
            bound = {weight.name for weight in self.weight_inputs}
            self._initializers = initializers(weights, import_runtime(), self._bundle, gpu, self._stream, bound)

    def _hold(self, kind: type[_Held], make: Callable[[], _Held]) -> _Held:
        """The object of this kind that the model's graphs share, held until `close`.

        They run on one stream for each GPU, and so can use the same memory.
        """
        held = self._shared.acquire((kind.__name__, self._stream), make)
        self._held.callback(self._shared.release, (kind.__name__, self._stream))
        return held

    def _load(self) -> _Session:
        self._bundle.require_in_place()  # A later session reads the graph and the weights again, by their paths.
        runtime = import_runtime()
        gpu = self._gpu
        with self._loading():
            options = _session_options(runtime, self._bundle, self._library, gpu)
            for name, value in self._initializers.items():
                options.add_initializer(name, value)
            offer = contextlib.nullcontext(False) if self._pool is None else self._pool.offered()
            with offer as accepted:
                options.add_session_config_entry("session.use_env_allocators", _switch(accepted))
                session = runtime.InferenceSession(
                    self._graph,
                    options,
                    [CPU] if gpu is None else [(CUDA, _cuda_options(self._bundle, gpu, self._stream))],
                    disabled_optimizers=list(DISABLED_OPTIMIZERS),
                    enable_fallback=False,
                )
        return _Session(session)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Turn whatever ONNX Runtime raises in this block into a `BackendError`."""
        try:
            yield
        except Exception as error:  # Its exceptions have no common base.
            remedy = (
                "If this names an operator, compile with optimize=True, upgrade onnxruntime-gpu, or use another dtype."
            )
            raise BackendError(
                f"ONNX Runtime {import_runtime().__version__} cannot load {self.name!r}: {error}",
                FREE_MEMORY if is_out_of_memory(error) else remedy,
            ) from error

    def _require_gpu(self) -> None:
        """Raise if the session has no CUDA provider. If it runs real work on the CPU, warn and forbid captures."""
        if CUDA not in self.session.get_providers():
            raise BackendError(
                "ONNX Runtime could not start its CUDA provider; its log above names the missing library.",
                "Run `pip install 'onnxruntime-gpu[cuda,cudnn]'`, then `kernel-lens doctor`.",
            )
        if not hasattr(self.session, "get_provider_graph_assignment_info"):
            return
        on_cpu = []
        for part in self.session.get_provider_graph_assignment_info():
            if part.ep_name != CPU:
                continue
            for node in part.get_nodes():
                if node.op_type not in _SIZE_ARITHMETIC:
                    on_cpu.append(f"{node.op_type} ({node.name})")
        if on_cpu:
            logger.warning(
                "%r is slower and cannot be replayed, since ONNX Runtime runs these nodes on the CPU: %s.",
                self.name,
                ", ".join(on_cpu),
            )
            self.not_capturable = f"{on_cpu[0]} runs on the CPU"

    def prepare(self, shapes: Sequence[Shape]) -> _Step:
        if self._session_per_step and self._steps == len(self._sessions):
            self._sessions.append(self._load())
        self._steps += 1
        return _Step(self, self._sessions[-1], shapes)

    def run(self, binding: Any, session: _Session | None = None) -> None:
        session = session or self._sessions[0]
        run = functools.partial(session.runtime_session.run_with_iobinding, binding, self._options_for(session))
        try:
            if self._workspace is None or self._library is None:
                run()
            else:
                self._workspace.run(run, self._library, session.cublas)
        finally:
            if self._pool is not None:
                self._pool.end_run(self._stream)

    def _options_for(self, session: _Session) -> Any:
        """The options of the session's next run.

        A run that does not wait for the GPU leaves its pinned buffers with the session, so now and then a run waits.
        """
        session.runs += 1
        if self._gpu is None or session.runs % _RUNS_BETWEEN_WAITS or cuda_call("cuStreamIsCapturing", self._stream):
            return self.run_options
        return _run_options(waits=True)

    def close(self) -> None:
        if self._gpu is not None and any(session.runs for session in self._sessions):
            # A session frees its pinned buffers in a callback, and aborts the process if that outlasts the session.
            with contextlib.suppress(RunError):  # After a kernel has faulted, no callback runs.
                call_with_its_callbacks(self._sessions.clear, self._stream, self._gpu.ordinal)
            forget_last_error()
        self._sessions.clear()
        self._initializers.clear()
        self._held.close()
        if self.faults is not None:
            self.faults.close()


def _switch(is_on: bool) -> str:
    """A boolean as ONNX Runtime's options take it."""
    return "1" if is_on else "0"


def _run_options(*, waits: bool) -> Any:
    options = import_runtime().RunOptions()
    options.log_severity_level = 4
    options.add_run_config_entry("disable_synchronize_execution_providers", _switch(not waits))
    options.add_run_config_entry("gpu_graph_id", "-1")  # Unset, each run throws and catches an error.
    return options


def _session_options(runtime: Any, bundle: Bundle, library: Path | None, gpu: Gpu | None) -> Any:
    options = runtime.SessionOptions()
    levels = runtime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_DISABLE_ALL if gpu is None else levels.ORT_ENABLE_EXTENDED
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # It would hold a second copy of the working memory for each shape.
    options.enable_mem_reuse = False  # It would keep buffers for each tensor shape. Updates stay in place.
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(bundle.path))
    if library is not None:
        options.register_custom_ops_library(str(library))
    return options


def _cuda_options(bundle: Bundle, gpu: Gpu, stream: int) -> dict[str, str]:
    options = {
        "user_compute_stream": str(stream),
        "use_tf32": _switch(bundle.manifest.tf32_switch("onnx")),
        "arena_extend_strategy": "kSameAsRequested",
        "cudnn_conv_algo_search": "HEURISTIC",
        **cudnn_options(bundle.built("onnx")),
    }
    if gpu.ordinal != 0:  # Naming a device makes ONNX Runtime log a needless warning, so the default goes unnamed.
        options["device_id"] = str(gpu.ordinal)
    return options


class _Step:
    """Runs a session at one set of shapes."""

    def __init__(self, executor: SessionExecutor, session: _Session, shapes: Sequence[Shape]) -> None:
        self._executor = executor
        self._session: _Session | None = session
        self._binding = session.runtime_session.io_binding()
        self._weights_version: int | None = None
        self.reshape(shapes)

    def reshape(self, shapes: Sequence[Shape]) -> None:
        self._shapes = shapes
        self._bound: list[int | None] = [None] * len(shapes)

    def enqueue(self, addresses: Sequence[int]) -> None:
        executor = self._executor
        try:
            self._bind(addresses)
            executor.run(self._binding, self._session)
        except Exception as error:
            forget_last_error()
            for raised in filter(None, (error, error.__context__)):  # Their frames would keep the session past `close`.
                traceback.clear_frames(raised.__traceback__)
            if isinstance(error, RunError):
                raise
            remedy = "Set KERNEL_LENS_DEBUG=1 to see each launch before it happens."
            if "no kernel image" in str(error):
                remedy = OTHER_BUILD
            raise RunError(
                f"ONNX Runtime failed to run {executor.name!r}: {error}",
                FREE_MEMORY if is_out_of_memory(error) else remedy,
            ) from error

    def _bind(self, addresses: Sequence[int]) -> None:
        executor = self._executor
        binding = self._binding
        if self._weights_version != executor.gpu_weights.version:  # Binding copies what a node reads on the host.
            for weight in executor.weight_inputs:
                binding.bind_input(weight.name, *executor.device, weight.dtype.onnx, weight.shape, weight.address)
            self._weights_version = executor.gpu_weights.version
        for at, (tensor, address) in enumerate(zip(executor.tensors, addresses, strict=True)):
            if address != self._bound[at] and at not in executor.unread:
                bind = binding.bind_input if at < executor.input_count else binding.bind_output
                # ONNX Runtime takes no null address, even for an empty tensor.
                bind(tensor.name, *executor.device, DTYPES[tensor.dtype].onnx, self._shapes[at], address or 256)
                self._bound[at] = address

    def close(self) -> None:
        self._binding = self._session = None
