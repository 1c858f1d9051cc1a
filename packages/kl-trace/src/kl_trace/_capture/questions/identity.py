"""Notes where the model's code asks whether two tensors are the same object, or share their memory.

It also answers `is` for a symbolic number, as in `(n > 1) is True`.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, FunctionType
from typing import Any

from torch import SymBool, SymInt, Tensor

from kl_trace._capture.questions.asked import Asked, Kind
from kl_trace._capture.recorder import Recorder
from kl_trace._compat.identity import ID, IDENTITY_TESTS, compares_objects, with_identity_tests_in
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import FakeTensor, without_function_modes
from kl_trace._example.origin import asker_behind, origin
from kl_trace._ir.tape import leaves

_thread = threading.local()


class _Judge:
    """Sees the operands of `is`: where the source says `a is b`, the rewritten code runs `(a, b) in _JUDGE`."""

    def __contains__(self, pair: Any) -> bool:
        first, second = pair
        if type(first) is FakeTensor and type(second) is FakeTensor and (identity := getattr(_thread, "notes", None)):
            identity.compare("distinct", pair)
        return _are_one_object(first, second)


def _are_one_object(first: Any, second: Any) -> bool:
    """What `first is second` gives in eager, where each bool and each integer from -5 to 256 is one object."""
    if first is second:
        return True
    kinds = {type(first), type(second)}
    if SymBool in kinds and kinds <= {SymBool, bool}:
        return bool(first) == bool(second)
    if SymInt in kinds and kinds <= {SymInt, int}:
        return bool(first == second) and bool(-5 <= second <= 256)
    return False


_JUDGE = _Judge()


class Identity:
    """Notes which of these `inputs` one call of `forward` compares with each other."""

    def __init__(self, recorder: Recorder, inputs: Sequence[Tensor], asked: Asked, patches: Patches) -> None:
        self._recorder = recorder
        self._asked = asked
        self._patches = patches
        self._inputs = list(inputs)
        self._by_object = {id(tensor): at for at, tensor in enumerate(inputs)}
        self._by_storage = {recorder.ref(tensor).storage: at for at, tensor in enumerate(inputs)}
        self._id: Callable[[Any], int] = id
        self._labelled: dict[Kind, tuple[dict[int, Tensor], str]] = {}
        self._served = 0
        patches.callback(setattr, _thread, "notes", getattr(_thread, "notes", None))
        _thread.notes = self
        patches.wrap(ID, self._identify)
        for target in IDENTITY_TESTS:
            patches.wrap(target, self._test)

    def serve(self, functions: Sequence[FunctionType]) -> None:
        """Rewrite these functions so that they report each `is`. `functions` only grows between calls."""
        for function in functions[self._served :]:
            if (code := with_identity_tests_in(function.__code__, _JUDGE)) is not function.__code__:
                self._patches.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
        self._served = len(functions)

    def suspect(self, frame: FrameType) -> None:
        """Assume that `frame` compares all the inputs among its variables, if its code uses `is`.

        This is for code that was not known to run, and so was not rewritten to report its tests.
        """
        if compares_objects(frame.f_code):
            tensors = leaves(dict(frame.f_locals), FakeTensor)
            self.compare("distinct", [tensor for tensor in tensors if self._is_input(tensor)])

    def compare(self, kind: Kind, tensors: Iterable[Tensor], place: str | None = None) -> None:
        """Note that the code asks whether these are one object ("distinct"), or lie in one storage ("separate")."""
        with without_function_modes():
            fakes = [tensor for tensor in tensors if type(tensor) is FakeTensor and not tensor.is_conj()]
        ours = [fake for fake in fakes if fake.fake_mode is self._recorder.fake_mode]
        storages = {self._recorder.ref(tensor).storage for tensor in ours}
        place = place or origin()
        if kind == "distinct":
            inputs = {self._by_object[self._id(tensor)] for tensor in ours if self._is_input(tensor)}
        else:
            inputs = {self._by_storage[storage] for storage in storages & self._by_storage.keys()}
        if len(inputs) > 1:
            self._asked.assumed.setdefault((kind, tuple(sorted(inputs))), place)
        if len(ours) > 1:
            self._compare_with_copies(ours, place)

    def label(self, kind: Kind, tensor: Tensor) -> None:
        """Note that the code has a label that tells this tensor or its storage from others, such as `id(tensor)`."""
        tensors, _ = self._labelled.setdefault(kind, ({}, origin()))
        tensors[self._id(tensor)] = tensor

    def finish(self) -> None:
        """Count all labelled tensors as compared. Labels are plain values, so their comparisons cannot be seen."""
        for kind, (tensors, place) in self._labelled.items():
            self.compare(kind, tensors.values(), place)

    def _is_input(self, tensor: Tensor) -> bool:
        return self._id(tensor) in self._by_object

    def _compare_with_copies(self, tensors: Sequence[Tensor], place: str) -> None:
        """Note what a comparison of a tensor with its own copy depends on, as in `x.contiguous() is x`.

        Whether `contiguous()` returns its operand depends on the layout, and on which sizes are 1.
        """
        storages = [self._recorder.ref(tensor).storage for tensor in tensors]
        for call in self._asked.copies:
            involved = [storage for storage in storages if storage in call.storages]
            if len(involved) > 1:
                self._asked.assume_of_each("layout", call.inputs, place)
        for copy in self._recorder.tape.copies:
            if copy.storage in storages and copy.source.storage in storages and not copy.source.is_static:
                self._asked.needs_exact = True

    def _identify(self, original: Callable[[Any], int], value: Any) -> int:
        if type(value) is FakeTensor and asker_behind(sys._getframe(2)) is not None:
            self.label("distinct", value)
        return original(value)

    def _test(self, original: Callable[[Any, Any], bool], first: Any, second: Any) -> bool:
        if asker_behind(sys._getframe(2)) is None:
            return original(first, second)
        are_one = (first, second) in _JUDGE
        return original(are_one, True)  # It is `is_` or `is_not`.
