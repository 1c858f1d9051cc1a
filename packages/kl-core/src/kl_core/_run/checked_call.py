"""A call on a GPU whose inputs have passed the checks, and the waits and copies that its arrays need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from typing import Any

from kl_core._arrays.device_array import DeviceArray
from kl_core._arrays.frameworks import Library
from kl_core._arrays.strided_copy import strided_copy
from kl_core._arrays.views import View, is_torch
from kl_core._cuda.driver import cuda_call, wait_for
from kl_core._run.device_session import DeviceSession
from kl_core._run.shape_cache import Plan


@dataclass(frozen=True)
class CheckedCall:
    """A call's inputs as `views`, with their axes as the graph has them, and where the call runs."""

    views: list[View]
    library: Library
    session: DeviceSession
    plan: Plan
    device: int
    stream: int

    def wait_for_producers(self, views: Sequence[View]) -> bool:
        """Order the call's stream after the streams that produce these arrays.

        Returns whether any array belongs to another stream, or to an unknown one. Its allocator may then reuse the
        memory before the run has read it, so the caller must hold it with `InFlight`.
        """
        current = self.library.current_stream(self.device)
        streams = {current if is_torch(view.owner) else view.stream for view in views if view.device is not None}
        # The handles 0 and 1 both name the default stream.
        others = {stream for stream in streams if stream is None or max(stream, 1) != max(self.stream, 1)}
        for stream in others:
            if stream is not None and not any(cuda_call("cuStreamIsCapturing", one) for one in (self.stream, stream)):
                wait_for(self.stream, stream)
        return bool(others)

    def empty(self, position: int) -> tuple[Any, int]:
        """A new array for the graph's tensor at this position, and its address."""
        layout = self.plan.layout
        return self.library.empty(layout.shapes[position], layout.dtypes[position], self.device, self.stream)

    def run_on_copies(self, written: Collection[int], outputs: list[int]) -> None:
        """Copy the inputs that cannot be bound as they are, run, and copy back those that the model has `written`."""
        staged = [self._stage(index) for index in range(len(self.views))]
        self.session.run(self.plan, (*(address for _, address in staged), *outputs), self.stream)
        for index in written:
            view = self.views[index]
            copy, address = staged[index]
            if view.device is None:
                view.raw()[...] = copy.numpy().view(view.raw().dtype)
            elif copy is not None:
                strided_copy(view, address, self.stream, gather=False)

    def _stage(self, index: int) -> tuple[Any, int]:
        """A dense, aligned copy on the GPU if the input needs one, and the address to bind."""
        view = self.views[index]
        if view.device is None:
            uploaded = DeviceArray(view.shape, view.dtype, self.device, self.stream)
            uploaded.upload(view.raw())
            return uploaded, uploaded.address
        if view.is_dense and view.address % self.session.executor.alignment == 0:
            return None, view.address
        copy, address = self.empty(index)
        strided_copy(view, address, self.stream, gather=True)
        return copy, address

    def converting(
        self, converted: list[int], written: Collection[int], addresses: tuple[int, ...]
    ) -> tuple[Callable[..., None], tuple[int, ...]]:
        """The launch and the addresses for a bound call whose `converted` inputs are not in the graph's order.

        The launch copies those inputs into that order, runs, and copies back those that the model has `written`.
        """
        session = self.session
        copies = {index: self.empty(index) for index in converted}

        def launch(plan: Plan, bound: tuple[int, ...], stream: int) -> None:
            with session.gpu.current():
                for index, (_, address) in copies.items():
                    strided_copy(self.views[index], address, stream, gather=True)
                session.launch(plan, bound, stream)
                for index in copies.keys() & written:
                    strided_copy(self.views[index], copies[index][1], stream, gather=False)

        with_copies = list(addresses)
        for index, (_, address) in copies.items():
            with_copies[index] = address
        return launch, tuple(with_copies)

    def moved_to_host(self, results: list[Any], on_host: Container[int]) -> list[Any]:
        """The results, with those at the positions `on_host` moved to the CPU, where the module returned them.

        Nothing can wait inside a caller's capture, so there all results stay on the GPU.
        """
        with self.session.gpu.current():
            if cuda_call("cuStreamIsCapturing", self.stream):
                return results
            cuda_call("cuStreamSynchronize", self.stream)
        return [tensor.cpu() if at in on_host else tensor for at, tensor in enumerate(results)]
