"""The `kernel-lens` command."""

import html.parser
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import lens_models
import pytest
from typer.testing import CliRunner

import kernel_lens as kl
from kernel_lens._cli import app
from kl_core import check_driver

MODELS = lens_models.__file__
HOSTILE = '<script>alert(1)</script> [bold]"x" \x1b[2J {{ 7 * 7 }}'


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def data(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)


def test_help_and_inspect_import_no_torch(two_steps):
    for arguments, expected in (["--help"], "doctor"), (["inspect", two_steps], "shift_kernel"):
        command = [sys.executable, "-X", "importtime", "-m", "kernel_lens", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.M))
        assert expected in done.stdout and "kernel_lens" in imported
        assert not imported & {"torch", "triton", "onnx", "onnxruntime", "kl_trace"}


def test_doctor_says_whether_the_asked_backends_work(monkeypatch):
    found = data("doctor", "-b", "reference")
    assert found["ok"] and {"PyTorch", "Triton", "Cache", "C++ compiler"} <= {f["subject"] for f in found["findings"]}
    assert data("doctor", "-b", "onnx", "--to", "build")["usable"] == ["onnx"]
    if not check_driver().ok:
        assert "Fix (NVIDIA GPU)" in run("doctor", "-b", "onnx", code=1).stdout
        assert "None of them is chosen automatically" in run("doctor", code=1).stdout
    assert "No backend named 'absent'" in run("doctor", "-b", "reference", "-b", "absent", code=1).stdout
    monkeypatch.setenv("KERNEL_LENS_CACHE_DIR", f"{os.devnull}/cache")
    assert "Fix (Cache)" in run("doctor", "-b", "reference", code=1).stdout


def test_compile_list_export_and_remove(empty_cache, tmp_path):
    made = data("compile", f"{MODELS}:as_pair", "-b", "reference", "--dynamic", "--dynamic-max", 20, "--arch", "sm_80")
    assert made == {"name": "as_pair", "path": str(kl.load("as_pair").path), "backends": ["reference"]}
    shown = data("inspect", "as_pair")
    assert (shown["archs"], [size["high"] for size in shown["sizes"]]) == (["sm_80"], [20])
    assert [model["name"] for model in data("cache", "list")] == ["as_pair"] and "KiB" in run("cache", "list").stdout
    run("export", "as_pair", tmp_path / "bundle")
    run("export", "as_pair", tmp_path / "lib.so", "--format", "library")
    assert (tmp_path / "lib.so").read_bytes()[:4] == b"\x7fELF"
    assert data("cache", "remove", "as_pair") == {"removed": ["as_pair"]}
    assert "There is no model" in run("cache", "list").stdout and kl.load(tmp_path / "bundle").name == "as_pair"


