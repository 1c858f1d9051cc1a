"""What each installed backend can do on this host, which ones a compile uses, and with which options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from kl_core import Backend, BackendError, Finding, UsageError, backend_names, get_backend, logger, require

Need = Literal["build", "run"]
BackendOptions = Mapping[str, Mapping[str, object]]
"""The options of each backend, under its name."""

_GROUP = "kernel_lens.backends"


@dataclass(frozen=True)
class Status:
    """What one installed backend can do on this host.

    `backend` is None if it cannot be loaded, and its findings then say why.
    """

    name: str
    package: str
    backend: Backend | None
    findings: list[Finding]

    @property
    def automatic(self) -> bool:
        return self.backend is not None and bool(self.backend.automatic)

    def missing(self, *needs: Need) -> list[Finding]:
        return [finding for finding in self.findings if not finding.ok and finding.needed_to in needs]


def status_of(name: str) -> Status:
    """Load and check a backend. Whatever it does wrong becomes a finding, and is not raised."""
    owners = (entry.dist for entry in metadata.entry_points(group=_GROUP, name=name))
    package = ", ".join(f"{owner.name} {owner.version}" for owner in owners if owner)
    try:
        backend = get_backend(name)
        findings = list(backend.check())
        if not all(isinstance(finding, Finding) for finding in findings):
            raise TypeError("it must return a list of Finding")
        return Status(name, package, backend, findings)
    except BackendError as error:
        cause = error.cause
        fix = error.remedy
    except (Exception, SystemExit) as error:
        cause = f"The check of the backend {name!r} failed ({type(error).__name__}: {error})."
        fix = f"Upgrade, reinstall or uninstall {package}."
    needs: tuple[Need, ...] = ("build", "run")
    return Status(name, package, None, [Finding("Backend", False, cause, need, fix) for need in needs])


def choose_backends(names: list[str] | None, needs: tuple[Need, ...]) -> list[Backend]:
    """The backends of these names, which must all meet `needs`. With no names, each automatic one that does."""
    if names is not None:
        return [_usable(status_of(name), needs) for name in dict.fromkeys(names)]
    found = []
    problems = []
    for status in map(status_of, backend_names()):
        try:
            if status.automatic or status.backend is None:
                found.append(_usable(status, needs))
        except BackendError as error:
            logger.info("Leaving out the backend %s. %s", status.name, error.cause)
            problems.append(error)
    if not found:
        causes = [problem.cause for problem in problems]
        remedies = dict.fromkeys(problem.remedy for problem in problems)
        raise BackendError(
            " ".join(["No backend is usable.", *causes]),
            " ".join(remedies) or "Install one: `pip install '.[ort]'` in the checkout.",
        )
    return found


def _usable(status: Status, needs: tuple[Need, ...]) -> Backend:
    if status.backend is None:
        raise BackendError(status.findings[0].detail, status.findings[0].fix)
    require(status.findings, *needs)
    return status.backend


def options_by_backend(backend_options: BackendOptions | None, plugin_api: str) -> BackendOptions:
    """Check these two arguments of `compile`, and make `plugin_api` an option of the backend "tensorrt".

    If both arguments give that option, the value in `backend_options` wins.
    """
    if plugin_api not in ("auto", "v2", "v3"):
        raise UsageError(f"plugin_api={plugin_api!r} is unknown.", 'Use "auto", "v2" or "v3".')
    if backend_options is None:
        backend_options = {}
    if not _maps_backends_to_options(backend_options):
        raise UsageError(
            f"backend_options={backend_options!r:.200} is not valid.",
            f"Map any of {backend_names()} to a dict of that backend's options.",
        )
    options = dict(backend_options)
    if plugin_api != "auto":
        options["tensorrt"] = {"plugin_api": plugin_api, **options.get("tensorrt", {})}
    return options


def _maps_backends_to_options(given: object) -> bool:
    if not isinstance(given, Mapping):
        return False
    return all(name in backend_names() and isinstance(options, Mapping) for name, options in given.items())
