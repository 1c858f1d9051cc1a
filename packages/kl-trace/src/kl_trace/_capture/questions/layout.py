"""Answers and notes what the model's code asks about strides, offsets and contiguity."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.questions.asked import Asked, Kind, LayoutCopy, LayoutQuestion
from kl_trace._capture.questions.contrary import Contrary
from kl_trace._capture.recorder import COPY_IF_NEEDED, Recorder, keeping_sizes_symbolic
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import FakeTensor, storage_id, without_function_modes
from kl_trace._example.origin import extent_of, origin, user_frames
from kl_trace._ir.tape import leaves

# The functions whose results are contiguous, whatever the layout of their operands.
_OWN_LAYOUT = {
    *("linear", "embedding", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "layer_norm", "softmax"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "repeat", *COPY_IF_NEEDED),
}
# The functions that address a storage directly, so that their values depend on their operand's layout.
_READ_MEMORY = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "_reinterpret_tensor"}
_NOBODY: frozenset[int] = frozenset()


class LayoutQuestions:
    """Tracks which tensors inherit an input's layout in one call of `forward`, and notes the questions about them.

    For example, `x * 2` is transposed if the input `x` is, so `(x * 2).stride()` is a question about `x`. With a
    `contrary`, the questions that it names get wrong answers.
    """

    def __init__(self, recorder: Recorder, inputs: Sequence[Tensor], asked: Asked, contrary: Contrary | None) -> None:
        self._recorder = recorder
        self._env = recorder.env
        self._asked = asked
        self._contrary = contrary
        self._inputs = {storage_id(tensor): frozenset([at]) for at, tensor in enumerate(inputs)}
        self._follows = dict(self._inputs)  # For each storage, the inputs whose layout it inherits.
        self._made_contiguous: set[int] = set()
        self._passed_on: set[Any] = set()  # The instructions that have got a true stride since the last launch.
        self.answers: dict[str, Callable[..., Any]] = {
            "is_contiguous": self._is_contiguous,
            "stride": self._stride,
            "storage_offset": self._storage_offset,
            "dim_order": self._dim_order,
        }

    def install(self, patches: Patches) -> None:
        patches.wrap(targets.LAUNCH, self._launch)

    def follow(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Note that the function `name` has made `result`. Most functions give a result the layout of its operands."""
        made = leaves(result, FakeTensor)
        operands = leaves((args, kwargs), FakeTensor)
        if not made or not operands:
            return
        source = storage_id(operands[0])
        if name in _READ_MEMORY:
            self._asked.assume_of_each("layout", self._follows.get(source, ()), origin())
        if name in COPY_IF_NEEDED and storage_id(made[0]) != source:
            copy = self._recorder.ref(made[0])
            self._asked.wanted[copy.storage] = name, copy
        if name in COPY_IF_NEEDED and source in self._follows:
            storages = frozenset(self._recorder.ref(tensor).storage for tensor in (operands[0], made[0]))
            position = len(self._recorder.tape.events)
            self._asked.copies.append(LayoutCopy(self._follows[source], storages, position, origin()))
            if name == "contiguous" and made[0] is operands[0]:
                self._made_contiguous.add(source)
        if name in _OWN_LAYOUT or kwargs.get("memory_format") not in (None, torch.preserve_format):
            return
        sources = {storage_id(tensor) for tensor in operands if tensor.ndim > 1} - self._made_contiguous
        if inputs := _NOBODY.union(*(self._follows.get(source, ()) for source in sources)):
            old = set(map(storage_id, operands))
            for tensor in made:
                if tensor.ndim > 1 and storage_id(tensor) not in old:
                    self._follows[storage_id(tensor)] = inputs

    def alignment(self, asker: FrameType, tensor: Tensor, remainder: Any) -> Any:
        """The answer to `tensor.data_ptr() % n`, which is `remainder` for an input that starts its storage."""
        with without_function_modes():
            inputs = self._inputs.get(storage_id(tensor), _NOBODY)
        return self._number(remainder) if self._note(asker, "start", inputs) else remainder

    def _note(self, asker: FrameType, kind: Kind, inputs: frozenset[int], *, about_one: bool = False) -> bool:
        """Note a question whose answer depends on `inputs`, and return whether the asker is to get a wrong answer."""
        if not inputs and not about_one:
            return False
        instruction = asker.f_code, asker.f_lasti
        if (earlier := self._asked.questions.get(instruction)) is not None:
            inputs = inputs | earlier.inputs
            about_one = about_one or earlier.about_one
        self._asked.questions[instruction] = LayoutQuestion(kind, inputs, about_one, origin())
        return self._contrary is not None and instruction in self._contrary.askers

    def _number(self, truth: Any) -> int:
        assert self._contrary is not None
        return self._contrary.number(self._env.symbols.expr(truth).integer(self._env.point))

    def _is_contiguous(self, asker: FrameType, tensor: Tensor, memory_format: Any = torch.contiguous_format) -> bool:
        """Answer `tensor.is_contiguous()`.

        Operators are told that no dynamic size is 1. The model's code gets the truth, as a branch on the sizes.
        """
        with self._env.inside("is_contiguous"), keeping_sizes_symbolic():
            truth = bool(tensor.is_contiguous(memory_format=memory_format))
        if not truth and leaves((*tensor.shape, *tensor.stride()), torch.SymInt):
            truth = bool(_is_contiguous_at(tensor, memory_format))
        if self._note(asker, "layout", self._follows.get(storage_id(tensor), _NOBODY)) and self._contrary:
            return self._contrary.outcome(truth, (asker.f_code, asker.f_lasti))
        return truth

    def _stride(self, asker: FrameType, tensor: Tensor, dim: int | None = None) -> Any:
        strides = tensor.stride() if dim is None else (tensor.stride(dim),)
        axes = range(tensor.ndim) if dim is None else [dim]
        unsure = [self._may_be_one(tensor, axis) for axis in axes]
        inputs = self._follows.get(storage_id(tensor), _NOBODY)
        if self._note(asker, "layout", inputs, about_one=any(unsure)):
            pairs = zip(strides, unsure, strict=True)
            strides = tuple(self._number(stride) if inputs or is_unsure else stride for stride, is_unsure in pairs)
        else:
            self._passed_on.add((asker.f_code, asker.f_lasti))
        return strides if dim is None else strides[0]

    def _storage_offset(self, asker: FrameType, tensor: Tensor) -> Any:
        return self.alignment(asker, tensor, tensor.storage_offset())

    def _dim_order(self, asker: FrameType, tensor: Tensor, **options: Any) -> Any:
        self._asked.assume_of_each("layout", self._follows.get(storage_id(tensor), ()), origin())
        return tensor.dim_order(**options)

    def _may_be_one(self, tensor: Tensor, axis: int) -> bool:
        """Whether `tensor` is a copy such as `contiguous()` makes, and this axis has a dynamic size that may be 1.

        At a size of 1, `contiguous()` may make no copy. The axis then keeps the stride that it had.
        """
        size = tensor.shape[axis]
        if self._env.exact or not isinstance(size, torch.SymInt) or self._env.bounds(size)[0] > 1:
            return False
        return self._recorder.ref(tensor).storage in self._asked.wanted

    def _launch(self, launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a launch, and forget the questions among its own arguments, as in `kernel[grid](x, x.stride(0))`.

        Such a stride goes only to the kernel, so it cannot steer the model's code.
        """
        caller = next((frame for frame in user_frames() if frame.f_code.co_name != "run"), None)
        if caller is not None:
            first, last = extent_of(caller.f_code, caller.f_lasti)
            for code, offset in self._passed_on:
                if code is caller.f_code and first <= extent_of(code, offset)[0] <= last:
                    self._asked.questions.pop((code, offset), None)
        self._passed_on.clear()
        return launch(*args, **kwargs)


def _is_contiguous_at(tensor: Tensor, memory_format: Any) -> Any:
    """The condition on the sizes under which `tensor` is contiguous. An axis of size 1 may have any stride."""
    axes = list(range(tensor.ndim))
    rank = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format)
    if rank is not None:
        if tensor.ndim != rank:
            return False
        axes = [0, *axes[2:], 1]
    tests = []
    reach = 1
    for axis in reversed(axes):
        tests.append((tensor.shape[axis] == 1) | (tensor.stride(axis) == reach))
        reach *= tensor.shape[axis]
    is_dense = functools.reduce(operator.and_, tests)
    return is_dense if rank is not None else is_dense | (reach == 0)
