"""An ONNX Runtime session that runs on memory that it does not own."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kl_core import DTYPES, FREE_MEMORY, GRAPH, BackendError, Bundle, Gpu, RunError, Shape, is_out_of_memory, logger
from kl_ort._cudnn import cudnn_options, may_use_cublas
from kl_ort._runtime import forget_last_error, import_runtime
from kl_ort._weights import Weights
from kl_ort._workspace import Workspace

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"

# Folding turns fills into stored tensors. A fused bias makes Gemm keep a buffer that it later replaces.
_DISABLED_OPTIMIZERS = ["ConstantFolding", "MatMulAddFusion", "GemmSumFusion"]
# The graph computes its dynamic sizes with these, and ONNX Runtime rightly keeps that on the CPU.
_SIZE_ARITHMETIC = frozenset(
    {"Add", "Concat", "Div", "Gather", "Max", "Min", "Mod", "Mul", "Reshape", "Slice", "Squeeze", "Sub", "Unsqueeze"}
)


class SessionExecutor:
    """Runs on `gpu` and its `stream`, or with no `gpu` on the CPU. `graph` replaces the bundle's own."""

    alignment = 16
    aliases = True

    def __init__(
        self, bundle: Bundle, library: Path | None, gpu: Gpu | None, stream: int = 0, graph: bytes | None = None
    ) -> None:
        runtime, signature = import_runtime(), bundle.manifest.signature
        self.name = bundle.manifest.name
        self.tensors = (*signature.graph_inputs, *signature.graph_outputs)
        self.input_count = len(signature.graph_inputs)
        self.device = ("cpu", 0) if gpu is None else ("cuda", gpu.ordinal)
        self.run_options = runtime.RunOptions()
        self.run_options.log_severity_level = 4
        self.run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.run_options.add_run_config_entry("gpu_graph_id", "-1")  # Unset, each run throws and catches an error.
        self._weights = Weights()
        try:
            options = _session_options(runtime, bundle, library, gpu)
            if gpu is not None:
                self._weights.share(runtime, options, bundle, gpu, stream)
            self.session = runtime.InferenceSession(
                graph or str(bundle.file(GRAPH)),
                options,
                [CPU] if gpu is None else [(CUDA, _cuda_options(bundle, gpu, stream))],
                disabled_optimizers=_DISABLED_OPTIMIZERS,
                enable_fallback=False,
            )
        except Exception as error:  # Its exceptions have no common base.
            self._weights.close()
            remedy = "If this names an operator, upgrade onnxruntime-gpu, or use another dtype or a Triton kernel."
            raise BackendError(
                f"ONNX Runtime {runtime.__version__} cannot load {self.name!r}: {error}",
                FREE_MEMORY if is_out_of_memory(error) else remedy,
            ) from error
        self.not_capturable: str | None = None
        self._workspace = None
        if gpu is not None:
            if library is not None and may_use_cublas(bundle.built("onnx")):
                self._workspace = Workspace(library, stream)
            self._require_gpu()

    def _require_gpu(self) -> None:
        if CUDA not in self.session.get_providers():
            self.close()
            raise BackendError(
                "ONNX Runtime could not start its CUDA provider; its log above names the missing library.",
                "Run `pip install 'onnxruntime-gpu[cuda,cudnn]'`, then `kernel-lens doctor`.",
            )
        if not hasattr(self.session, "get_provider_graph_assignment_info"):
            return
        on_cpu = [
            f"{node.op_type} ({node.name})"
            for part in self.session.get_provider_graph_assignment_info()
            if part.ep_name == CPU
            for node in part.get_nodes()
            if node.op_type not in _SIZE_ARITHMETIC
        ]
        if on_cpu:
            logger.warning("ONNX Runtime runs these nodes of %r on the CPU: %s.", self.name, ", ".join(on_cpu))
            self.not_capturable = f"{on_cpu[0]} runs on the CPU"

    def prepare(self, shapes: Sequence[Shape]) -> _Step:
        return _Step(self, shapes)

    def run(self, binding: Any) -> None:
        if self._workspace is not None and self._workspace.pending:
            with self._workspace.attaching():
                self.session.run_with_iobinding(binding, self.run_options)
        else:
            self.session.run_with_iobinding(binding, self.run_options)

    def close(self) -> None:
        self.session = None
        self._weights.close()
        if self._workspace is not None:
            self._workspace.close()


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
    return {
        **({"device_id": str(gpu.ordinal)} if gpu.ordinal else {}),  # Naming one makes it log a needless warning.
        "user_compute_stream": str(stream),
        # One switch governs both, so TF32 is used only where PyTorch allowed it for each.
        "use_tf32": str(int(bundle.manifest.matmul_tf32 and bundle.manifest.conv_tf32)),
        "arena_extend_strategy": "kSameAsRequested",
        "cudnn_conv_algo_search": "HEURISTIC",
        **cudnn_options(bundle.built("onnx")),
    }


class _Step:
    def __init__(self, executor: SessionExecutor, shapes: Sequence[Shape]) -> None:
        self._executor, self._shapes = executor, [list(shape) for shape in shapes]
        self._binding = executor.session.io_binding()
        self._bound: list[int | None] = [None] * len(shapes)

    def enqueue(self, addresses: Sequence[int]) -> None:
        executor, binding = self._executor, self._binding
        try:
            for at, (tensor, address) in enumerate(zip(executor.tensors, addresses, strict=True)):
                if address != self._bound[at]:
                    bind = binding.bind_input if at < executor.input_count else binding.bind_output
                    # It takes no null address, even for an empty tensor.
                    bind(tensor.name, *executor.device, DTYPES[tensor.dtype].onnx, self._shapes[at], address or 256)
                    self._bound[at] = address
            executor.run(binding)
        except Exception as error:
            forget_last_error()
            if isinstance(error, RunError):
                raise
            remedy = "Set KERNEL_LENS_DEBUG=1 to see each launch before it happens."
            raise RunError(
                f"ONNX Runtime failed to run {executor.name!r}: {error}",
                FREE_MEMORY if is_out_of_memory(error) else remedy,
            ) from error

    def close(self) -> None:
        self._binding = None
