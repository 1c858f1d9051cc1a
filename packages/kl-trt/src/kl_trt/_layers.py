"""What a plugin does, and which tensors TensorRT gives it: the Python side of `kl_trt_tables.h`."""

from __future__ import annotations

from dataclasses import dataclass

from kl_core import Expr, KernelSpec


class Ports(KernelSpec):
    """A plugin's inputs and then its outputs, each a buffer of its own, and where it reads the sizes."""

    def __post_init__(self) -> None:
        """Unlike a kernel's spec, it has no variant and no source."""


@dataclass(frozen=True)
class MatrixLayout:
    """How a stack of matrices lies in memory. Strides are in elements."""

    transposed: bool
    leading: Expr
    batch_stride: Expr


@dataclass(frozen=True)
class CublasProduct:
    """The work of a cuBLASLt plugin: `count` products of `rows` x `depth` and `depth` x `columns` matrices."""

    dtype: str
    count: Expr
    rows: Expr
    columns: Expr
    depth: Expr
    left: MatrixLayout
    right: MatrixLayout


@dataclass(frozen=True)
class Layer:
    """One type of plugin. Its `work` is a launch, a product, or with None a copy of its first input.

    `homes` has, for each output, the input in whose memory the launch writes it, or -1. Such an output holds nothing.
    Its readers take that input, and the output only so that they run afterwards.
    """

    ports: Ports
    work: KernelSpec | CublasProduct | None
    homes: tuple[int, ...]
