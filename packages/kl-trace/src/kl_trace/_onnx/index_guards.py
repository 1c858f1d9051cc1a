"""Keeps an index that is out of range away from ONNX's operators, which may wrap it or follow it anywhere.

The operator gets 0 in its place, and the result shows the fault. In a gather, that element becomes NaN, or 0 if it is
an integer. In any other operator, a float result becomes NaN as a whole, and an integer target stays as it was.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from kl_trace._ir.indices import unproved_indices, with_index
from kl_trace._ir.operators import IndexUse
from kl_trace._ir.tape import Operation
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import Dims, GraphValue

_SELECTABLE = (torch.int32, torch.int64)


class IndexGuard:
    """The nodes that keep one operator's indices in range.

    `arguments` are the operator's arguments, with 0 in place of each index that is out of range. `marked` changes the
    operator's result so that it shows where that happened.
    """

    def __init__(self, g: Builder, event: Operation, arguments: dict[str, Any]) -> None:
        self._g = g
        self._name = event.op.overloadpacket.__name__
        self.arguments = arguments
        self._valid: list[GraphValue] = []
        for use in unproved_indices(event):
            given = arguments[use.argument]
            index = g.cast(given if use.item is None else given[use.item], torch.int64)
            valid = self._in_range(index, use)
            self._valid.append(valid)
            safe = g.select(valid, index, g.scalar(0, torch.int64), index.sizes)
            self.arguments = with_index(self.arguments, use, safe)

    def marked(self, result: GraphValue) -> GraphValue:
        g = self._g
        if not self._valid or 0 in result.dims:
            return result
        valid = self._for_each_element(result.dims)
        if result.torch_dtype.is_floating_point:
            is_valid = valid or self._all_valid()
            return g.select(is_valid, result, g.scalar(float("nan"), result.torch_dtype), result.sizes)
        before = self.arguments.get("self")
        if valid is None and (before is None or before.torch_dtype != result.torch_dtype):
            return result  # It only counts or numbers the indices.
        kind = result.torch_dtype if result.torch_dtype in _SELECTABLE else torch.int32
        other = g.cast(before, kind) if valid is None and before is not None else g.scalar(0, kind)
        is_valid = valid or self._all_valid()
        selected = g.select(is_valid, g.cast(result, kind), other, result.sizes)
        return g.cast(selected, result.torch_dtype)

    def _in_range(self, index: GraphValue, use: IndexUse) -> GraphValue:
        g = self._g
        test = functools.partial(g.op, dtype=torch.bool, shape=index.sizes)
        above = test("Greater", index, g.scalar(use.least - 1, torch.int64))
        valid = test("And", above, test("Less", index, g.scalar(use.size, torch.int64)))
        if use.ignored is None:
            return valid
        return test("Or", valid, test("Equal", index, g.scalar(use.ignored, torch.int64)))

    def _for_each_element(self, dims: Dims) -> GraphValue | None:
        """For a gather, whether the element's indices are valid, in a shape that broadcasts to the result's."""
        if self._name in ("gather", "take"):
            return self._g.reshape(self._valid[0], dims)
        if self._name == "embedding":
            after = 1
        elif self._name == "index_select":
            if not dims:
                return self._all_valid()
            after = len(dims) - 1 - self.arguments["dim"] % len(dims)
        elif self._name == "index":
            given = {axis: index for axis, index in enumerate(self.arguments["indices"]) if index is not None}
            first = min(given) if max(given) - min(given) < len(given) else 0
            after = len(dims) - first - max(len(index.dims) for index in given.values())
        else:
            return None
        return self._both([self._g.reshape(valid, (*valid.dims, *[1] * after)) for valid in self._valid])

    def _all_valid(self) -> GraphValue:
        """Whether every index is valid, as a tensor with no axes."""
        g = self._g
        tests = []
        for valid in self._valid:
            if valid.dims:
                invalid = g.cast(g.op("Not", valid, shape=valid.sizes), torch.float32)
                count = g.op("ReduceSum", invalid, g.sizes(range(len(valid.dims))), shape=(), keepdims=0)
                valid = g.op("Less", count, g.scalar(1, torch.float32), dtype=torch.bool, shape=())
            tests.append(valid)
        return self._both(tests)

    def _both(self, tests: list[GraphValue]) -> GraphValue:
        return functools.reduce(functools.partial(self._g.op, "And"), tests)
