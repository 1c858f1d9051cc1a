"""Refuses the standard operators that TensorRT would fail on only when it builds the engine."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from kl_trt._api import V3, Api, Refusal
from kl_trt._passes.edit import attribute, constant_of, is_used, operand, optional
from kl_trt._passes.types import GENERATE, describe

LARGEST_TOP_K = 3840

# What all versions from 8.6 on build, with shapes that do not depend on data.
_KNOWN = frozenset(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Celu Clip
    Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp
    Expand EyeLike Flatten Floor Gather GatherElements GatherND Gemm GlobalAveragePool GlobalMaxPool Greater
    GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Identity If InstanceNormalization IsInf IsNaN
    LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpPool LRN MatMul Max MaxPool Mean Min Mod Mul Neg
    Not OneHot Or Pad Pow PRelu Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RoiAlign Round ScatterElements
    ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt
    Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Where Xor GRU LSTM RNN""".split()  # noqa: SIM905
)
_NEWER = frozenset({"Gelu", "Hardmax", "Mish"})


def _takes_too_many(node: ir.Node) -> bool:
    """Whether a TopK may take more elements than TensorRT can. If its count is computed, the axis's size bounds it."""
    count = constant_of(optional(node, 1))
    shape = operand(node, 0).shape
    size = None if shape is None else shape[attribute(node, "axis", -1)]
    if count is not None:
        return int(count.max()) > LARGEST_TOP_K
    return not isinstance(size, int) or size > LARGEST_TOP_K


def _is_dilated(node: ir.Node) -> bool:
    return any(step != 1 for step in attribute(node, "dilations", ()))


def _on_integers(node: ir.Node) -> bool:
    dtype = operand(node, 0).dtype
    return dtype is not None and not dtype.is_floating_point()


def _multiplies_floats_by_zero(node: ir.Node) -> bool:
    factors = (constant_of(value) for value in node.inputs)
    return not _on_integers(node) and any(factor is not None and not factor.any() for factor in factors)


# Each limit has the operators that it concerns, its words for the message, and a test of whether a node hits it.
_LIMITS: tuple[tuple[str, str, Callable[[ir.Node], bool]], ...] = (
    ("ScatterND ScatterElements", "with a reduction", lambda node: attribute(node, "reduction", "none") != "none"),
    ("TopK", f"for what may be more than {LARGEST_TOP_K} elements, as in a sort without stable=True", _takes_too_many),
    ("MaxPool LayerNormalization", "with its further results", lambda node: any(map(is_used, node.outputs[1:]))),
    ("MaxPool AveragePool LpPool", "with a dilation", _is_dilated),
    (
        "MatMul Gemm Conv ConvTranspose Einsum MaxPool AveragePool Relu DepthToSpace",
        "on integers or bools",
        _on_integers,
    ),
    ("Resize", "with antialiasing", lambda node: bool(attribute(node, "antialias", 0))),
)
_OLDER_LIMITS = (
    ("Sign Ceil Floor PRelu SpaceToDepth", "on integers or bools", _on_integers),
    ("Mul", "by 0, since it would drop the sign of the result", _multiplies_floats_by_zero),
)


def require_buildable(graph: ir.Graph, api: Api) -> None:
    """Refuse the first standard operator that this TensorRT is known not to build."""
    limits = _LIMITS if api is V3 else (*_LIMITS, *_OLDER_LIMITS)
    for node in graph.all_nodes():
        if node.domain:
            continue
        if node.op_type not in _KNOWN and not (api is V3 and node.op_type in _NEWER):
            raise _unbuildable(node, "", api)
        for op_types, feature, applies in limits:
            if node.op_type in op_types.split() and applies(node):
                raise _unbuildable(node, f" {feature}", api)


def _unbuildable(node: ir.Node, feature: str, api: Api) -> Refusal:
    return Refusal(
        f"{api.versions} cannot build {describe(node)}{feature}.",
        f'Express it with other operators, or use the backend "onnx". {GENERATE}',
    )
