"""Finds the rule of an operator, and calls it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kl_trace._compat.torch_api import OpOverload, schema_of
from kl_trace._generate.checks import check_assertion, check_indices
from kl_trace._generate.program import LoopProgram, Unsupported
from kl_trace._ir.tape import Event, KernelLaunch, Operation, Ref, Scalar, Write, is_assertion, leaves, map_leaves

Rule = Callable[..., None]
"""A rule takes the program, the operator's first result, and all of its arguments in order, with views for tensors."""

_RULES: dict[Any, Rule] = {}
# PyTorch's decompositions of these, and of the elementwise operators, end in operators that have rules.
_DECOMPOSED = {
    *("stack", "repeat", "glu", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "eye", "linspace"),
    *("reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "replication_pad1d", "replication_pad2d"),
    *("replication_pad3d", "linalg_vector_norm", "logsumexp", "std", "std_mean", "all", "aminmax", "nansum"),
    *("diagonal_copy", "unfold_copy", "slice_scatter", "select_scatter"),
    *("count_nonzero", "mv", "dot", "addmv", "linalg_cross", "diag_embed", "trace", "mse_loss"),
    *("_fused_rms_norm", "_prelu_kernel", "log_sigmoid_forward", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu"),
    *("elu", "celu", "mish", "softplus", "threshold", "softshrink", "hardshrink", "_safe_softmax", "masked_fill"),
    *("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "_weight_norm_interface"),
}


def rule(*operators: Any) -> Callable[[Rule], Rule]:
    """Register the decorated function as the rule of these operators.

    An operator is one overload, or a packet for all of its overloads that change nothing.
    """

    def register(function: Rule) -> Rule:
        for operator in operators:
            if hasattr(operator, "overloads"):
                overloads = (getattr(operator, name) for name in operator.overloads())
                _RULES.update({one: function for one in overloads if not schema_of(one).is_mutable})
            else:
                _RULES[operator] = function
        return function

    return register


def has_rule(op: OpOverload) -> bool:
    """Whether the generator has a rule for this overload."""
    return op in _RULES


def prefers_decomposition(op: OpOverload) -> bool:
    """Whether an operator that has no rule is better generated from its parts than left to the runtime."""
    return torch.Tag.pointwise in op.tags or op.namespace == "prims" or op.overloadpacket.__name__ in _DECOMPOSED


def add_event(p: LoopProgram, event: Event, position: int, *, only_checks: bool) -> None:
    """Add a tape's event to the program, after its checks: by its rule, or else as a step that is kept as it is."""
    p.event = event
    p.position = position
    p.origin = event.origin
    if is_assertion(event):
        check_assertion(p, event)
        return
    try:
        if isinstance(event, Operation):
            event = p.event = check_indices(p, event)
        if only_checks or isinstance(event, KernelLaunch):
            raise Unsupported
        refs = leaves((event.target, event.source) if isinstance(event, Write) else (event.args, event.outputs), Ref)
        if p.target.oldest < 89 and any(ref.dtype == torch.float8_e4m3fn for ref in refs):
            raise Unsupported
        if isinstance(event, Write) and event.target == event.source:  # `x[i] += y` ends with that.
            return
        if isinstance(event, Write):
            source = p.view(event.source)
            p.operator = "copy"
            p.assign(event.target, lambda at: p.read(source, at, event.target.sizes))
        else:
            _add_operation(p, event)
    except Unsupported:
        p.operator = "copy"
        p.keep(event if only_checks else p.with_dense_operands(event))


def _add_operation(p: LoopProgram, event: Operation) -> None:
    if event.op not in _RULES:
        raise Unsupported
    p.operator = event.op.overloadpacket.__name__.removeprefix("native_").strip("_")
    arguments = map_leaves(
        list(event.arguments.values()),
        (Ref, Scalar),
        lambda leaf: p.view(leaf) if isinstance(leaf, Ref) else leaf.value,
    )
    _RULES[event.op](p, event.outputs[0], *arguments)
