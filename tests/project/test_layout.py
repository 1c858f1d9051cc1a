"""How each package is built inside: no cycles, named things, and the one door to private APIs."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kl_trace
from kl_trace._compat.versions import TORCH, warn_if_untested

PACKAGES = {folder.name: folder for folder in Path(__file__).parents[2].glob("packages/*/src/*/")}
# Python documents these, or they belong to no library.
PYTHONS_OWN = {"_getframe", "_fields", "_replace", "_asdict", "_lru_cache_wrapper"}


def modules(package):
    root = PACKAGES[package]
    return {".".join(file.relative_to(root).with_suffix("").parts): file.read_text() for file in root.rglob("*.py")}


def imports(source):
    """Each imported name, in full."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(package):
    """For each module of the package, those of its modules that it imports."""
    sources = modules(package)

    def module_of(name):
        inner = name.removeprefix(f"{package}.")
        candidates = (inner, f"{inner}.__init__", inner.rpartition(".")[0], f"{inner.rpartition('.')[0]}.__init__")
        return next((candidate for candidate in candidates if candidate in sources), "__init__")

    return {
        module: {module_of(name) for name in imports(source) if name.startswith(f"{package}.")} - {module}
        for module, source in sources.items()
    }


@pytest.mark.parametrize("package", PACKAGES)
def test_no_import_runs_in_a_circle(package):
    graphlib.TopologicalSorter(own_imports(package)).prepare()


def test_backends_import_only_what_is_meant_for_them():
    body = ast.parse(modules("kl_core")["__init__"]).body
    (meant,) = (ast.literal_eval(node.value) for node in body if isinstance(node, ast.Assign))
    sources = [text for package in ("kl_codegen", "kl_ort", "kl_trt") for text in modules(package).values()]
    used = {name.removeprefix("kl_core.") for text in sources for name in imports(text) if name.startswith("kl_core.")}
    assert "Bundle" in used and used - set(meant) == set()


def test_a_class_name_means_one_thing():
    """But for the backends, whose files mirror each other."""
    sources = (text for package in set(PACKAGES) - {"kl_trt"} for text in modules(package).values())
    names = [node.name for text in sources for node in ast.parse(text).body if isinstance(node, ast.ClassDef)]
    assert {name for name in names if names.count(name) > 1 and not name.startswith("_")} == set()


def test_each_class_and_public_function_has_a_docstring():
    bare = [
        f"{package}.{module}.{node.name}"
        for package in PACKAGES
        for module, text in modules(package).items()
        for node in ast.parse(text).body
        if isinstance(node, ast.ClassDef) or (isinstance(node, ast.FunctionDef) and not node.name.startswith("_"))
        if not ast.get_docstring(node)
    ]
    assert bare == []


def private_uses(source):
    """What a module may do only in `_compat`. It may use the private attributes that it defines, and ATen's names."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if ast.unparse(node.value) in ("self", "super()")}
    for node in attributes:
        is_private = re.match("_[^_]", node.attr) and node.attr not in own | PYTHONS_OWN
        if is_private and not ast.unparse(node.value).endswith("aten"):
            yield ast.unparse(node)
    for name in imports(source):
        if re.match(r"triton\b|torch\b.*\.(_|experimental)", name) or name == "kl_trace._compat.patches.PatchTarget":
            yield name


@pytest.mark.parametrize(
    "source",
    [
        "import triton.language as tl",
        "from torch.utils import _pytree",
        "def f():\n from torch._decomp import x",
        "torch._C.DisableTorchFunction()",
        "operator._schema",
        "from kl_trace._compat.patches import PatchTarget",
    ],
)
def test_the_check_sees_each_kind_of_private_use(source):
    assert list(private_uses(source))


def test_private_names_and_patched_attributes_are_in_compat_alone():
    outside = {name: text for name, text in modules("kl_trace").items() if not name.startswith("_compat.")}
    assert [f"{name}: {use}" for name, text in outside.items() for use in private_uses(text)] == []


def test_the_installed_versions_are_tested():
    assert [library.version for library in kl_trace.REQUIREMENTS if not library.is_tested] == []


def test_an_untested_version_warns_once(monkeypatch, caplog):
    monkeypatch.setattr(torch, "__version__", "2.99.0+cu140")
    warn_if_untested.cache_clear()
    for _ in range(2):
        warn_if_untested(TORCH)
    assert caplog.text.count("PyTorch 2.99.0+cu140 is not tested") == 1


@pytest.mark.slow
def test_doctor_says_which_version_to_install_if_a_name_is_missing():
    code = "import triton.runtime.jit as jit; del jit.MockTensor; from kernel_lens._cli import app; app()"
    done = subprocess.run([sys.executable, "-c", code, "doctor", "-b", "reference"], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r"lacks.*MockTensor.*Install a tested version of Triton", " ".join(done.stdout.split()))
