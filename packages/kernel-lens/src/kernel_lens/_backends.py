"""What each installed backend can do on this host."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from kl_core import Backend, BackendError, Finding, backend_names, get_backend, logger, require

Need = Literal["build", "run"]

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
    """Nothing that the backend does wrong is raised."""
    owners = (entry.dist for entry in metadata.entry_points(group=_GROUP, name=name))
    package = ", ".join(f"{owner.name} {owner.version}" for owner in owners if owner)
    try:
        backend = get_backend(name)
        findings = list(backend.check())
        if not all(isinstance(finding, Finding) for finding in findings):
            raise TypeError("it must return a list of Finding")
        return Status(name, package, backend, findings)
    except BackendError as error:
        cause, fix = error.cause, error.remedy
    except (Exception, SystemExit) as error:
        cause = f"The check of the backend {name!r} failed ({type(error).__name__}: {error})."
        fix = f"Upgrade, reinstall or uninstall {package}."
    needs: tuple[Need, ...] = ("build", "run")
    return Status(name, package, None, [Finding("Backend", False, cause, need, fix) for need in needs])


def choose_backends(names: list[str] | None, needs: tuple[Need, ...]) -> list[Backend]:
    """The named ones, or else each automatic one that meets `needs`."""
    if names is not None:
        return [_usable(status_of(name), needs) for name in dict.fromkeys(names)]
    found, problems = [], []
    for status in map(status_of, backend_names()):
        try:
            if status.automatic or status.backend is None:
                found.append(_usable(status, needs))
        except BackendError as error:
            logger.info("Leaving out the backend %s. %s", status.name, error.cause)
            problems.append(error)
    if not found:
        raise BackendError(
            " ".join(["No backend is usable.", *(problem.cause for problem in problems)]),
            " ".join(dict.fromkeys(problem.remedy for problem in problems))
            or "Install one: `pip install '.[ort]'` in the checkout.",
        )
    return found


def _usable(status: Status, needs: tuple[Need, ...]) -> Backend:
    if status.backend is None:
        raise BackendError(status.findings[0].detail, status.findings[0].fix)
    require(status.findings, *needs)
    return status.backend
