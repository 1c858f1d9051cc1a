"""Where the kernel-lens packages meet: specs, bundles, errors, backends and runners.

The first list in `__all__` is the interface for backends. The second serves the other kernel-lens packages.
"""

from kl_core._arrays.device_array import DeviceArray
from kl_core._arrays.dlpack import make_capsule as dlpack_capsule
from kl_core._arrays.torch_overrides import overridden_by
from kl_core._arrays.views import require_writable, view_of
from kl_core._backend.loading import graphs_for_this_host
from kl_core._backend.protocol import Backend, BuildRequest
from kl_core._backend.registry import backend_names, get_backend, require_backend_name
from kl_core._backend.server_model import ExportsToServer, ServerModel, config_string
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
from kl_core._findings import Finding, require
from kl_core._interrupts import holding_ctrl_c
from kl_core._log import logger, set_verbose
from kl_core._model import LoadedMethod, LoadedModel, extract_libs
from kl_core._run.cuda_runner import CudaRunner
from kl_core._run.executor import Executor, Step
from kl_core._run.gpu_weights import GpuWeights
from kl_core._run.host_runner import HostRunner
from kl_core._run.index_faults import IndexFaults
from kl_core._run.observer import LaunchEvent, buffers_of_launch, keep_observing, observing
from kl_core._run.runner import Bound, Runner
from kl_core._spec.classes import class_name, fill_dataclass, pytree_node
from kl_core._spec.dimensions import dimensions_as_metadata, dimensions_in
from kl_core._spec.domain import Condition, Domain, Shape, SizeSource, Symbol, format_shape, shape_at
from kl_core._spec.dtypes import DTYPES, DType
from kl_core._spec.expr import FALSE, OPERATORS, TRUE, Expr, fold
from kl_core._spec.holes import DECLARED, sizes_left_out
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
from kl_core._spec.manifest import (
    FORMAT_VERSION,
    FORWARD,
    RANDOM_STATE,
    BackendRecord,
    Launch,
    Manifest,
    Tuning,
    WeightUse,
)
from kl_core._spec.method import Method
from kl_core._spec.parameters import Parameters
from kl_core._spec.signature import Assumption, Signature, TensorInfo, Update
from kl_core._spec.stage import HostRead, Stage
from kl_core._spec.tree import Record, Tree
from kl_core._spec.weight_program import (
    Argument,
    Derivation,
    Instruction,
    NamedWeight,
    Region,
    WeightBlock,
    WeightProgram,
    WeightRecipe,
    digest_of,
)
from kl_core._store.bundle import (
    GRAPH,
    MANIFEST,
    MEMORY_GRAPH,
    WEIGHT_PROGRAM,
    WEIGHTS,
    Bundle,
    graph_folder,
    kernel_file,
    state_file,
)
from kl_core._store.cache import CachedModel, cache_dir, cached_models, open_bundle, publish, remove_cached, staging
from kl_core._store.checked import building, read_checked, write_checked
from kl_core._store.files import disk_is_full
from kl_core._store.shared import Shared
from kl_core._verification import Check, Verification, format_sizes
from kl_core._weights.adapters import adapter_settings
from kl_core._weights.given import plain_tensors, tensor_bytes
from kl_core._weights.replay import can_replay, encode_literal
from kl_core.triton_server._runtimes import OnnxRuntimeExport, TensorRtExport

# For backends. The built-in ones use nothing else.
__all__ = [
    "DECLARED",
    "DTYPES",
    "FALSE",
    "FORMAT_VERSION",
    "FORWARD",
    "FREE_MEMORY",
    "GRAPH",
    "MAX_RANK",
    "MEMORY_GRAPH",
    "ONNX_DOMAIN",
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
    "Condition",
    "CudaRunner",
    "DType",
    "DeviceArray",
    "Domain",
    "Executor",
    "ExportsToServer",
    "Expr",
    "ExpressionError",
    "Finding",
    "Gpu",
    "GpuWeights",
    "GrowingMemory",
    "HostRunner",
    "IndexFaults",
    "InputError",
    "KernelArguments",
    "KernelLensError",
    "KernelSpec",
    "Launch",
    "LoadedModel",
    "Manifest",
    "OnnxRuntimeExport",
    "Param",
    "RunError",
    "Runner",
    "ServerModel",
    "Shape",
    "Shared",
    "Signature",
    "SizeSource",
    "Step",
    "Symbol",
    "TensorInfo",
    "TensorMap",
    "TensorRtExport",
    "Update",
    "UsageError",
    "Variant",
    "WeightUse",
    "arch_fits",
    "arch_number",
    "building",
    "cache_dir",
    "call_with_its_callbacks",
    "check_driver",
    "config_string",
    "cuda_call",
    "cuda_driver",
    "dimensions_in",
    "disk_is_full",
    "dlpack_capsule",
    "find_gpu",
    "fold",
    "format_shape",
    "get_backend",
    "get_gpu",
    "graph_folder",
    "graphs_for_this_host",
    "is_out_of_memory",
    "kernel_file",
    "logger",
    "open_bundle",
    "read_checked",
    "require",
    "shape_at",
    "staging",
    "state_file",
    "write_checked",
]
# For the tracer, the command line and the token loop.
__all__ += [
    "FAULT_CHECK_BITS",
    "FAULT_INDEX_LIMIT",
    "MANIFEST",
    "OPERATORS",
    "RANDOM_STATE",
    "SCALAR_BYTES",
    "WEIGHT_PROGRAM",
    "Argument",
    "Assumption",
    "CachedModel",
    "Check",
    "Derivation",
    "HostRead",
    "Instruction",
    "LaunchEvent",
    "LoadedMethod",
    "Method",
    "NamedWeight",
    "Parameters",
    "Record",
    "Region",
    "Stage",
    "TraceError",
    "Tree",
    "Tuning",
    "ValidationError",
    "Verification",
    "WeightBlock",
    "WeightProgram",
    "WeightRecipe",
    "adapter_settings",
    "backend_names",
    "buffers_of_launch",
    "cached_models",
    "can_replay",
    "class_name",
    "digest_of",
    "dimensions_as_metadata",
    "encode_literal",
    "extract_libs",
    "fill_dataclass",
    "format_sizes",
    "holding_ctrl_c",
    "keep_observing",
    "observing",
    "overridden_by",
    "plain_tensors",
    "publish",
    "pytree_node",
    "remove_cached",
    "require_backend_name",
    "require_writable",
    "set_verbose",
    "sizes_left_out",
    "tensor_bytes",
    "view_of",
]
