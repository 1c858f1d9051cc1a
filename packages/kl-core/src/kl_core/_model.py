"""A compiled model, ready to run on its backends."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from kl_core._backend.loading import load_methods
from kl_core._backend.protocol import Backend
from kl_core._backend.registry import get_backend, require_backend_name
from kl_core._backend.swap import can_write, swap_weights
from kl_core._errors import BackendError, UsageError
from kl_core._findings import require
from kl_core._run.runner import Bound, Runner
from kl_core._run.state import Write, state_numbers, typed, writes_to_reset, writes_to_set
from kl_core._spec.manifest import FORWARD, RANDOM_STATE, BackendRecord, Manifest
from kl_core._spec.weight_program import WeightProgram
from kl_core._store.bundle import Bundle
from kl_core._store.export import export_bundle, export_libraries, export_library
from kl_core._store.new_weights import NewBytes, with_new_weights
from kl_core._weights.refit import Refit, read_program
from kl_core.triton_server._options import ServerOptions
from kl_core.triton_server._repository import export_native, export_python

Model = TypeVar("Model", bound="LoadedModel")
_UNNAMED = (None, None)  # The backend and the method of a call that names neither.


@dataclasses.dataclass(frozen=True)
class LoadedMethod:
    """One method of a model. Its `run`, `bind` and `warm_up` are the model's, with `method=` filled in."""

    model: LoadedModel
    name: str

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.model.run(inputs, kwargs=kwargs, method=self.name)

    def run(self, inputs: Any, backend: str | None = None, **options: Any) -> Any:
        return self.model.run(inputs, backend, method=self.name, **options)

    def bind(self, inputs: Any, backend: str | None = None, **options: Any) -> Bound:
        return self.model.bind(inputs, backend, method=self.name, **options)

    def warm_up(self, shapes: Iterable[Any], backend: str | None = None) -> None:
        self.model.warm_up(shapes, backend, method=self.name)


