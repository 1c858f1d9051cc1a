"""What every runner offers, and the checks that all of them make."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kl_core._arrays.views import View, require_writable
from kl_core._errors import InputError, UsageError
from kl_core._run.assumptions import require_assumptions
from kl_core._run.executor import Executor
from kl_core._run.state import Bytes, seeded, state_numbers
from kl_core._run.warm_up import sizes_to_warm
from kl_core._run.weight_slots import WeightSlot
from kl_core._spec.domain import Shape, format_shape, shape_at
from kl_core._spec.manifest import RANDOM_STATE
from kl_core._spec.signature import Signature
from kl_core._store.bundle import Bundle
from kl_core._store.shared import Shared


class Bound:
    """A call on fixed buffers. Fill the inputs, call it, and read `outputs`, which each call overwrites."""

    __slots__ = ("_buffers", "_check", "_launch", "_peek", "outputs")

    def __init__(
        self,
        outputs: Any,
        launch: Callable[[], None],
        buffers: object,
        check: Callable[[], None] | None = None,
        peek: Callable[[], bool] | None = None,
    ) -> None:
        self.outputs = outputs
        self._launch = launch
        self._buffers = buffers
        self._check = check
        self._peek = peek

    def __call__(self) -> Any:
        self._launch()
        return self.outputs

    def check(self) -> None:
        """Raise if a call since the last `check` met a bad index or failed an assertion. It waits for those calls.

        On a GPU, a bound call does not wait for the model's checks, so it cannot raise that error itself.
        """
        if self._check is not None:
            self._check()

    @property
    def has_failed(self) -> bool:
        """Whether `check` would raise for a call that the GPU has finished. It waits for none."""
        return self._peek is not None and self._peek()


@dataclass(frozen=True)
class Layout:
    """The graph's inputs and outputs at one set of sizes.

    A position counts the graph's inputs, then its results, and then its updates. `fresh` has the positions that a run
    needs new memory for: the results, and each update that cannot be bound to its target. `updates` pairs each update's
    position with its target's.

    For example, with an input, a state, a result and an update of that state, `updates` is `((3, 1),)`. `fresh` is
    `(2,)` if the update is made in place, and otherwise `(2, 3)`.
    """

    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    fresh: tuple[int, ...]
    updates: tuple[tuple[int, int], ...]

    @staticmethod
    def of(signature: Signature, sizes: Mapping[str, int], executor: Executor) -> Layout:
        tensors = (*signature.graph_inputs, *signature.graph_outputs)
        first_update = len(tensors) - len(signature.updates)
        updates = list(enumerate(signature.updates, first_update))
        copied = [at for at, update in updates if not (update.in_place and executor.aliases)]
        return Layout(
            shapes=tuple(shape_at(tensor.shape, sizes) for tensor in tensors),
            dtypes=tuple(tensor.dtype for tensor in tensors),
            fresh=(*range(len(signature.graph_inputs), first_update), *copied),
            updates=tuple((at, update.target) for at, update in updates),
        )

    @property
    def copies(self) -> list[tuple[int, int]]:
        """The updates that must be copied to their targets after a run."""
        return [(at, target) for at, target in self.updates if at in self.fresh]

    def addresses(self, inputs: Sequence[int], fresh: Sequence[int]) -> list[int]:
        """The address for each position. An update that has no `fresh` memory gets its target's address."""
        placed = {at: inputs[target] for at, target in self.updates}
        placed.update(zip(self.fresh, fresh, strict=True))
        return [*inputs, *(placed[at] for at in range(len(inputs), len(self.shapes)))]


