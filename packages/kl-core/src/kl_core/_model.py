"""A compiled model, ready to run on its backends."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from kl_core._backend import Backend, require
from kl_core._bundle import Bundle
from kl_core._errors import BackendError, UsageError
from kl_core._registry import get_backend
from kl_core._runner import Bound, Runner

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
        return (self._runners.get(backend) or self.runner(backend)).run(inputs, kwargs, stream)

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

    def reset_state(self) -> None:
        """Give the buffers that `forward` updates the values that they had when compiling."""
        with self._lock:
            for runner in set(self._runners.values()):
                runner.reset_state()

    def close(self) -> None:
        """Wait for the runs under way, and free the runtimes' memory."""
        with self._lock:
            self._closed = True
            while self._runners:
                self._runners.popitem()[1].close()

    def __enter__(self: Model) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
