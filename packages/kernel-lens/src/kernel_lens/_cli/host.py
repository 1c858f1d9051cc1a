"""`doctor` and `backends`: what this host has."""

from __future__ import annotations

import dataclasses
import enum
import platform
import sys
import sysconfig
from pathlib import Path
from typing import Annotated, Any

import typer

from kernel_lens._backends import Need, Status, status_of
from kernel_lens._cli.output import Json, print_json, print_table, say, verdict
from kl_core import Finding, KernelLensError, backend_names, cache_dir, find_gpu, staging


class Purpose(str, enum.Enum):
    """The half of the work that `doctor` checks."""

    build = "build"
    run = "run"


def doctor(
    backend: Annotated[
        list[str] | None, typer.Option("--backend", "-b", help="A backend that must work. Repeat it for several.")
    ] = None,
    to: Annotated[Purpose | None, typer.Option(help="Check only what building, or running, needs.")] = None,
    as_json: Json = False,
) -> None:
    """Show what was found, what is missing, and the fix.

    The exit code is 0 if each named backend can work. With none named, one that is chosen automatically must.
    """
    needs: tuple[Need, ...] = ("build", "run") if to is None else (to.value,)
    statuses = [_diagnosed(status_of(name)) for name in dict.fromkeys(backend or backend_names())]
    sections = {"host": _host_findings() if "build" in needs else []}
    for status in statuses:
        sections[f"backend {status.name}"] = [finding for finding in status.findings if finding.needed_to in needs]
    host_ok = all(finding.ok for finding in sections["host"])
    usable = [status for status in statuses if host_ok and not status.missing(*needs)]
    ok = usable == statuses if backend else any(status.automatic for status in usable)
    if as_json:
        findings = []
        for part, section in sections.items():
            findings += [{"part": part, **dataclasses.asdict(finding)} for finding in section]
        print_json({"ok": ok, "usable": [status.name for status in usable], "findings": findings})
    else:
        _print_findings(sections)
        say(f"\nReady to {' and '.join(needs)}: {', '.join(status.name for status in usable) or 'no backend'}.")
        if usable and not ok and not backend:
            say("None of them is chosen automatically, so pass --backend to this command and to compile.")
    raise typer.Exit(0 if ok else 1)


def _diagnosed(status: Status) -> Status:
    """Add the findings of the backend's optional method `diagnose`, which only `doctor` asks for."""
    try:
        more: list[Finding] = getattr(status.backend, "diagnose", list)()
    except Exception as error:  # It may be a third party's.
        more = [Finding("Diagnosis", False, f"{type(error).__name__}: {error}", "run", f"Reinstall {status.package}.")]
    return dataclasses.replace(status, findings=[*status.findings, *more])


def _print_findings(sections: dict[str, list[Finding]]) -> None:
    rows = []
    fixes = {}
    for part, findings in sections.items():
        for position, finding in enumerate(findings):
            heading = part if position == 0 else ""
            state = verdict("ok" if finding.ok else "missing", finding.ok)
            rows.append((heading, finding.subject, finding.needed_to, state, finding.detail))
            if not finding.ok and finding.fix:
                fixes[finding.fix] = finding.subject
    print_table(("Part", "What", "Needed to", "State", "Detail"), rows)
    if fixes:
        say()
    for fix, subject in fixes.items():
        say(f"Fix ({subject}): {fix}")


def _python_header() -> Finding:
    """Look for Python.h. Triton compiles its launcher against it, so `compile` needs it wherever there is a GPU."""
    scheme = sysconfig.get_default_scheme()
    # Debian's own scheme names a folder under /usr/local that holds no headers. Triton passes over it too.
    header = Path(sysconfig.get_path("include", "posix_prefix" if scheme == "posix_local" else scheme), "Python.h")
    if header.is_file():
        return Finding("Python.h", True, str(header), "build")
    fix = f"Install Python's headers, as with `apt install python3.{sys.version_info.minor}-dev`."
    if find_gpu() is None:
        return Finding("Python.h", True, f"{header} is missing. Only compiling on a GPU needs it. {fix}", "build")
    return Finding("Python.h", False, f"{header} is missing, so Triton cannot launch a kernel", "build", fix)


def _host_findings() -> list[Finding]:
    findings = [Finding("Python", True, f"{platform.python_version()} at {sys.executable}", "build")]
    findings.append(_python_header())
    try:
        from kl_trace import REQUIREMENTS

        for library in REQUIREMENTS:
            detail = f"{library.version} at {sys.modules[library.module].__path__[0]}"
            if not library.is_tested:
                detail += f". This version is not tested. If a model fails: {library.remedy}"
            findings.append(Finding(library.title, True, detail, "build"))
    except KernelLensError as error:
        findings.append(Finding("PyTorch and Triton", False, error.cause, "build", error.remedy))
    except Exception as error:  # A broken install of torch can raise anything.
        fix = "Install PyTorch and Triton: `pip install .` in the checkout."
        findings.append(Finding("PyTorch and Triton", False, f"{type(error).__name__}: {error}", "build", fix))
    try:
        with staging():
            return [*findings, Finding("Cache", True, str(cache_dir()), "build")]
    except KernelLensError as error:
        return [*findings, Finding("Cache", False, error.cause, "build", error.remedy)]


def backends(as_json: Json = False) -> None:
    """List the installed backends, and why any of them cannot be used."""
    listed = [_describe(status_of(name)) for name in backend_names()]
    if as_json:
        print_json(listed)
        return
    rows = []
    for one in listed:
        builds = verdict(_yes_or_no(one["builds"]), one["builds"])
        runs = verdict(_yes_or_no(one["runs"]), one["runs"])
        rows.append((one["name"], one["package"], _yes_or_no(one["automatic"]), builds, runs, one["reason"]))
    print_table(("Backend", "Package", "Automatic", "Builds", "Runs", "Reason"), rows)


def _yes_or_no(holds: bool) -> str:
    return "yes" if holds else "no"


def _describe(status: Status) -> dict[str, Any]:
    reasons = []
    for finding in status.missing("build", "run"):
        reasons.append(f"{finding.subject}: {finding.detail}" if status.backend else finding.detail)
    return {
        "name": status.name,
        "package": status.package,
        "automatic": status.automatic,
        "builds": not status.missing("build"),
        "runs": not status.missing("run"),
        "reason": "; ".join(dict.fromkeys(reasons)),
    }
