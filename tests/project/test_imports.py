"""What import-linter cannot see of the imports between packages. `.importlinter` has the other rules."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = {folder.name: folder for folder in ROOT.glob("packages/*/src/*/")}
SERVING = ["kl_core", "kl_codegen", "kl_ort", "kl_trt", "kl_llm"]
HEAVY = {"cupy", "onnx", "onnx_ir", "onnxruntime", "onnxscript", "sympy", "tensorrt", "tokenizers", "torch", "triton"}


def siblings_imported(package):
    """The modules of other packages that it imports."""
    text = "\n".join(file.read_text() for file in PACKAGES[package].rglob("*.py"))
    # The source of an export's model.py is a string, and no import of the package's own.
    modules = set(re.findall(r"^ *(?:from|import) ([\w.]+)", re.sub(r'(?s)""".*?"""', "", text), re.M))
    return {module for module in modules if module.partition(".")[0] in PACKAGES.keys() - {package}}


def test_import_linter_knows_every_package():
    listed = re.search(r"root_packages =((?:\n +\w+)+)", (ROOT / ".importlinter").read_text())[1]
    assert sorted(listed.split()) == sorted(PACKAGES)


@pytest.mark.parametrize("package", sorted(PACKAGES.keys() - {"kl_core"}))
def test_a_package_imports_the_siblings_that_it_declares_and_none_of_their_private_modules(package):
    modules = siblings_imported(package)
    assert "kl_core" in modules and [module for module in modules if "._" in module] == []
    project = (PACKAGES[package].parents[1] / "pyproject.toml").read_text()
    names = {module.partition(".")[0].replace("_", "-") for module in modules}
    assert [name for name in names if not re.search(rf'"{name}[>\[]', project)] == []


@pytest.mark.parametrize("package", SERVING)
def test_a_serving_package_imports_no_heavy_library_until_it_is_used(package):
    code = f"import sys, {package}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert package in loaded
    assert loaded & {*HEAVY, *PACKAGES, "transformers"} <= {package, "kl_core", "kl_codegen"}


def test_the_tracers_own_tests_need_no_package_that_builds_on_it():
    hide = f"sys.modules.update(dict.fromkeys({sorted(PACKAGES.keys() - {'kl_core', 'kl_trace'})}))"
    code = f"import sys, pytest; {hide}; sys.exit(pytest.main(sys.argv[1:]))"
    folder = PACKAGES["kl_trace"].parents[1]
    done = subprocess.run([sys.executable, "-c", code, "--collect-only", folder], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
