"""Where the kernel-lens packages meet: specs, bundles, errors, backends and runners."""

from kl_core._arrays.device_array import DeviceArray
from kl_core._arrays.dlpack import make_capsule as dlpack_capsule
from kl_core._arrays.views import require_writable, view_of
from kl_core._backend.protocol import Backend, BuildRequest, Finding, require, serves_programs
from kl_core._backend.registry import backend_names, get_backend, require_backend_name
from kl_core._cuda.copy_kernels import KernelArguments
from kl_core._cuda.driver import (
    FREE_MEMORY,
    Gpu,
    check_driver,
    cuda_call,
    cuda_driver,
    find_gpu,
    get_gpu,
    is_out_of_memory,
)
from kl_core._cuda.graph_capture import call_with_its_callbacks
from kl_core._cuda.growing_memory import GrowingMemory
from kl_core._errors import (
    BackendError,
    BuildError,
    BundleError,
    ExpressionError,
    InputError,
    KernelLensError,
    RunError,
    TraceError,
    UsageError,
    ValidationError,
)
from kl_core._log import logger, set_verbose
from kl_core._model import LoadedMethod, LoadedModel, extract_libs
from kl_core._run.cuda_runner import CudaRunner
from kl_core._run.executor import Executor, Step
from kl_core._run.host_runner import HostRunner
from kl_core._run.index_faults import IndexFaults
from kl_core._run.runner import Bound, Runner
from kl_core._spec.classes import class_name, fill_dataclass, pytree_node
from kl_core._spec.domain import Condition, Domain, Shape, SizeSource, Symbol, format_shape, shape_at
from kl_core._spec.dtypes import DTYPES, DType
from kl_core._spec.expr import FALSE, OPERATORS, TRUE, Expr, fold
from kl_core._spec.holes import sizes_left_out
from kl_core._spec.kernel import (
    FAULT_CHECK_BITS,
    FAULT_INDEX_LIMIT,
    MAX_RANK,
    ONNX_DOMAIN,
    SCALAR_BYTES,
    SCHEMA_VERSION,
    Binary,
    Buffer,
    KernelSpec,
    Param,
    TensorMap,
    Variant,
    arch_fits,
    arch_number,
)
from kl_core._spec.manifest import FORMAT_VERSION, FORWARD, RANDOM_STATE, BackendRecord, Launch, Manifest, Tuning
from kl_core._spec.method import Method
from kl_core._spec.parameters import Parameters
from kl_core._spec.signature import Signature, TensorInfo, Update
from kl_core._spec.stage import HostRead, Stage
from kl_core._spec.tree import Record, Tree
from kl_core._store.bundle import GRAPH, MANIFEST, MEMORY_GRAPH, WEIGHTS, Bundle, graph_folder, kernel_file, state_file
from kl_core._store.cache import CachedModel, cache_dir, cached_models, open_bundle, publish, remove_cached, staging
from kl_core._store.files import disk_is_full
from kl_core._store.shared import Shared

__all__ = [
    "DTYPES",
    "FALSE",
    "FAULT_CHECK_BITS",
    "FAULT_INDEX_LIMIT",
    "FORMAT_VERSION",
    "FORWARD",
    "FREE_MEMORY",
    "GRAPH",
    "MANIFEST",
    "MAX_RANK",
    "MEMORY_GRAPH",
    "ONNX_DOMAIN",
    "OPERATORS",
    "RANDOM_STATE",
    "SCALAR_BYTES",
    "SCHEMA_VERSION",
    "TRUE",
    "WEIGHTS",
    "Backend",
    "BackendError",
    "BackendRecord",
    "Binary",
    "Bound",
    "Buffer",
    "BuildError",
    "BuildRequest",
    "Bundle",
    "BundleError",
    "CachedModel",
    "Condition",
    "CudaRunner",
    "DType",
    "DeviceArray",
    "Domain",
    "Executor",
    "Expr",
    "ExpressionError",
    "Finding",
    "Gpu",
    "GrowingMemory",
    "HostRead",
    "HostRunner",
    "IndexFaults",
    "InputError",
    "KernelArguments",
    "KernelLensError",
    "KernelSpec",
    "Launch",
    "LoadedMethod",
    "LoadedModel",
    "Manifest",
    "Method",
    "Param",
    "Parameters",
    "Record",
    "RunError",
    "Runner",
    "Shape",
    "Shared",
    "Signature",
    "SizeSource",
    "Stage",
    "Step",
    "Symbol",
    "TensorInfo",
    "TensorMap",
    "TraceError",
    "Tree",
    "Tuning",
    "Update",
    "UsageError",
    "ValidationError",
    "Variant",
    "arch_fits",
    "arch_number",
    "backend_names",
    "cache_dir",
    "cached_models",
    "call_with_its_callbacks",
    "check_driver",
    "class_name",
    "cuda_call",
    "cuda_driver",
    "disk_is_full",
    "dlpack_capsule",
    "extract_libs",
    "fill_dataclass",
    "find_gpu",
    "fold",
    "format_shape",
    "get_backend",
    "get_gpu",
    "graph_folder",
    "is_out_of_memory",
    "kernel_file",
    "logger",
    "open_bundle",
    "publish",
    "pytree_node",
    "remove_cached",
    "require",
    "require_backend_name",
    "require_writable",
    "serves_programs",
    "set_verbose",
    "shape_at",
    "sizes_left_out",
    "staging",
    "state_file",
    "view_of",
]
