"""Checks the distributions that the `wheels` session built: check_dist.py DIST"""

import sys
import tarfile
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import tomllib
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def reachable(requirements, extra, wheels):
    """The names of all that installing these requirements with this extra asks for."""
    names = set()
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            names.add(requirement.name)
            for wanted in requirement.extras or [""]:
                names |= reachable(wheels.get(requirement.name, []), wanted, wheels)
    return names


def check_package(package, dist):
    """Gives the wheel's requirements."""
    stem = package.name.replace("-", "_")
    (wheel,), (sdist,) = dist.glob(f"{stem}-*.whl"), dist.glob(f"{stem}-*.tar.gz")
    source = package / "src"
    files = {f.relative_to(source).as_posix() for f in source.rglob("*") if f.is_file() and f.suffix != ".pyc"}
    with zipfile.ZipFile(wheel) as archive, tarfile.open(sdist) as tar:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files, wheel
        assert f"{stem}/py.typed" in files, wheel
        assert all(member.isfile() for member in tar), sdist
        (info,) = (path for path in zipfile.Path(archive).iterdir() if path.name.endswith(".dist-info"))
        assert (info / "licenses/LICENSE").read_text() == (ROOT / "LICENSE").read_text(), wheel
        return PathDistribution(info).requires


def main(dist):
    wheels = {package.name: check_package(package, dist) for package in ROOT.glob("packages/*/")}
    assert len(wheels) == 7
    installer = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {"ort": {"onnxruntime"}, "trt": {"tensorrt"}, "llm": {"transformers", "tokenizers"}}
    heavy = set().union(*extras.values())
    for extra, runtimes in (extras | {"all": heavy}).items():
        listed = [*installer["dependencies"], *installer["optional-dependencies"][extra]]
        by_path = [line.replace("{root:uri}", ROOT.as_uri()) for line in listed]
        for requirements in (by_path, [f"kernel-lens[{extra}]"]):
            names = reachable(requirements, "", wheels)
            assert {name.split("-")[0] for name in names} & heavy == runtimes, (extra, names)
            # A sibling that the installer did not list would be looked for on the index.
            assert names & set(wheels) == {Requirement(line).name for line in by_path} & set(wheels), (extra, names)
    print(f"{len(wheels)} wheels and sdists are complete, and each extra names its runtimes.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
