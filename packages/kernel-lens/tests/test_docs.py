"""The manual's code runs, and it describes what exists."""

import ast
import dataclasses
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
import torch
import typer
from typer.testing import CliRunner

import cpp_example
import kernel_lens as kl
import kl_llm
from kernel_lens import testing
from kernel_lens._cli import app

ROOT = Path(__file__).parents[3]
PAGES = sorted(
    str(page.relative_to(ROOT))
    for pattern in ("*.md", "docs/*.md", "packages/*/README.md")
    for page in ROOT.glob(pattern)
)
API_PAGES = ["docs/api.md", "docs/calls.md", "docs/checking.md"]
PUBLIC = """
    BackendError Bound BuildError BundleError Check CompiledModel DeviceArray ExpressionError InputError Kernel
    KernelLensError KernelSpec Method Profile Profiler RunError TraceError UsageError ValidationError Verification
    compile compile_causal_lm extract_libs jit load may_be_empty set_verbose
"""


def blocks(page, language):
    found = re.findall(f"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert found
    return found


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.mark.parametrize(
    ("pages", "printed"),
    [
        (API_PAGES, "launch 0, of 'gate'"),
        (["docs/dynamic-shapes.md"], "outside the compiled range"),
        (["README.md"], "agrees"),
        (["packages/kernel-lens/README.md"], "tensor([["),
    ],
)
def test_the_python_examples_run(folder, capsys, pages, printed):
    (folder / "script.py").write_text("\n".join(block for page in pages for block in blocks(page, "python")))
    runpy.run_path(str(folder / "script.py"))
    assert printed in capsys.readouterr().out


def test_the_quantised_example_runs(folder):
    pytest.importorskip("torchao")
    (folder / "script.py").write_text(*blocks("docs/quantised.md", "python"))
    assert runpy.run_path(str(folder / "script.py"))["compiled"].generated_kernels


def run_commands(text):
    for line in text.splitlines():
        program, *arguments = shlex.split(line)
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert (program, result.exit_code) == ("kernel-lens", 0) and result.stdout, result.output


def test_the_guide_to_new_weights_runs(folder):
    pytest.importorskip("safetensors")
    exec(*blocks("docs/weights.md", "python"), {})
    run_commands(*blocks("docs/weights.md", "sh"))
    assert (folder / "deploy-v3/weights.bin").read_bytes() != (folder / "deploy-v2/weights.bin").read_bytes()


def test_the_guide_to_the_drop_in_runs(folder):
    exec("\n".join(blocks("docs/drop-in.md", "python")), {})
    assert (folder / "deploy/manifest.json").exists()


def test_the_commands_run(folder):
    (folder / "doubler.py").write_text(*blocks("docs/cli.md", "python"))
    run_commands("".join(blocks("docs/cli.md", "sh")))


@pytest.mark.parametrize("on_gpu", [pytest.param(True, marks=pytest.mark.gpu), False])
@pytest.mark.slow
def test_the_tutorial(on_gpu, folder, capsys):
    (model, program), commands = blocks("docs/tutorial.md", "python"), "".join(blocks("docs/tutorial.md", "sh"))
    if not on_gpu:  # The two changes that it asks for.
        commands = commands.replace("--name scorer", "--name scorer --backend reference")
        program = program.replace("import kl_ort", "import kernel_lens as kl_ort")
    (folder / "scorer.py").write_text(model)
    *commands, last = commands.splitlines()
    run_commands("\n".join(commands))
    # A new process has not imported the kernel. With -P, as with the installed command, this folder is not on its path.
    subprocess.run([sys.executable, "-P", "-m", "kernel_lens", *shlex.split(last)[1:]], check=True)
    exec(program, {})
    assert capsys.readouterr().out == "(5, 3)\n" and list(folder.glob("models/scorer*/config.pbtxt"))


@pytest.mark.parametrize("backend", [pytest.param("onnx", marks=pytest.mark.gpu), "reference"])
def test_the_guide_to_deploying_runs(folder, backend):
    exporting, serving = blocks("docs/deploy.md", "python")
    batching = blocks("docs/triton-server.md", "python")[0]
    if backend == "reference":  # It stands in for the GPU.
        exporting = exporting.replace('["onnx"]', '["reference", "onnx"]')
        serving = serving.replace("import kl_ort", "import kernel_lens as kl_ort").replace("),))", '),), "reference")')
        batching = batching.replace("=32", '=32, check_rows="reference"')
    exec("\n".join([exporting, batching, *blocks("docs/cpp.md", "python")]), compiling := {})
    exec(serving, served := {})
    expected = compiling["model"].cpu()(torch.ones(5, 32))
    torch.testing.assert_close(torch.from_numpy(served["y"]), expected)
    assert (folder / "models/ranker_python/config.pbtxt").exists() and (folder / "libs/ranker_ops.so").exists()


@pytest.mark.skipif(not cpp_example.CAN_BUILD, reason=cpp_example.NEEDS_HEADERS)
def test_the_cpp_guides_program_runs(folder):
    exec(blocks("docs/deploy.md", "python")[0], {})
    (folder / "main.cc").write_text(*blocks("docs/cpp.md", "cpp"))
    project = "cmake_minimum_required(VERSION 3.18)\nproject(server CXX)\nadd_executable(server main.cc)\n"
    (folder / "CMakeLists.txt").write_text(project + blocks("docs/cpp.md", "cmake")[0])
    server = cpp_example.build(folder, folder, stand_in=True).with_name("server")
    torch.ones(37, 32).numpy().tofile("input.bin")
    assert subprocess.run([server], env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}).returncode == 0


