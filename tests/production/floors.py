"""The packages' requirements, for the session `floors`.

floors.py list PACKAGE...     prints those of these packages and of their extras
floors.py check PYTHON...     fails unless each one's oldest release is installed for one of these Pythons
"""

import json
import subprocess
import sys
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

PACKAGES = {file.parent.name: file for file in Path(__file__).parents[2].glob("packages/*/pyproject.toml")}
# TensorRT comes from NVIDIA's own index, and the tests of kl-trt load its oldest release.
LEFT_OUT = {*PACKAGES, "tensorrt"}
INSTALLED = "import importlib.metadata as m, json; print(json.dumps({d.name: d.version for d in m.distributions()}))"


def requirements(package, skipped_extras=()):
    project = tomllib.loads(PACKAGES[package].read_text())["project"]
    extras = [lines for name, lines in project.get("optional-dependencies", {}).items() if name not in skipped_extras]
    found = [Requirement(line) for lines in (project["dependencies"], *extras) for line in lines]
    return [requirement for requirement in found if requirement.name not in LEFT_OUT]


def is_floor(requirement, version):
    """`>=1.23` takes any 1.23.x, since the first ones may have no wheel for a Python."""
    (floor,) = (Version(part.version).release for part in requirement.specifier if part.operator == ">=")
    return Version(version).release[: len(floor)] == floor


def check(pythons):
    environments = [json.loads(subprocess.check_output([python, "-c", INSTALLED])) for python in pythons]
    installed = [(canonicalize_name(name), version) for found in environments for name, version in found.items()]
    untried = [
        f"{requirement} of {package}"
        for package in PACKAGES
        for requirement in requirements(package)
        if not any(name == requirement.name and is_floor(requirement, version) for name, version in installed)
    ]
    if untried:
        sys.exit(f"These floors cannot be installed beside the rest, so raise them: {', '.join(untried)}.")


if __name__ == "__main__":
    command, *names = sys.argv[1:]
    if command == "check":
        check(names)
    else:  # The extra `cuda` only adds NVIDIA's libraries, and `build` is for a host that compiles.
        skipped = ("cuda",) if "kl-trace" in names else ("cuda", "build")
        print(*(requirement for name in names for requirement in requirements(name, skipped)), sep="\n")
