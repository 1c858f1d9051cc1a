"""Reads our headers, and runs a program that compares what they declare with a runtime's headers."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

import kl_codegen


@dataclass
class Struct:
    name: str
    fields: list[str]
    methods: list[tuple[str, int]]  # The virtual functions that it adds, with their numbers of parameters.


def structs(header: Path) -> list[Struct]:
    text, found = re.sub(r"//.*", "", header.read_text()), []
    for name, body in re.findall(r"\bstruct (?:alignas\(\d+\) )?(\w+)[^;{]*\{(.*?)\n\};", text, re.DOTALL):
        virtuals = re.findall(r"virtual [^~(;]*?(\w+)\(([^)]*)\)", body)
        members = re.findall(
            r"^  (?! |virtual|static)(?:[^(\n]*?(\w+)(?:\[\d+\])?|[^(\n]*\(\*(\w+)\)\(.*\));", body, re.M
        )
        methods = [(method, parameters.count(",") + bool(parameters)) for method, parameters in virtuals]
        found.append(Struct(name, [plain or pointer for plain, pointer in members], methods))
    return found


def constants(header: Path) -> list[str]:
    return re.findall(r"\b(k[A-Z]\w*) =", "".join(re.findall(r"^constexpr .*", header.read_text(), re.M)))


def header_folders(variable: str, file: str) -> list:
    """Test parameters: each folder that holds `file`, at or below those that `variable` lists."""
    roots = [Path(root) for root in os.environ.get(variable, "").split(os.pathsep) if root]
    if not roots:
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{variable} names no folder with {file}"))]
    folders = []
    for root in roots:
        found = sorted(path.parent for path in root.rglob(file))
        assert found, f"{variable} names {root}, which has no {file}"
        folders += found
    return [pytest.param(folder, id=folder.name) for folder in folders]


def edited_copy(include: Path, folder: Path, file: str, old: str, new: str) -> Path:
    copy = Path(shutil.copytree(include, folder / "edited"))
    text = (copy / file).read_text()
    assert old in text
    (copy / file).write_text(text.replace(old, new, 1))
    return copy


def mismatches(preamble: str, checks: list[str], includes: list[Path], folder: Path) -> list[str]:
    body = "".join(f"  {check};\n" for check in checks)
    source = f'#include "compare.h"\n{preamble}\nint main() {{\n{body}  printf("%d checks\\n", checks);\n}}\n'
    (folder / "probe.cpp").write_text(source)
    paths = [f"-I{path}" for path in (Path(__file__).parent, *includes)]
    command = [*kl_codegen.find_compiler(), "-std=c++17", "-w", "-fno-access-control", *paths, "probe.cpp", "-ldl"]
    built = subprocess.run([*command, "-o", "probe"], cwd=folder, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr[:4000]
    *lines, total = subprocess.run([folder / "probe"], capture_output=True, text=True, check=True).stdout.splitlines()
    assert int(total.split()[0]) >= len(checks)
    return lines
