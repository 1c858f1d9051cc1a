"""What a backend implements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from kl_core._findings import Finding
from kl_core._run.runner import Runner
from kl_core._spec.manifest import BackendRecord, Manifest
from kl_core._store.bundle import Bundle


@dataclass(frozen=True)
class BuildRequest:
    """What a backend is given to build one graph.

    `root` holds the graph, its weights and `kernels/`. The backend writes only into `folder`. `for_this_host` says that
    this machine has a GPU that the bundle runs on. Otherwise, a step that needs the target waits for the first load
    there.

    This is graph `graph_number` of at most `graph_count`, which share their weights. `options` are those that the
    user gave for this backend.
    """

    root: Path
    folder: Path
    manifest: Manifest
    for_this_host: bool
    graph_number: int = 0
    graph_count: int = 1
    options: Mapping[str, object] = field(default_factory=dict)


@runtime_checkable
class Backend(Protocol):
    """An entry point in the group `kernel_lens.backends` names a class like this one.

    `schema_version` is the `SCHEMA_VERSION` that it was written for. Unless it is `automatic`, it
    is built and run only when asked for by name.

    It may have a method `diagnose()`, which gives more findings. Only `doctor` asks for those, so they stop no model.
    """

    name: str
    schema_version: int
    automatic: bool

    def check(self) -> list[Finding]:
        """Look for what building and running need. A miss is a finding, never an exception."""

    def build(self, request: BuildRequest) -> BackendRecord:
        """Write this backend's files, or raise a `KernelLensError` naming what it cannot do."""

    def load(self, bundle: Bundle) -> Runner:
        """A runner for the bundle, which may be read-only."""
