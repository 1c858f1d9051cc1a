"""What a plugin does, and which tensors TensorRT gives it: the Python side of `kl_trt_tables.h`."""

from __future__ import annotations

from dataclasses import dataclass

from kl_core import Expr, KernelSpec


class Ports(KernelSpec):
    """The tensors of a plugin as TensorRT holds them, in the form of a `KernelSpec`.

    Its buffers are the plugin's inputs and then its outputs, and its sources say where the plugin reads the sizes.
    """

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
    """One type of plugin. Its `work` is a launch or a product. If `work` is None, it copies its first input.

    `homes` has an entry for each output: the position of the input in whose memory the launch writes it, or -1.
    The tensor of an output with a home holds nothing. Its readers get the bytes from that input, and take the output
    only so that they run afterwards.
    """

    ports: Ports
    work: KernelSpec | CublasProduct | None
    homes: tuple[int, ...]
