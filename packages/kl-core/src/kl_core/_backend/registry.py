"""Finds backends through entry points. Each is imported only when it is asked for."""

from __future__ import annotations

from importlib import metadata

from kl_core._backend.protocol import Backend
from kl_core._errors import BackendError, UsageError
from kl_core._spec.kernel import SCHEMA_VERSION

ENTRY_POINT_GROUP = "kernel_lens.backends"


def backend_names() -> list[str]:
    """The installed backends, none of which this imports."""
    return sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names)


def require_backend_name(name: object) -> None:
    """Raise unless `name` is a text."""
    if not isinstance(name, str):
        raise UsageError(f"Expected the name of one backend, got {name!r:.60}.", f"Pass one of {backend_names()}.")


def get_backend(name: str) -> Backend:
    """The installed backend of this name."""
    require_backend_name(name)
    entries = {entry.value: entry for entry in metadata.entry_points(group=ENTRY_POINT_GROUP, name=name)}
    if not entries:
        raise BackendError(
            f"No backend named {name!r} is installed. Installed: {', '.join(backend_names()) or 'none'}.",
            "Check the name, or install its package by its path in a checkout: packages/kl-ort for onnx, and "
            "packages/kl-trt for tensorrt. reference comes with kernel-lens itself, and needs torch.",
        )
    if len(entries) > 1:
        raise BackendError(
            f"Several packages register the backend {name!r}: {', '.join(sorted(entries))}.",
            "Uninstall all but one.",
        )
    (entry,) = entries.values()
    repair = f"Upgrade, reinstall or uninstall {entry.dist.name if entry.dist else entry.module}."
    try:
        backend = entry.load()()
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise BackendError(f"The backend {name!r} failed to load ({cause}).", repair) from error
    version = getattr(backend, "schema_version", None)
    if type(version) is not int or version != SCHEMA_VERSION:
        raise BackendError(
            f"The backend {name!r} wants schema version {version}, and this kl-core has {SCHEMA_VERSION}.",
            repair,
        )
    if not isinstance(backend, Backend) or backend.name != name:
        raise BackendError(f"{entry.value} does not implement a backend named {name!r}.", repair)
    return backend
