"""What a host has or lacks, as `doctor` reports it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kl_core._errors import BackendError

Need = Literal["build", "run"]


@dataclass(frozen=True)
class Finding:
    """One thing that a backend looked for. `detail` says what was found and where, or what was tried."""

    subject: str
    ok: bool
    detail: str
    needed_to: Need
    fix: str = ""


def require(findings: list[Finding], *needs: Need) -> None:
    """Raise if something that is needed is missing."""
    missing = [finding for finding in findings if not finding.ok and finding.needed_to in needs]
    if missing:
        raise BackendError(
            " ".join(f"{finding.subject}: {finding.detail.rstrip('.')}." for finding in missing),
            " ".join(dict.fromkeys(finding.fix for finding in missing)),
        )
