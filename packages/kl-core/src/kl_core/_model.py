"""A compiled model, ready to run on its backends."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from kl_core._backend.protocol import Backend, require
from kl_core._backend.registry import get_backend, require_backend_name
from kl_core._errors import BackendError, UsageError
from kl_core._run.runner import Bound, Runner
from kl_core._store.bundle import Bundle
from kl_core._store.export import export_bundle, export_libraries, export_library
from kl_core._store.triton_server import export_repository

Model = TypeVar("Model", bound="LoadedModel")


class LoadedModel:
    """A bundle and its runners, which load on first use. Any number of threads may share it.

    `default` is the backend for calls that name none. Left out, it is the first of the bundle's
    that may be chosen automatically.
    """

    def __init__(self, bundle: Bundle, default: Backend | None = None) -> None:
        self.bundle = bundle
        self._default = default
        self._runners: dict[str | None, Runner] = {}
        self._lock = threading.RLock()
        self._closed = False

    @property
    def name(self) -> str:
        return self.bundle.manifest.name

    @property
    def path(self) -> Path:
        return self.bundle.path

    @property
    def backends(self) -> list[str]:
        """The backends that the bundle was built for."""
        return list(self.bundle.manifest.backends)

    def run(
        self, inputs: Any, backend: str | None = None, *, kwargs: Mapping[str, Any] | None = None, stream: Any = None
    ) -> Any:
        """What the module returns for `inputs` and `kwargs`, in new arrays, ordered on `stream`."""
        try:
            runner = self._runners.get(backend)
        except TypeError:  # It cannot be hashed, so it is no name, which `runner` says.
            runner = None
        return (runner or self.runner(backend)).run(inputs, kwargs, stream)

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        return (self._runners.get(None) or self.runner()).run(inputs, kwargs)

    def bind(
        self,
        inputs: Any,
        backend: str | None = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        outputs: Any = None,
        stream: Any = None,
    ) -> Bound:
        """Fix the buffers of a call, for a serving loop. Calling the result does nothing but launch."""
        return self.runner(backend).bind(inputs, kwargs, outputs, stream)

    def runner(self, backend: str | None = None) -> Runner:
        if backend is not None:
            require_backend_name(backend)
        with self._lock:
            if self._closed:
                raise UsageError(f"The model {self.name!r} is closed.", "Load it again.")
            if backend not in self._runners:
                chosen = self._choose(backend)
                if chosen.name not in self._runners:
                    require(chosen.check(), "run")
                    self._runners[chosen.name] = chosen.load(self.bundle)
                self._runners[backend] = self._runners[chosen.name]
            return self._runners[backend]

    def warm_up(self, shapes: Iterable[Any], backend: str | None = None) -> None:
        """Load the model and capture its CUDA graphs for these calls, so that none of them has to later.

        Each item of `shapes` maps the dynamic sizes' names to values, or lists a shape for each input.
        The model runs on zeros, and its state stays as it is.
        """
        self.runner(backend).warm_up(shapes)

    def stop_capturing(self, backend: str | None = None) -> None:
        """From now on, shapes that have a CUDA graph are replayed and others run plainly.

        With a driver older than 580, a capture fails any other thread's wait for the whole device.
        """
        self.runner(backend).stop_capturing()

    def reset_state(self) -> None:
        """Give the buffers that `forward` updates the values that they had when compiling."""
        with self._lock:
            for runner in set(self._runners.values()):
                runner.reset_state()

    def export(
        self,
        dir: str | os.PathLike[str],
        format: Literal["bundle", "triton-server"] = "bundle",
        *,
        backend: str | None = None,
    ) -> Path:
        """Copy the bundle to `dir`, or add the model to a Triton Inference Server repository there.

        The repository gets one model for each backend, or only `backend`'s. Nothing but an earlier
        export is ever replaced.
        """
        if backend is not None:
            require_backend_name(backend)
        if format == "triton-server":
            return export_repository(self.bundle, Path(dir), backend)
        if format != "bundle":
            raise UsageError(f"format={format!r} is unknown.", 'Use "bundle" or "triton-server".')
        if backend is not None:
            raise UsageError("A bundle is exported with all of its backends.", "Leave backend= out.")
        return export_bundle(self.bundle, Path(dir))

    def export_library(self, path: str | os.PathLike[str], backend: str | None = None) -> Path:
        """Copy one backend's plugin library to the file `path`."""
        if backend is not None:
            require_backend_name(backend)
        elif self._default is not None:
            backend = self._default.name
        return export_library(self.bundle, Path(path), backend)

    def close(self) -> None:
        """Wait for the runs under way, free the runtimes' memory, and let the cache drop the bundle."""
        with self._lock:
            self._closed = True
            self.bundle = dataclasses.replace(self.bundle, hold=None)
            while self._runners:
                self._runners.popitem()[1].close()

    def __enter__(self: Model) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model pickles as its path. The copy loads the bundle there, with fresh state."""
        return _reopen, (type(self), str(self.path), self._default)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, backends={self.backends})"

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
            " ".join([f"None of {self.backends} runs {self.name!r} unasked here.", *(p.cause for p in problems)]),
            " ".join(dict.fromkeys(["Name a backend with backend=.", *(p.remedy for p in problems)])),
        )


def _reopen(kind: type[Model], path: str, default: Backend | None) -> Model:
    return kind(Bundle.open(Path(path)), default)


def extract_libs(
    compiled: LoadedModel, dest_dir: str | os.PathLike[str], libs: str | Iterable[str] | None = None
) -> list[Path]:
    """Copy plugin libraries into `dest_dir`. `libs` names backends; None and "all" mean each one."""
    names = ["all"] if libs is None else [libs] if isinstance(libs, str) else list(libs)
    return export_libraries(compiled.bundle, Path(dest_dir), compiled.backends if "all" in names else names)
