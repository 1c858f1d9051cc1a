"""What was written for the last release runs unchanged: its examples, the code in its manual, and its bundles."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kernel_lens as kl

RELEASE = "ced5f30efc52"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its tree, from this repository's history."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def python(*arguments, cwd, path=()):
    variables = {"PYTHONPATH": os.pathsep.join([*map(str, path), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "name", ["quickstart", "softmax", "matmul", "attention", pytest.param("liger_llama", marks=pytest.mark.gpu)]
)
@pytest.mark.slow(keep_every=5)
def test_its_examples(name, release, tmp_path):
    assert re.search("matches|of eager's", python(release / "examples" / f"{name}.py", cwd=tmp_path))


@pytest.mark.parametrize(
    ("page", "printed"), [("docs/api.md", "launch 0, of 'gate'"), ("packages/kernel-lens/README.md", "tensor([[")]
)
def test_its_manuals_python(page, printed, release, tmp_path):
    (tmp_path / "script.py").write_text("\n".join(blocks(release / page, "python")))
    assert printed in python("script.py", cwd=tmp_path)


def test_its_manuals_commands(release, tmp_path):
    (tmp_path / "doubler.py").write_text(*blocks(release / "docs/cli.md", "python"))
    commands = [shlex.split(line)[1:] for line in "".join(blocks(release / "docs/cli.md", "sh")).splitlines()]
    script = f"from kernel_lens._cli import app\nfor one in {commands}: assert not app(one, standalone_mode=False), one"
    assert len(commands) > 5 and "Compiled" in python("-c", script, cwd=tmp_path)


@pytest.mark.parametrize("source", ["manual", "example"])
@pytest.mark.slow(keep_every=2)
def test_its_backends_conform(source, release, tmp_path):
    (info := tmp_path / "backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: backend\nVersion: 1\n")
    example = release / "examples" / "custom_backend"
    if source == "manual":
        backend, tests = blocks(release / "docs/backends.md", "python")
        (project,) = blocks(release / "docs/backends.md", "toml")
        (tmp_path / "my_backend.py").write_text(backend)
    else:
        project, tests = ((example / name).read_text() for name in ("pyproject.toml", "tests/test_conformance.py"))
    entry = re.search(r'kernel_lens\.backends"\]\n(\w+) = "(.*)"', project)
    (info / "entry_points.txt").write_text(f"[kernel_lens.backends]\n{entry[1]} = {entry[2]}\n")
    (tmp_path / "test_backend.py").write_text(tests)
    assert re.search(r"\d\d passed", python("-m", "pytest", "-q", cwd=tmp_path, path=[tmp_path, example / "src"]))


MAKE_BUNDLE = """
import sys, torch, kernel_lens as kl, kl_core
assert kl_core.FORMAT_VERSION == 1
kl.compile(torch.nn.Linear(8, 4), torch.ones(6, 8), backends=["reference"]).export("plain")
from kernels import scaled
from support import compile_function
compile_function(lambda x: scaled(x.sin(), 3.0) + 1, [torch.ones(6, 8)]).export("launch")
"""


def test_its_bundles_open_and_run(release, tmp_path):
    python("-c", MAKE_BUNDLE, cwd=tmp_path, path=[*release.glob("packages/*/src"), release / "tests"])
    x, launch = torch.randn(6, 8), kl.load(tmp_path / "launch")
    assert kl.load(tmp_path / "plain")(x).shape == (6, 4) and launch.generated_kernels == []
    torch.testing.assert_close(launch(x), x.sin() * 3 + 1)