class Runner(abc.ABC):
    """A bundle, loaded by one backend. Any number of threads may share it.

    With `in_memory_order`, the backend runs the bundle's `MEMORY_GRAPH` in place of its `GRAPH`.
    While a thread holds the lock `turn`, no other one uses the model's state, through any of its methods.
    """

    def __init__(self, bundle: Bundle, *, in_memory_order: bool = False) -> None:
        self.bundle = bundle
        self._signature = signature = bundle.manifest.signature
        self._in_memory_order = in_memory_order
        self._graph_signature = signature.in_memory_order() if in_memory_order else signature
        self._labels = [tensor.label for tensor in signature.inputs]
        self._written = signature.written_inputs
        self._host_results = signature.returns.host_positions()
        self._shared = bundle.shared or Shared()
        self.turn = self._shared.turn
        self._closed = False

    @property
    def first_graph(self) -> Runner:
        """The backend's own runner for the method's first graph. Its class says where the method runs."""
        return self

    @abc.abstractmethod
    def run(self, inputs: Any, kwargs: Mapping[str, Any] | None = None, stream: Any = None) -> Any:
        """What the module returns for these arguments, in new arrays."""

    @abc.abstractmethod
    def bind(
        self, inputs: Any, kwargs: Mapping[str, Any] | None = None, outputs: Any = None, stream: Any = None
    ) -> Bound:
        """Fix the buffers of a call. `outputs` lists an array for each tensor returned, or is None."""

    @abc.abstractmethod
    def reset_state(self) -> None:
        """Give the buffers that `forward` updates the values that they had when compiling. The seed stays."""

    @abc.abstractmethod
    def close(self) -> None:
        """Wait for the runs under way, and free everything."""

    def warm_up(self, shapes: Iterable[Any]) -> None:
        """Do now the one-time work for calls of these shapes. See `LoadedModel.warm_up`."""
        self._require_open()
        sizes_to_warm(self._signature, shapes)

    def stop_capturing(self) -> None:
        """Capture no CUDA graph from now on."""
        self._require_open()

    def check_captured(self) -> None:
        """Raise if a check has failed in a replay of the caller's own CUDA graph. See `LoadedModel.check_captured`."""
        self._require_open()

    def manual_seed(self, seed: int) -> None:
        """Start the model's random numbers anew, if it draws any."""
        if (index := state_numbers(self._signature).get(RANDOM_STATE)) is not None:
            self.write_state(index, 0, seeded(seed))

    def read_state(self, index: int) -> Bytes:
        """A copy of the bytes of that state, once the runs under way are done."""
        raise self._hides_state()

    def write_state(self, index: int, start: int, data: Bytes) -> None:
        """Overwrite that state from byte `start` on, after the runs under way."""
        raise self._hides_state()

    def weight_slots(self) -> list[WeightSlot]:
        """The means to replace the weights of each of its graphs."""
        raise UsageError(
            "This backend takes no new weights once it is loaded.",
            "Call load_weights before the first run, or use another backend.",
        )

    def _hides_state(self) -> UsageError:
        return UsageError("This backend does not give access to the state.", "Use another backend.")

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError(f"The model {self.bundle.manifest.name!r} is closed.", "Load it again.")

    def _solve(self, views: Sequence[View]) -> dict[str, int]:
        """Check the inputs, and return the value of each dynamic size."""
        sizes = self._signature.solve([view.dtype for view in views], [view.shape for view in views])
        require_writable(views, self._written, self._labels)
        require_assumptions(self._signature, views)
        return sizes

    def _for_graph(self, views: Sequence[View]) -> list[View]:
        """The inputs with their axes as the graph has them. A dense one needs no copy."""
        pairs = zip(views, self._signature.inputs, strict=True)
        return [view.permuted(info.order) if info.order and self._in_memory_order else view for view, info in pairs]

    def _converted(self, views: Sequence[View]) -> list[int]:
        """The positions of the inputs that a bound call copies each time. `views` come from `_for_graph`.

        Such an input is dense in the example's order or contiguous, while the graph takes the other of the two. One
        example is a contiguous image for a graph that takes channels last.
        """
        found = []
        for at, (view, info) in enumerate(zip(views, self._signature.inputs, strict=True)):
            if info.order and not view.is_dense:
                undo = [info.order.index(axis) for axis in range(len(info.order))]
                if view.permuted(undo if self._in_memory_order else info.order).is_dense:
                    found.append(at)
        return found

    def _listed(self, outputs: Any) -> list[Any]:
        """The argument `outputs` of `bind` as a list, with one array for each result."""
        if isinstance(outputs, Mapping):
            arrays = list(outputs.values())
        elif isinstance(outputs, (tuple, list)):
            arrays = list(outputs)
        else:
            arrays = [outputs]
        if len(arrays) != len(self._signature.results):
            raise InputError(
                f"outputs: expected {len(self._signature.results)} arrays, got {len(arrays)}.",
                "List one for each new tensor that the model returns, or leave outputs out.",
            )
        return arrays

    def _require_bindable(self, views: Sequence[View], layout: Layout, device: int | None, alignment: int) -> None:
        """Raise an `InputError` for an array that cannot be bound. `views` are the inputs, then any given outputs."""
        count = len(self._labels)
        converted = self._converted(views[:count])
        labels = [*self._labels, *(f"outputs[{i}]" for i in range(len(views) - count))]
        for at, view, label in zip((*range(count), *layout.fresh), views, labels, strict=False):
            if (view.dtype, view.shape) != (layout.dtypes[at], layout.shapes[at]):
                raise InputError(
                    f"{label}: expected {layout.dtypes[at]} {format_shape(layout.shapes[at])}, "
                    f"got {view.dtype} {format_shape(view.shape)}.",
                    "Allocate it with that dtype and shape.",
                )
            usable = at in converted or (view.is_dense and view.address % alignment == 0)
            if view.device != device or not usable:
                place = "the host" if device is None else f"cuda:{device}"
                raise InputError(
                    f"{label!r} cannot be bound: it must be contiguous or dense like the example, "
                    f"{alignment}-byte aligned and on {place}.",
                    "Bind a copy of it, or use run, which copies for you.",
                )
        require_writable(views, range(count, len(views)), labels)