def test_the_documented_backend_conforms(folder):
    backend, tests = blocks("docs/backends.md", "python")
    ((group, entries),) = tomllib.loads(*blocks("docs/backends.md", "toml"))["project"]["entry-points"].items()
    (folder / "my_backend.py").write_text(backend)
    (info := folder / "my_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nmine = {entries['mine']}\n")
    exec(tests, scope := {})
    checks = [check for name, check in inspect.getmembers(scope["TestMine"]()) if name.startswith("test_")]
    assert len(checks) > 10
    for check in checks:
        check()


def test_each_message_in_troubleshooting_exists():
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("packages/*/src/**/*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(cells) > 20
    assert [message for cell in cells for message in re.findall("`(.*?)`", cell) if message not in texts] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub("`[^`\n]*`", "", (ROOT / page).read_text())
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_public_api_is_fixed_and_documented():
    """A name is documented if the text names it as code. A word in a sentence or in an example is not enough."""
    assert kl.__all__ == PUBLIC.split() and testing.__all__ == ["BackendSuite"]
    assert {name for name in vars(kl) if not name.startswith("_")} == {*kl.__all__, "testing"}
    names = [
        *kl.__all__,
        *inspect.signature(kl.compile).parameters,
        *inspect.signature(kl.CompiledModel.verify).parameters,
    ]
    names += [name for kind in (kl.CompiledModel, kl.Kernel, kl.Profiler, kl.Profile) for name in dir(kind)]
    names += [field.name for kind in (kl.Check, kl.Profile, kl.Verification) for field in dataclasses.fields(kind)]
    text = "".join((ROOT / page).read_text() for page in (*API_PAGES, "docs/dynamic-shapes.md"))
    prose = re.sub("^```.*?^```", "", text, flags=re.M | re.S)
    words = {word for code in re.findall("`([^`]+)`", prose) for word in re.findall(r"\w+", code)}
    assert [name for name in names if name[0] != "_" and name not in {*words, "self"}] == []
    errors = [getattr(kl, name) for name in kl.__all__ if name.endswith("Error")]
    assert all(issubclass(error, kl.KernelLensError) for error in errors)


def test_each_option_is_documented():
    _, *sections = re.split("^## ", (ROOT / "docs/cli.md").read_text(), flags=re.M)
    described = {section.split()[0]: section for section in sections}
    commands = typer.main.get_command(app).commands
    assert commands.keys() == described.keys()
    for name, command in commands.items():
        options = {option for param in command.params for option in param.opts if option.startswith("--")}
        assert [option for option in options - {"--json"} if option not in described[name]] == []


def test_each_option_of_the_server_is_documented(capsys):
    with pytest.raises(SystemExit):
        kl_llm.serve_command(["--help"], "serve")
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert len(options) > 5
    assert [option for option in options if f"`{option}`" not in (ROOT / "docs/serving.md").read_text()] == []
