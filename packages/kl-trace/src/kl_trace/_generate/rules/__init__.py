"""What each ATen operator computes, in the generator's language. Importing a module registers its rules."""

from kl_trace._generate.rules import (
    antialias,
    attention,
    convolution,
    elementwise,
    indexing,
    matmul,
    pooling,
    recurrence,
    reductions,
    scatter_reduce,
    sorting,
)
from kl_trace._generate.rules.registry import add_event, has_rule, prefers_decomposition

__all__ = [
    "add_event",
    "antialias",
    "attention",
    "convolution",
    "elementwise",
    "has_rule",
    "indexing",
    "matmul",
    "pooling",
    "prefers_decomposition",
    "recurrence",
    "reductions",
    "scatter_reduce",
    "sorting",
]
