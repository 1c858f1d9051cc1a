"""The runner for executors that work in host memory."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kl_core._arrays.views import View, is_torch, view_of
from kl_core._errors import InputError, UsageError
from kl_core._run.executor import Executor
from kl_core._run.index_faults import FailedCheck
from kl_core._run.runner import Bound, Layout, Runner
from kl_core._run.state import Bytes, starting_value, writes_to_reset
from kl_core._run.weight_slots import ExecutorSlot, WeightSlot
from kl_core._spec.domain import Shape, shape_at
from kl_core._spec.dtypes import DTYPES
from kl_core._store.bundle import Bundle

Array = np.ndarray[Any, Any]


def _empty(shape: Shape, dtype: str) -> Array:
    """A new array of unsigned integers as wide as `dtype`, aligned as GPU memory is."""
    itemsize = DTYPES[dtype].itemsize
    size = itemsize * math.prod(shape)
    memory = np.empty(size + 256, np.uint8)
    start = -memory.ctypes.data % 256
    return memory[start : start + size].view(f"<u{itemsize}").reshape(shape)


class _States:
    """The state that all graphs of a model share."""

    def __init__(self, bundle: Bundle, seed: int) -> None:
        self.arrays = []
        for index, info in enumerate(bundle.manifest.signature.states):
            self.arrays.append(_empty(shape_at(info.shape, {}), info.dtype))
            _bytes(self.arrays[-1])[...] = starting_value(bundle, index, seed)

    def close(self) -> None:
        self.arrays.clear()


def _bytes(array: Array) -> Bytes:
    return array.reshape(-1).view(np.uint8)


class HostRunner(Runner):
    """Runs a graph in host memory.

    Numpy arrays give numpy results, and torch tensors give torch results. CUDA tensors are copied both ways.
    """

    def __init__(self, bundle: Bundle, executor: Executor, *, in_memory_order: bool = False) -> None:
        super().__init__(bundle, in_memory_order=in_memory_order)
        self._slot = ExecutorSlot(executor)
        self._states = self._shared.acquire(_States, lambda: _States(bundle, self._shared.seed)).arrays

    @property
    def _executor(self) -> Executor:
        return self._slot.executor

    def weight_slots(self) -> list[WeightSlot]:
        return [self._slot]

    def run(self, inputs: Any, kwargs: Mapping[str, Any] | None = None, stream: Any = None) -> Any:
        self._refuse_stream(stream)
        arrays = self._signature.flatten(inputs, kwargs)
        views = [view_of(array, label) for array, label in zip(arrays, self._labels, strict=True)]
        layout = Layout.of(self._graph_signature, self._solve(views), self._executor)
        on_host = self._for_graph([self._on_host(view, label) for view, label in zip(views, self._labels, strict=True)])
        dense = [self._to_dense(view) for view in on_host]
        fresh = [_empty(layout.shapes[at], layout.dtypes[at]) for at in layout.fresh]
        self._execute(layout, dense, fresh)
        for index in self._written:
            if dense[index].ctypes.data != on_host[index].address:
                on_host[index].raw()[...] = dense[index]
            if views[index].device is not None:
                arrays[index].detach().copy_(on_host[index].owner)
        return self._signature.returns.build(self._results(fresh, arrays), arrays)

    def bind(
        self, inputs: Any, kwargs: Mapping[str, Any] | None = None, outputs: Any = None, stream: Any = None
    ) -> Bound:
        self._refuse_stream(stream)
        arrays = self._signature.flatten(inputs, kwargs)
        views = [view_of(array, label) for array, label in zip(arrays, self._labels, strict=True)]
        layout = Layout.of(self._graph_signature, self._solve(views), self._executor)
        views = self._for_graph(views)
        given = [] if outputs is None else self._listed(outputs)
        targets = [view_of(array, "outputs") for array in given]
        self._require_bindable(views + targets, layout, None, self._executor.alignment)
        fresh = [view.raw() for view in targets]
        results = layout.fresh[len(given) : len(self._signature.results)]
        fresh += [_empty(layout.shapes[at], layout.dtypes[at]) for at in results]
        dense = [self._to_dense(view) for view in views]
        converted = self._converted(views)

        def launch() -> None:
            for index in converted:
                dense[index][...] = views[index].raw()
            updates = [_empty(layout.shapes[at], layout.dtypes[at]) for at, _ in layout.copies]
            self._execute(layout, dense, fresh + updates)
            for index in converted:
                if index in self._written:
                    views[index].raw()[...] = dense[index]

        returned = self._signature.returns.build(given or self._results(fresh, arrays), arrays)
        return Bound(returned, launch, views)

    def reset_state(self) -> None:
        with self.turn:
            self._require_open()
            for write in writes_to_reset(self.bundle, None, None):
                self.write_state(*write)

    def read_state(self, index: int) -> Bytes:
        with self.turn:
            self._require_open()
            return _bytes(self._states[index]).copy()

    def write_state(self, index: int, start: int, data: Bytes) -> None:
        with self.turn:
            self._require_open()
            _bytes(self._states[index])[start : start + data.size] = data

    def close(self) -> None:
        with self.turn:
            if not self._closed:
                self._closed = True
                self._executor.close()
                self._shared.release(_States)

    @staticmethod
    def _refuse_stream(stream: Any) -> None:
        if stream is not None:
            raise UsageError("This backend runs on the CPU, so it has no stream.", "Leave stream= out.")

    @staticmethod
    def _on_host(view: View, label: str) -> View:
        if view.device is None:
            return view
        if not is_torch(view.owner):
            raise InputError(
                f"Input {label!r}: expected host memory, got cuda:{view.device}.",
                "Pass numpy arrays, or tensors on the CPU.",
            )
        return view_of(view.owner.detach().cpu(), label)

    def _to_dense(self, view: View) -> Array:
        if view.is_dense and view.address % self._executor.alignment == 0:
            return view.raw()
        copy = _empty(view.shape, view.dtype)
        copy[...] = view.raw()
        return copy

    def _execute(self, layout: Layout, inputs: list[Array], fresh: list[Array]) -> None:
        with self.turn:
            self._require_open()
            inputs = inputs + self._states
            step = self._executor.prepare(layout.shapes)
            try:
                step.enqueue(layout.addresses([a.ctypes.data for a in inputs], [a.ctypes.data for a in fresh]))
            except FailedCheck:  # The updates before that check stand, as on a GPU.
                self._copy_updates(layout, inputs, fresh)
                raise
            finally:
                step.close()
            self._copy_updates(layout, inputs, fresh)

    @staticmethod
    def _copy_updates(layout: Layout, inputs: list[Array], fresh: list[Array]) -> None:
        for at, target in layout.copies:
            _bytes(inputs[target])[...] = _bytes(fresh[layout.fresh.index(at)])

    def _results(self, fresh: list[Array], like: Sequence[Any]) -> list[Any]:
        results = enumerate(self._signature.results)
        return [self._typed(fresh[at], info.dtype, like, on_host=at in self._host_results) for at, info in results]

    @staticmethod
    def _typed(raw: Array, dtype: str, like: Sequence[Any], *, on_host: bool) -> Any:
        """A result as an array of `dtype`, in the library and on the device of the inputs `like`."""
        torch = sys.modules.get("torch")
        tensors = [array for array in like if is_torch(array)]
        if torch is None or (like and not tensors):
            return raw.view(DTYPES[dtype].numpy())
        tensor = torch.from_numpy(raw).view(getattr(torch, dtype))
        if on_host or not tensors:
            return tensor
        return tensor.to(tensors[0].device)
