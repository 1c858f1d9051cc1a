"""Which package may import what. The rules cover siblings and heavy runtimes, not small libraries."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[2] / "packages"

# A backend's `build` may rewrite the graph with onnx_ir, which its `load` must not need.
MAY_IMPORT = {
    "kl_core": {"cuda"},
    "kl_trace": {"kl_core", "torch", "triton", "onnx", "onnx_ir", "onnxscript", "sympy"},
    "kl_codegen": {"kl_core"},
    "kl_ort": {"kl_core", "kl_codegen", "onnxruntime", "onnx_ir"},
    "kl_trt": {"kl_core", "kl_codegen", "tensorrt", "onnx_ir"},
    "kl_llm": {"kl_core", "tokenizers"},
    "kernel_lens": {"kl_core", "kl_trace"},
}
# The parts of the umbrella that may import more.
MAY_ALSO_IMPORT = {
    "kernel_lens/_reference": {"kl_ort"},
    "kernel_lens/_llm": {"kl_llm", "torch", "triton", "transformers"},
}
GOVERNED = {*MAY_IMPORT, "cupy"}.union(*MAY_IMPORT.values(), *MAY_ALSO_IMPORT.values())
SERVING = ["kl_core", "kl_codegen", "kl_ort", "kl_trt", "kl_llm"]


def folder(package):
    return PACKAGES / package.replace("_", "-")


def sources(package):
    root = folder(package) / "src"
    found = {file.relative_to(root).as_posix(): file.read_text() for file in root.rglob("*.py")}
    assert found
    return found


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
        elif isinstance(node, ast.Call) and re.search(r"(import_module|__import__)$", ast.unparse(node.func)):
            yield from (name.value for name in node.args[:1] if isinstance(name, ast.Constant))


def violations(package, file, source):
    more = (name for part, names in MAY_ALSO_IMPORT.items() if file.startswith(part) for name in names)
    allowed = {package, *MAY_IMPORT[package], *more}
    for module in imported(source):
        top = module.split(".")[0]
        private = top in MAY_IMPORT and top != package and "._" in module
        if private or top in GOVERNED - allowed:
            yield f"{file} imports {module}"


def test_every_package_has_rules():
    assert sorted(PACKAGES.glob("*/")) == sorted(map(folder, MAY_IMPORT))


@pytest.mark.parametrize(
    "source",
    [
        "import torch.nn",
        "def f():\n from kl_trt import x",
        "importlib.import_module('triton')",
        "import kl_core._spec.expr",
    ],
)
def test_the_check_sees_each_kind_of_import(source):
    assert list(violations("kl_ort", "kl_ort/_x.py", source))


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_it_may(package):
    assert [found for file, text in sources(package).items() for found in violations(package, file, text)] == []


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_declares_the_siblings_that_it_imports(package):
    siblings = {module for text in sources(package).values() for module in imported(text)} & set(MAY_IMPORT)
    project = (folder(package) / "pyproject.toml").read_text()
    assert [name for name in siblings - {package} if not re.search(rf'"{folder(name).name}[>\[]', project)] == []


@pytest.mark.parametrize("package", SERVING)
def test_a_serving_package_imports_no_heavy_library_until_it_is_used(package):
    code = f"import sys, {package}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert package in loaded
    assert loaded & GOVERNED <= {package, "kl_core", "kl_codegen", "cuda"}


def test_the_tracers_own_tests_need_no_package_that_builds_on_it():
    hide = f"sys.modules.update(dict.fromkeys({sorted(set(MAY_IMPORT) - {'kl_core', 'kl_trace'})}))"
    code = f"import sys, pytest; {hide}; sys.exit(pytest.main(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", code, "--collect-only", folder("kl_trace")], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