def test_inspect_shows_launches_and_sources(two_steps):
    assert re.search(r"1 +shift_kernel +lens_models.py:\d+ +\(\(6 \* rows", run("inspect", two_steps).stdout)
    assert re.search(r"out +output +\*float32", run("inspect", two_steps, "--launch", 1).stdout)
    assert run("inspect", two_steps, "--launch", 0, "--source", "ptx").stdout.count(".entry") == 1
    assert "kOps" in data("inspect", two_steps, "--source", "host")["source"]


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def test_names_stay_text_in_tables_and_in_the_page(empty_cache, tmp_path):
    run("compile", "lens_models:two_steps", "--name", HOSTILE, "-b", "reference", "-o", tmp_path / "bundle")
    for printed in (run("inspect", HOSTILE).stdout, run("cache", "list").stdout):
        assert HOSTILE.replace("\x1b", r"\x1b") in printed
    run("inspect", tmp_path / "bundle", "--html", tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert HOSTILE in page.text and "mask=i < n" in page.text and "libdevice.tanh" in page.text
    assert not any(tag in ("script", "link", "img") for tag, _ in page.tags)
    links = {attributes["href"] for _, attributes in page.tags if "href" in attributes}
    assert "#launch-1" in links and links <= {f"#{attributes.get('id')}" for _, attributes in page.tags}
    assert sum(tag == "path" for tag, _ in page.tags) == sum(tag == "circle" for tag, _ in page.tags) - 1


@pytest.mark.slow
def test_verify_has_an_exit_code_and_names_the_launch(two_steps):
    assert data("verify", two_steps, f"{MODELS}:two_steps", "--generate")["ok"]
    result = run("verify", two_steps, f"{MODELS}:wrong_at_the_top", code=1)
    assert re.search("rows=40 +differs", result.stdout) and "launch 1, of 'shift_kernel'" in result.stderr
    assert not data("verify", two_steps, f"{MODELS}:wrong_at_the_top", code=1)["ok"]


def test_verify_takes_a_model_that_has_no_forward(tmp_path):
    (tmp_path / "halves.py").write_text(
        "import torch\n"
        "class Halves(torch.nn.Module):\n"
        "    def encode(self, x): return x * 2\n"
        "    def decode(self, x): return x / 2\n"
        "def make(): return Halves(), (torch.ones(3),)\n"
    )
    factory = f"{tmp_path / 'halves.py'}:make"
    module, inputs = runpy.run_path(str(tmp_path / "halves.py"))["make"]()
    for name, methods in {"one": ["encode"], "both": ["encode", "decode"]}.items():
        kl.compile(module, methods=dict.fromkeys(methods, kl.Method(inputs)), name=name, backends="reference")
    assert data("verify", "one", factory)["ok"]
    assert "--generate" in run("verify", "both", factory, code=1).stderr
    assert {check["method"] for check in data("verify", "both", factory, "--generate")["checks"]} == {
        "encode",
        "decode",
    }


def test_bench(two_steps, tmp_path):
    timed = data("bench", two_steps, f"{MODELS}:two_steps", "--size", "rows=3", "--trace", tmp_path / "trace.json")
    assert timed["sizes"] == {"rows": 3} and timed["eager_ms"] > 0 and len(timed["kernels"]) == 2
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == 5
    printed = run("bench", two_steps, "--repeats", 1).stdout
    assert re.search(r"scale_kernel +1 +\d", printed) and "eager" not in printed
    assert re.search(r"fused_addmm_add +lens_models.py:\d+ +1 +\d", printed)
    assert "has no method 'other'" in run("bench", two_steps, "--method", "other", code=1).stderr


def test_generated_kernels_are_shown_with_their_lines(two_steps, tmp_path):
    first, last = data("inspect", two_steps)["generated"]
    assert (first["number"], last["number"], last["name"]) == (2, 3, "fused_tanh_add")
    assert re.search(rf"3 +fused_tanh_add +{last['lines'][0]}", run("inspect", two_steps).stdout)
    assert f"# {last['lines'][0]}: tanh" in run("inspect", two_steps, "--launch", 3, "--source", "triton").stdout
    run("compile", f"{MODELS}:two_steps", "-b", "reference", "--no-optimize", "--out", tmp_path / "plain")
    assert data("inspect", tmp_path / "plain")["generated"] == []


@pytest.mark.gpu
def test_on_the_gpu(empty_cache):
    run("doctor", "-b", "onnx")
    run("compile", f"{MODELS}:on_gpu", "-b", "onnx", "-b", "reference")
    checks = data("verify", "on_gpu", f"{MODELS}:on_gpu")["checks"]
    assert {(check["backend"], check["status"]) for check in checks} == {("onnx", "agrees"), ("reference", "agrees")}
    timed = data("bench", "on_gpu", f"{MODELS}:on_gpu")
    assert timed["backend"] == "onnx" and len(timed["launches"]) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compile lens_models", "names no function"),
        ("compile absent:f", "No module named 'absent'"),
        ("compile absent.py:f", "There is no file"),
        ("compile lens_models:absent", "has no function 'absent'"),
        ("compile lens_models:broken", r"lens_models.py:\d+ with KeyError: 'no such checkpoint'"),
        ("compile lens_models:TwoSteps", "returned TwoSteps"),
        ("compile lens_models:as_pair -b absent", "No backend named"),
        ("compile lens_models:as_pair --plugin-api v9", "plugin_api='v9'"),
        ("inspect absent", "neither a model"),
        ("inspect {bundle} --launch 7", "has no launch 7"),
        ("inspect {bundle} --html /dev/null/page.html", "Cannot write"),
        ("bench {bundle} --size rows", "--size rows is not valid"),
        ("bench {bundle} --repeats 1 --trace /dev/null/trace.json", "Cannot write"),
        ("export {bundle} {folder}", "is not a bundle"),
        ("cache remove absent", "no model named 'absent'"),
    ],
)
def test_a_mistake_gets_its_cause_and_no_traceback(two_steps, tmp_path, arguments, cause):
    Path(tmp_path, "notes.txt").touch()
    result = run(*(part.format(bundle=two_steps, folder=tmp_path) for part in arguments.split()), "--json", code=1)
    assert re.search(f"Error: .*{cause}.*\nFix: ", result.stderr)
    assert re.search(cause, json.loads(result.stdout)["error"]["cause"])