class LoadedModel:
    """A bundle and its runners, which load on first use. Any number of threads may share it.

    `default` is the backend for calls that name none. Left out, it is the first of the bundle's
    that may be chosen automatically.
    """

    def __init__(self, bundle: Bundle, default: Backend | None = None) -> None:
        self._bundle = bundle
        self._changes: NewBytes = {}  # The weights that have been loaded, and that `_bundle` lacks.
        self._program: WeightProgram | None = None
        self._default = default
        # The runners, by their backend's name and then by their method's.
        self._loaded: dict[str, dict[str, Runner]] = {}
        # The name of the backend that each value of `backend=` has led to, None included.
        self._names: dict[str | None, str] = {}
        # The same runners, by the values of `backend=` and `method=`, so that a call needs only one lookup.
        self._runners: dict[tuple[str | None, str | None], Runner] = {}
        self._lock = threading.RLock()
        self._closed = False

    @property
    def bundle(self) -> Bundle:
        """The model's files. After `load_weights`, this first writes them anew, in a temporary folder."""
        with self._lock if self._changes else contextlib.nullcontext():
            if self._changes:
                self._bundle = with_new_weights(self._bundle, self._changes)
                self._changes = {}
            return self._bundle

    @property
    def manifest(self) -> Manifest:
        """What the model is made of. Unlike `bundle` it writes nothing, so it may have the hashes of old weights."""
        return self._bundle.manifest

    @property
    def name(self) -> str:
        return self._bundle.manifest.name

    @property
    def path(self) -> Path:
        return self.bundle.path

    @property
    def backends(self) -> list[str]:
        """The backends that the bundle was built for."""
        return list(self._bundle.manifest.backends)

    @property
    def methods(self) -> dict[str, LoadedMethod]:
        """The model's methods, by name. A module that was compiled with no `methods=` has one, "forward"."""
        return {name: LoadedMethod(self, name) for name in self._bundle.manifest.methods}

    def run(
        self,
        inputs: Any,
        backend: str | None = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        stream: Any = None,
        method: str | None = None,
    ) -> Any:
        """What the module returns for `inputs` and `kwargs`, in new arrays, ordered on `stream`."""
        try:
            runner = self._runners[backend, method]
        except (KeyError, TypeError):
            runner = self.runner(backend, method)
        return runner.run(inputs, kwargs, stream)

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        return (self._runners.get(_UNNAMED) or self.runner()).run(inputs, kwargs)

    def bind(
        self,
        inputs: Any,
        backend: str | None = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        outputs: Any = None,
        stream: Any = None,
        method: str | None = None,
    ) -> Bound:
        """Fix the buffers of a call, for a serving loop. Calling the result does nothing but launch."""
        return self.runner(backend, method).bind(inputs, kwargs, outputs, stream)

    def runner(self, backend: str | None = None, method: str | None = None) -> Runner:
        with self._lock:
            runner = self._methods_on(backend)[self.method_name(method)]
            self._runners[backend, method] = runner
            return runner

    def method_name(self, method: str | None = None) -> str:
        """The name of the method that `method=` asks for. None means the model's only method, or else "forward"."""
        known = self._bundle.manifest.methods
        default = FORWARD if len(known) > 1 else known[0]
        name = default if method is None else method
        if name not in known:
            raise UsageError(f"{self.name!r} has no method {name!r}.", f"Name one of {known} with method= (--method).")
        return name

    def warm_up(self, shapes: Iterable[Any], backend: str | None = None, *, method: str | None = None) -> None:
        """Load the model and capture its CUDA graphs for these calls, so that none of them has to later.

        Each item of `shapes` maps the dynamic sizes' names to values, or lists a shape for each input.
        The model runs on zeros, and its state stays as it is.
        """
        self.runner(backend, method).warm_up(shapes)

    def stop_capturing(self, backend: str | None = None) -> None:
        """From now on, shapes that have a CUDA graph are replayed and others run plainly.

        With a driver older than 580, a capture fails any other thread's wait for the whole device.
        """
        for runner in self._methods_on(backend).values():
            runner.stop_capturing()

    def check_captured(self, backend: str | None = None) -> None:
        """Raise if a call that you captured into a CUDA graph met a bad index or failed an assertion when replayed.

        It waits for the whole device, and reports each failure once. A bound call has its own `check` for this.
        """
        for runner in self._methods_on(backend).values():
            runner.check_captured()

    def get_state(self, backend: str | None = None) -> dict[str, np.ndarray[Any, Any]]:
        """Copies on the host of the tensors that the methods update, by their names in the module."""
        signature = self._bundle.manifest.signature
        runner = self._any_runner(backend)
        with runner.turn:
            return {name: typed(signature, at, runner.read_state(at)) for name, at in state_numbers(signature).items()}

    def set_state(self, state: Mapping[str, Any], backend: str | None = None) -> None:
        """Overwrite the tensors that `state` names, as `get_state` gave them."""
        runner = self._any_runner(backend)
        _write_state(runner, writes_to_set(self._bundle.manifest.signature, state))

    def manual_seed(self, seed: int, backend: str | None = None) -> None:
        """Start the model's random numbers anew. Until then, each load has a random seed."""
        if not isinstance(seed, (int, np.integer)) or not 0 <= seed < 2**64:
            raise UsageError(f"seed={seed!r:.40} is not valid.", "Give an integer from 0 to 2**64 - 1.")
        if RANDOM_STATE in state_numbers(self._bundle.manifest.signature):
            self._any_runner(backend).manual_seed(int(seed))

    def reset_state(self, row: int | None = None, names: Iterable[str] | None = None) -> None:
        """Give the state the values that it had when compiling: all of it, or only those `names`, or that `row`.

        The random numbers start again, from the seed that they have.
        """
        with self._lock:
            if names is not None and not isinstance(names, str):
                names = list(names)
            writes_to_reset(self._bundle, row, names)  # This checks `row` and `names`, even if nothing is loaded.
            for methods in self._loaded.values():
                runner = next(iter(methods.values()))  # The methods of one backend share their state.
                if row is None and names is None:
                    runner.reset_state()
                else:
                    _write_state(runner, writes_to_reset(self._bundle, row, names))

    def load_weights(self, weights: Mapping[str, Any] | str | os.PathLike[str], *, prefix: str = "") -> None:
        """Replace weights, with no compile. `weights` is a `state_dict`, a part of one, or a .safetensors path.

        `prefix` is put before each of their names. The change is made between two runs, on all backends, and it keeps
        the state and the bound calls. After an error, nothing has changed. `export` writes the new weights.
        """
        with self._lock:
            self._require_open()
            self._program = self._program or read_program(self._bundle)
            changes = Refit(self._program, self._bundle, self._changes, weights, prefix).changes()
            if not changes:
                return
            loaded = [(self._choose(name), methods) for name, methods in self._loaded.items()]
            pending = {**self._changes, **changes}
            rewritten = None
            if not all(can_write(methods, changes) for _, methods in loaded):
                rewritten = with_new_weights(self._bundle, pending)

            def commit() -> None:
                self._bundle = rewritten or self._bundle
                self._changes = {} if rewritten else pending

            swap_weights(loaded, changes, rewritten, commit)

    def export(
        self,
        dir: str | os.PathLike[str],
        format: Literal["bundle", "triton-server", "triton-server-python"] = "bundle",
        *,
        backend: str | None = None,
        max_batch_size: int = 0,
        max_queue_delay_us: int = 0,
        check_rows: bool | str = True,
        max_sequences: int | None = None,
        max_idle_s: int = 60,
        served_from: str | os.PathLike[str] | None = None,
    ) -> Path:
        """Copy the bundle to `dir`, or add the model to a Triton Inference Server repository there.

        "triton-server" adds a model for each backend that the server has too, or only `backend`'s.
        "triton-server-python" adds one that runs the whole bundle in the server's Python backend.
        Nothing but an earlier export is ever replaced.

        With `max_batch_size`, the server joins requests, and waits `max_queue_delay_us` for more. The export first
        runs the model to check that its rows are independent: `check_rows` names the backend for that, or is False.
        With `max_sequences`, the server keeps a state for each sequence, until it has been idle for `max_idle_s`.
        `served_from` is the path at which the server sees the repository, if that is not `dir`.
        """
        if backend is not None:
            require_backend_name(backend)
        options = ServerOptions(
            max_batch_size=max_batch_size,
            max_queue_delay_us=max_queue_delay_us,
            check_rows=check_rows,
            max_sequences=max_sequences,
            max_idle_s=max_idle_s,
            served_from=served_from,
        )
        if format in ("triton-server", "triton-server-python"):
            add_models = export_native if format == "triton-server" else export_python
            return add_models(self.bundle, Path(dir), backend, options, lambda flat: LoadedModel(flat, self._default))
        if format != "bundle":
            raise UsageError(
                f"format={format!r} is unknown.", 'Use "bundle", "triton-server" or "triton-server-python".'
            )
        if backend is not None:
            raise UsageError("A bundle is exported with all of its backends.", "Leave out backend= (--backend).")
        if options != ServerOptions():
            raise UsageError(
                "A bundle has no options for a server.",
                'Leave them out, or give format="triton-server" (--format triton-server).',
            )
        return export_bundle(self.bundle, Path(dir))

    def export_library(self, path: str | os.PathLike[str], backend: str | None = None) -> Path:
        """Copy one backend's plugin library to the file `path`."""
        if backend is not None:
            require_backend_name(backend)
        elif self._default is not None:
            backend = self._default.name
        return export_library(self._bundle, Path(path), backend)

    def close(self) -> None:
        """Wait for the runs under way, free the runtimes' memory, and let the cache drop the bundle."""
        with self._lock:
            self._closed = True
            self._bundle = dataclasses.replace(self._bundle, hold=None)
            self._runners.clear()
            with contextlib.ExitStack() as stack:
                while self._loaded:
                    for runner in self._loaded.popitem()[1].values():
                        stack.callback(runner.close)

    def __enter__(self: Model) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model pickles as its path. The copy loads the bundle there, with fresh state."""
        return _reopen, (type(self), str(self.path), self._default)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, backends={self.backends})"

    def _methods_on(self, backend: str | None) -> dict[str, Runner]:
        """The runner of each method on this backend. The first call for a backend loads them."""
        with self._lock:
            self._require_open()
            if backend is not None:
                require_backend_name(backend)
            if backend not in self._names:
                chosen = self._choose(backend)
                if chosen.name not in self._loaded:
                    self._loaded[chosen.name] = self._load(chosen)
                self._names[backend] = chosen.name
            return self._loaded[self._names[backend]]

    def _load(self, backend: Backend) -> dict[str, Runner]:
        """Load a backend with the present weights. A bundle is written only if it cannot take them in place."""
        if self._changes and self._bundle.manifest.backends.get(backend.name, BackendRecord()).weights is not None:
            methods = load_methods(backend, self._bundle)
            with contextlib.ExitStack() as undo:
                for runner in methods.values():
                    undo.callback(runner.close)
                if can_write(methods, self._changes):
                    swap_weights([(backend, methods)], self._changes, None, undo.pop_all)
                    return methods
        return load_methods(backend, self.bundle)

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError(f"The model {self.name!r} is closed.", "Load it again.")

    def _any_runner(self, backend: str | None) -> Runner:
        return next(iter(self._methods_on(backend).values()))

    def _choose(self, name: str | None) -> Backend:
        if self._default is not None and name in (None, self._default.name):
            return self._default
        if name is not None:
            return get_backend(name)
        # A bundle that was built for one backend alone was asked for by that name.
        if len(self.backends) == 1:
            return get_backend(self.backends[0])
        problems = []
        for built in self.backends:
            try:
                backend = get_backend(built)
                if backend.automatic:
                    require(backend.check(), "run")
                    return backend
            except BackendError as error:
                problems.append(error)
        raise BackendError(
            " ".join(
                [f"{self.name!r} has no default backend here among {self.backends}.", *(p.cause for p in problems)]
            ),
            " ".join(dict.fromkeys(["Name a backend with backend= (--backend).", *(p.remedy for p in problems)])),
        )


def _write_state(runner: Runner, writes: Iterable[Write]) -> None:
    with runner.turn:
        for write in writes:
            runner.write_state(*write)


def _reopen(kind: type[Model], path: str, default: Backend | None) -> Model:
    return kind(Bundle.open(Path(path)), default)


def extract_libs(
    compiled: LoadedModel, dest_dir: str | os.PathLike[str], libs: str | Iterable[str] | None = None
) -> list[Path]:
    """Copy plugin libraries into `dest_dir`. `libs` names backends; None and "all" mean each one."""
    if libs is None:
        libs = "all"
    names = [libs] if isinstance(libs, str) else list(libs)
    return export_libraries(compiled._bundle, Path(dest_dir), compiled.backends if "all" in names else names)
