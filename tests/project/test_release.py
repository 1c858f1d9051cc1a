"""What was written for the last release still runs: its examples, the code in its manual, and what it has stored."""

import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch

import kernel_lens as kl
from kl_llm import LLM
from server.harness import Server, why_not_installed

RELEASE = "00182c2"
FORMAT_1_RELEASE = "ced5f30efc52"
ROOT = Path(__file__).parents[2]


def check_out(commit, folder):
    """Write the tree of a commit, from this repository's history."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {commit}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return check_out(RELEASE, tmp_path_factory.mktemp("release"))


def python(*arguments, cwd, path=()):
    variables = {"PYTHONPATH": os.pathsep.join([*map(str, path), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def run_in_release(tree, script, cwd):
    """Run a script on the packages and test helpers of that tree, and not on today's."""
    python("-c", script, cwd=cwd, path=[*tree.glob("packages/*/src"), tree / "tests"])


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "name", ["quickstart", "softmax", "matmul", "attention", "nms", pytest.param("liger_llama", marks=pytest.mark.gpu)]
)
@pytest.mark.slow(keep_every=6)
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
        module = example / "src/kl_evaluator/__init__.py"  # It needs the changelog's upgrade step.
        module.write_text(module.read_text().replace("schema_version = 1", "schema_version = 2"))
        project, tests = ((example / name).read_text() for name in ("pyproject.toml", "tests/test_conformance.py"))
    entry = re.search(r'kernel_lens\.backends"\]\n(\w+) = "(.*)"', project)
    (info / "entry_points.txt").write_text(f"[kernel_lens.backends]\n{entry[1]} = {entry[2]}\n")
    (tmp_path / "test_backend.py").write_text(tests)
    assert re.search(r"\d\d passed", python("-m", "pytest", "-q", cwd=tmp_path, path=[tmp_path, example / "src"]))


STORE_IN_FORMAT_1 = """
import sys, torch, kernel_lens as kl, kl_core
assert kl_core.FORMAT_VERSION == 1
kl.compile(torch.nn.Linear(8, 4), torch.ones(6, 8), backends=["reference"]).export("plain")
from kernels import scaled
from support import compile_function
compile_function(lambda x: scaled(x.sin(), 3.0) + 1, [torch.ones(6, 8)]).export("launch")
"""


def test_bundles_of_format_1_open_and_run(tmp_path, tmp_path_factory):
    run_in_release(check_out(FORMAT_1_RELEASE, tmp_path_factory.mktemp("format-1")), STORE_IN_FORMAT_1, tmp_path)
    x, launch = torch.randn(6, 8), kl.load(tmp_path / "launch")
    assert kl.load(tmp_path / "plain")(x).shape == (6, 4) and launch.generated_kernels == []
    torch.testing.assert_close(launch(x), x.sin() * 3 + 1)


STORE_BUNDLES = """
import torch, kernel_lens as kl, kl_core
from kernels import scaled
assert kl_core.FORMAT_VERSION == 2

class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.arange(40.0).view(10, 4))
        self.register_buffer("total", torch.ones(4))

    def forward(self, token):
        self.total += torch.nn.functional.embedding(token, self.table).sin().sum(0)
        return scaled(self.total, 3.0)

rows = ({0: torch.export.Dim("rows", min=2, max=8)},)
tally = kl.compile(Tally(), torch.tensor([1, 2, 3]), "tally", "reference", dynamic_shapes=rows)
tally.export("tally")
tally.export("models", "triton-server-python", max_sequences=2)

linear = torch.nn.Linear(4, 2)
torch.nn.init.constant_(linear.weight, 2.0)
torch.nn.init.constant_(linear.bias, 1.0)
kl.compile(linear, torch.ones(3, 4), "plain", "reference").export("plain")
"""


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    """A folder with two bundles and a server repository that the release has made."""
    folder = tmp_path_factory.mktemp("stored")
    run_in_release(release, STORE_BUNDLES, folder)
    return folder


def tally_after(*tokens):
    """What `Tally` returns once it has seen these tokens."""
    table = torch.arange(40.0).view(10, 4)
    return 3 * (1 + table[list(tokens)].sin().sum(0))


def test_its_plain_bundle_runs(stored):
    x = torch.randn(3, 4)
    with kl.load(stored / "plain") as plain:
        torch.testing.assert_close(plain(x), (2 * x.sum(1, keepdim=True) + 1).expand(3, 2))


def test_its_bundle_with_kernels_keeps_state_and_checks_indices(stored):
    with kl.load(stored / "tally") as tally:
        assert [kernel.name for kernel in tally.kernels] == ["scale"] and tally.generated_kernels
        torch.testing.assert_close(tally(torch.tensor([0, 9])), tally_after(0, 9))
        torch.testing.assert_close(tally(torch.tensor([4, 4, 7])), tally_after(0, 9, 4, 4, 7))
        with pytest.raises(kl.RunError, match="index 10 is out of range"):
            tally(torch.tensor([1, 10]))
        tally.reset_state()
        torch.testing.assert_close(tally(torch.tensor([5, 6])), tally_after(5, 6))


@pytest.mark.skipif(why_not_installed() is not None, reason=why_not_installed() or "")
def test_its_server_repository_is_served(stored, tmp_path):
    with Server(stored / "models", tmp_path / "log") as server:
        server.load("tally_python")

        def send(sequence, tokens, **flags):
            outputs = server.infer("tally_python", {"token": np.array(tokens)}, sequence_id=sequence, **flags)
            return torch.tensor(outputs["output"])

        torch.testing.assert_close(send(1, [0, 9], sequence_start=True), tally_after(0, 9))
        torch.testing.assert_close(send(2, [5, 6], sequence_start=True, sequence_end=True), tally_after(5, 6))
        torch.testing.assert_close(send(1, [4, 4, 7], sequence_end=True), tally_after(0, 9, 4, 4, 7))


STORE_LANGUAGE_MODEL = """
import kernel_lens as kl, kl_llm
from corpus import language_models as tiny
assert not hasattr(kl_llm.Config, "temperature")
model = tiny.llama(num_hidden_layers=1).eval()
model.generation_config.do_sample = True
options = {"backends": "reference", "optimize": False, "validate": False}
kl.compile_causal_lm(model, max_batch=1, max_length=16, **options).export("chat")
"""


def test_its_language_model_generates_as_it_did(release, tmp_path):
    """It stays greedy, though its checkpoint asks for sampling."""
    pytest.importorskip("transformers")
    if metadata.version("transformers") >= "5.19":
        pytest.skip("needs a transformers that the release supports")
    from corpus import language_models as tiny
    from uncompiled import assert_generates_alike

    run_in_release(release, STORE_LANGUAGE_MODEL, tmp_path)
    with LLM(kl.load(tmp_path / "chat")) as llm:
        assert_generates_alike(llm, tiny.llama(num_hidden_layers=1).eval(), tiny.prompts(5), 3)
        assert llm.generate([1], 2, temperature=9.0, seed=1) != llm.generate([1], 2)
