"""`KernelSpec`: all that a plugin must know to perform one launch, as data."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kl_core._errors import BundleError
from kl_core._spec import serde
from kl_core._spec.domain import Domain, SizeSource
from kl_core._spec.dtypes import DTYPES
from kl_core._spec.expr import TRUE, Expr

SCHEMA_VERSION = 2
"""The version of the backend protocol. Version 2 has bundles with several graphs, and the kernel specs of version 1."""
_SPEC_VERSION = 1
"""The version of `KernelSpec`'s JSON form."""

ONNX_DOMAIN = "kernel_lens"
MAX_RANK = 8

FAULT_CHECK_BITS = 16
FAULT_INDEX_LIMIT = 2**47 - 1
"""A fault word's low bits are 1 + a position in `Manifest.index_checks`. The rest are the index, clamped."""

SCALAR_BYTES = {
    **{f"{sign}{bits}": max(bits // 8, 1) for sign in "iu" for bits in (1, 8, 16, 32, 64)},
    "fp16": 2,
    "bf16": 2,
    "fp32": 4,
    "fp64": 8,
}


def _require(pattern: str, text: str, what: str) -> None:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise ValueError(f"{text!r} is not a valid {what}")


def arch_number(arch: str) -> int:
    """The number of an architecture: 90 for "sm_90"."""
    _require(r"sm_[1-9]\d{1,2}", arch, "GPU architecture")
    return int(arch[3:])


def arch_fits(built: str, device: str) -> bool:
    """Whether a cubin that was built for one architecture runs on a device of another.

    From sm_90 on, Triton emits code for exactly one architecture. An older cubin also runs on later minor versions,
    such as one for sm_80 on sm_86.
    """
    ours, theirs = arch_number(built), arch_number(device)
    return ours == theirs or (ours < 90 and ours // 10 == theirs // 10 and ours <= theirs)


@dataclass(frozen=True)
class Buffer:
    """One whole storage, dense and in memory order.

    `reads` is its position among the node's inputs and `writes` among its outputs. With both, the
    output starts as a copy of the input, unless the runtime gave them one address. A buffer that no
    parameter points into is there only to carry a size.
    """

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    reads: int | None
    writes: int | None

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES or len(self.shape) > MAX_RANK:
            raise ValueError(f"buffer {self.name!r} has an unknown type or too many dimensions")
        if self.reads is None and self.writes is None:
            raise ValueError(f"buffer {self.name!r} is neither read nor written")


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`, outermost dimension first. Strides are in elements."""

    element_type: int
    element_bytes: int
    swizzle: int
    box: tuple[int, ...]
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    nan_fill: bool

    def __post_init__(self) -> None:
        if not 1 <= len(self.box) == len(self.shape) == len(self.strides) <= 5:
            raise ValueError("a tensor map needs a box, a shape and strides of one rank, up to 5")


@dataclass(frozen=True)
class Param:
    """One parameter of the cubin's entry point.

    For a scalar, `type` is a key of `SCALAR_BYTES` and `value` is its value. For a pointer or a
    tensor map, `type` is the element's dtype and `value` is the offset in bytes into `buffer` (None
    gives a null pointer). `aligned` says that the cubin takes the address or the integer to be a
    multiple of 16.

    A `fault_word` is a pointer with no buffer. The kernel stores an index that is out of range in the
    int64 that it points to, unless it is null.
    """

    name: str
    kind: Literal["scalar", "pointer", "tensor_map"]
    type: str
    value: Expr
    buffer: int | None = None
    aligned: bool = False
    tensor_map: TensorMap | None = None
    fault_word: bool = False

    def __post_init__(self) -> None:
        known = SCALAR_BYTES if self.kind == "scalar" else DTYPES
        if self.type not in known or (self.kind == "tensor_map") != (self.tensor_map is not None):
            raise ValueError(f"parameter {self.name!r} is not a valid {self.kind} of {self.type!r}")
        if self.fault_word and (self.kind != "pointer" or self.buffer is not None):
            raise ValueError(f"the fault word {self.name!r} is not a pointer with no buffer")

    @property
    def size(self) -> int:
        """The number of bytes that the parameter takes in a launch."""
        if self.kind == "scalar":
            return SCALAR_BYTES[self.type]
        if self.kind == "pointer":
            return 8
        return 128  # A CUtensorMap.


@dataclass(frozen=True)
class Binary:
    """A cubin and how it is launched. The bundle holds it as `kernels/<digest>.cubin`.

    Its entry takes a variant's parameters and then two pointers: global scratch, which is
    `scratch_bytes` for each block, and a null profile scratch. `driver` is the oldest CUDA driver
    API that loads it, such as 12000.
    """

    digest: str
    arch: str
    entry: str
    threads: int
    shared_bytes: int
    registers: int = 0
    ctas: int = 1
    cooperative: bool = False
    pdl: bool = False
    scratch_bytes: int = 0
    driver: int = 12000

    def __post_init__(self) -> None:
        _require(r"[0-9a-f]{16,64}", self.digest, "digest")
        arch_number(self.arch)


@dataclass(frozen=True)
class Variant:
    """One way to perform the launch. `constants` shows its constexprs and options to people."""

    guard: Expr
    grid: tuple[Expr, Expr, Expr]
    params: tuple[Param, ...]
    binary: Binary
    constants: dict[str, str]

    def expressions(self) -> list[Expr]:
        maps = [param.tensor_map for param in self.params if param.tensor_map is not None]
        sizes = [size for tensor_map in maps for size in (*tensor_map.shape, *tensor_map.strides)]
        return [self.guard, *self.grid, *(param.value for param in self.params), *sizes]


@dataclass(frozen=True)
class KernelSpec:
    """One custom op. Launches that agree in everything share a spec.

    A launch reads each size from `sources` (whose `tensor` is a position in `buffers`), checks the
    domain and the inputs' shapes, and takes the first variant whose arch fits and whose guard holds.
    If `scratch` is set, the node has one more output, after the buffers': that many bytes, as uint8.
    The kernel's Python source is `kernels/<source>.py`.
    """

    name: str
    op_type: str
    source: str
    buffers: tuple[Buffer, ...]
    variants: tuple[Variant, ...]
    domain: Domain = Domain()
    sources: tuple[SizeSource, ...] = ()
    scratch: Expr | None = None

    def __post_init__(self) -> None:
        _require(r"[A-Za-z]\w{0,127}", self.op_type, "op type")
        _require(r"[0-9a-f]{16,64}", self.source, "digest")
        reads = [buffer.reads for buffer in self.inputs]
        writes = [buffer.writes for buffer in self.outputs]
        if not writes or reads != list(range(len(reads))) or writes != list(range(len(writes))):
            raise ValueError(f"the inputs and outputs of {self.op_type} are not numbered from 0")
        if not self.variants:
            raise ValueError(f"{self.op_type} has no variant")
        for variant in self.variants:
            self.domain.require_known(variant.expressions())
            if any(not 0 <= (param.buffer or 0) < len(self.buffers) for param in variant.params):
                raise ValueError(f"a parameter of {self.op_type} points into no buffer")
        self.domain.require_known([dim for buffer in self.buffers for dim in buffer.shape])
        self.domain.require_known([self.scratch] if self.scratch else [])
        ranks = [None if buffer.reads is None else len(buffer.shape) for buffer in self.buffers]
        self.domain.require_sources(self.sources, ranks)

    @property
    def inputs(self) -> list[Buffer]:
        """The node's inputs, in order."""
        return sorted((b for b in self.buffers if b.reads is not None), key=lambda b: b.reads or 0)

    @property
    def outputs(self) -> list[Buffer]:
        """The node's outputs, in order, without the scratch."""
        return sorted((b for b in self.buffers if b.writes is not None), key=lambda b: b.writes or 0)

    def select(self, arch: str, sizes: Mapping[str, int]) -> Variant | None:
        """The variant that a plugin takes on this GPU at these sizes."""
        for variant in self.variants:
            if arch_fits(variant.binary.arch, arch) and variant.guard.evaluate(sizes):
                return variant
        return None

    def too_large_for(self, arch: str, shared_limit: int) -> Variant | None:
        """A variant that needs more shared memory than the GPU has, unless a smaller one is sure to take its sizes."""
        fitting = [variant for variant in self.variants if arch_fits(variant.binary.arch, arch)]
        too_large = [variant for variant in fitting if variant.binary.shared_bytes > shared_limit]
        others = [variant for variant in fitting if variant.binary.shared_bytes <= shared_limit]
        # The variants of each architecture cover the whole range.
        if {variant.binary.arch for variant in others} - {variant.binary.arch for variant in too_large}:
            return None
        guards = [variant.guard for variant in others]
        if TRUE in guards:
            return None
        return next((variant for variant in too_large if variant.guard not in guards), None)

    def to_json(self) -> str:
        return json.dumps({"schema_version": _SPEC_VERSION, "spec": serde.encode(self)})

    @staticmethod
    def from_json(text: str) -> KernelSpec:
        document = serde.parse(text, "the kernel spec")
        if document.get("schema_version") != _SPEC_VERSION:
            raise BundleError(
                f"The kernel spec has schema version {document.get('schema_version')!r}, and this "
                f"kl-core reads version {_SPEC_VERSION}.",
                "Upgrade kl-core, or compile the model again.",
            )
        return serde.decode(KernelSpec, document.get("spec"), "the kernel spec")
