"""Development tasks. Most share one environment, `.venv`, because torch is too large to install for each."""

import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests"]

ROOT = Path(__file__).resolve().parent
PACKAGES = sorted(file.parent for file in ROOT.glob("packages/*/pyproject.toml"))
EDITABLE = [f"--editable={package}" for package in PACKAGES]
VENV = ROOT / ".venv"
CURRENT = ROOT / ".nox" / "current"  # What a fresh install brings.
CUDA_12 = VENV / "cuda-12"
NOT_IN_CURRENT = [
    # torch asks for these, and imports without them. It is linked against its other CUDA libraries.
    *("nvidia-cusolver", "nvidia-cuda-cccl", "nvidia-nvtx"),
    # With this, transformers can download kernels. It would import tests/kernels.py in its place.
    "kernels",
]
CPP = (".h", ".cc", ".cpp")
PYTEST = ["-m", "pytest", "--timeout=900"]
PARALLEL = ["--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]
# A second run of the others would take CI past 25 minutes.
ON_CURRENT = [
    "tests/models/test_patterns.py",
    *(f"tests/capture/test_{name}.py" for name in ("changed_kernels", "compiler_output")),
    "tests/project/test_layout.py::test_the_installed_versions_are_tested",
    "tests/language_models/test_language_models.py::test_an_architecture_generates_alike_before_it_is_compiled",
    *(f"tests/language_models/test_{name}.py" for name in ("cache_probe", "checkpoints", "generation_config")),
    *("tests/operators/test_modules.py", "tests/generate/test_optimize.py"),
    *(f"packages/kl-trace/tests/test_{name}.py" for name in ("graph", "index", "passes")),
]
ON_BOTH_BINDINGS = ["packages/kl-core/tests/test_cuda_runner.py"]
SERVING = ["kl-core", "kl-codegen", "kl-ort", "kl-trt", "kl-llm"]
ON_OLDEST_FOR_SERVING = [f"packages/{name}/tests" for name in ("kl-core", "kl-llm")]
ON_OLDEST_FOR_COMPILING = [
    "tests/models/test_patterns.py",
    "tests/running/test_methods.py",
    "tests/language_models/test_language_models.py::test_an_architecture_generates_alike_before_it_is_compiled",
    *(f"packages/kernel-lens/tests/test_{name}.py" for name in ("cli", "inspection", "terminal")),
    "packages/kl-ort/tests",
    "packages/kl-trt/tests/test_building.py",
]


def group(name):
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), name)


def requirements_digest():
    """It changes whenever a pyproject.toml does."""
    files = [folder / "pyproject.toml" for folder in (ROOT, *PACKAGES)]
    return hashlib.sha256(b"".join(bytes(file) + file.read_bytes() for file in files)).hexdigest()


def environment(session):
    """The Python of `.venv`, which is brought up to date whenever a pyproject.toml has changed."""
    python, stamp = VENV / "bin" / "python", VENV / "installed"
    if not stamp.exists() or stamp.read_text() != requirements_digest():
        if not python.exists():
            session.run(sys.executable, "-m", "venv", VENV)
        # pip installs torch, so that the index or the wheel that its configuration names is honoured.
        session.run(python, "-m", "pip", "install", "--quiet", "--no-compile", "uv", *group("torch"))
        uv_install(session, VENV, *EDITABLE, *group("dev"))
        uv_install(session, VENV, "--no-deps", *group("no-deps"))
        shutil.rmtree(CUDA_12, ignore_errors=True)
        stamp.write_text(requirements_digest())
    return python


def current_environment(session):
    """The Python of a second environment, with the current releases of torch, Triton, ONNX Runtime and transformers."""
    python, stamp = environment(session), CURRENT / "installed"
    if not stamp.exists() or stamp.read_text() != requirements_digest():
        session.run(python, "-m", "uv", "venv", "--quiet", "--clear", f"--python={python}", CURRENT)
        excluded = CURRENT / "excluded.txt"
        excluded.write_text("\n".join(NOT_IN_CURRENT))
        uv_install(session, CURRENT, f"--excludes={excluded}", *EDITABLE, *group("current"))
        uv_install(session, CURRENT, "--no-deps", *group("no-deps"))
        stamp.write_text(requirements_digest())
    return CURRENT / "bin" / "python"


def uv_install(session, folder, *arguments):
    """Install into the environment in `folder`."""
    session.run(VENV / "bin" / "python", "-m", "uv", "pip", "install", "--quiet", f"--python={folder}", *arguments)


def with_cuda_12(session):
    """The variables with which `.venv` imports cuda-bindings 12."""
    variables = {"PYTHONPATH": str(CUDA_12)}
    if not CUDA_12.exists():
        uv_install(session, VENV, "--no-deps", f"--target={CUDA_12}", *group("cuda-12"))
    check = "import cuda.bindings; assert cuda.bindings.__version__.startswith('12.')"
    session.run(VENV / "bin" / "python", "-c", check, env=variables)
    return variables


@nox.session
def setup(session):
    """Create .venv, with every package installed editable."""
    environment(session)


@nox.session
def quickstart(session):
    """Compile a Triton matmul, run it, compare it with PyTorch and load it again."""
    session.run(environment(session), "examples/quickstart.py")


@nox.session
def lint(session):
    """Run ruff and clang-format on all code, and import-linter and mypy on the packages' source."""
    python = environment(session)
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")
    native = [
        file for top in ("examples", "packages", "tests") for file in (ROOT / top).rglob("*") if file.suffix in CPP
    ]
    session.run(VENV / "bin" / "clang-format", "--dry-run", "--Werror", *native, log=False)
    session.run(VENV / "bin" / "lint-imports", "--no-cache")
    session.run(python, "-m", "mypy")


@nox.session
def docs(session):
    """Build the manual as a site in build/site. A link that leads nowhere fails it."""
    python, copy = environment(session), ROOT / "build" / "manual"
    shutil.rmtree(copy, ignore_errors=True)
    for name in ("docs", "examples", "packages", "tests/corpus"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "tests"))
    for file in (*ROOT.glob("*.md"), ROOT / "LICENSE"):
        shutil.copy(file, copy)
    session.run(python, "-m", "mkdocs", "build")


@nox.session
def tests(session):
    """Run the tests, and some on other versions too. `--slow` leaves none out. Other arguments go to pytest."""
    python = environment(session)
    # Many tests start Python, which would take twice as long if it compiled torch each time.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    everything = session.posargs == ["--slow"]
    if session.posargs and not everything:
        session.run(python, *PYTEST, *session.posargs)
        return
    session.run(python, *PYTEST, *PARALLEL, *session.posargs)
    session.run(python, *PYTEST, *ON_BOTH_BINDINGS, env=with_cuda_12(session))
    more = ["packages/kl-trace/tests", "tests/generate", "tests/operators", "--slow"] if everything else []
    session.run(current_environment(session), *PYTEST, *PARALLEL, *ON_CURRENT, *more)


@nox.session
def current(session):
    """Run tests on the versions that a fresh install brings: those that CI does, or pytest with your arguments."""
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.run(current_environment(session), *PYTEST, *(session.posargs or [*PARALLEL, *ON_CURRENT]))


@nox.session
def floors(session):
    """Run tests on the oldest Python and libraries that the packages allow. It downloads several gigabytes."""
    serving = oldest_environment(session, "3.10", SERVING)
    compiling = oldest_environment(session, "3.11", [package.name for package in PACKAGES])
    session.run(VENV / "bin" / "python", "tests/production/floors.py", "check", serving, compiling)
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.run(serving, *PYTEST, *ON_OLDEST_FOR_SERVING)
    session.run(compiling, *PYTEST, *(session.posargs or ON_OLDEST_FOR_COMPILING))


def oldest_environment(session, version, names):
    """The Python of a new environment with these packages, and the oldest releases that fit them all."""
    python, folder = environment(session), ROOT / ".nox" / f"floors-{version}"
    listed = session.run(python, "tests/production/floors.py", "list", *names, silent=True).splitlines()
    install = [python, "-m", "uv", "pip", "install", "--quiet", f"--python={folder}"]
    session.run(python, "-m", "uv", "venv", "--quiet", "--clear", f"--python={version}", folder)
    session.run(*install, "--resolution=lowest-direct", "--only-binary=:all:", *listed)
    session.run(*install, *(tool.partition("==")[0] for tool in group("test")))
    others = [line for line in group("no-deps") if "genai" not in line]  # It needs a new ONNX Runtime.
    session.run(*install, "--no-deps", *others, *(f"--editable={ROOT}/packages/{name}" for name in names))
    return folder / "bin" / "python"


@nox.session
def abi(session):
    """Check the plugins' declarations against the runtimes' own headers."""
    session.run(environment(session), *PYTEST, "tests/abi", *session.posargs)


@nox.session
def bench(session):
    """Time the models, the operators and the workloads on the GPU."""
    python = environment(session)
    session.run(python, "-m", "pip", "install", "--quiet", *group("torch"), *group("bench"))
    session.run(python, "benchmarks/run.py", *session.posargs)


@nox.session
def wheels(session):
    """Build dist/, then use its wheels, this repository's last commit and the lean install in clean environments."""
    python, dist = environment(session), ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    for package in PACKAGES:  # Each wheel is built from its sdist.
        session.run(python, "-m", "uv", "build", "--quiet", f"--out-dir={dist}", package)
    session.run(python, "tests/production/check_dist.py", dist)
    extras = {"kernel_lens": "[llm]", "kl_llm": "[serve]"}
    files = {wheel.name.partition("-")[0]: wheel for wheel in dist.glob("*.whl")}
    built = {name: f"{wheel}{extras.get(name, '')}" for name, wheel in files.items()}
    lean = [built[name] for name in ("kl_core", "kl_codegen", "kl_ort", "kl_llm")]
    url = f"kernel-lens-installer[ort,llm] @ git+{ROOT.as_uri().replace('file://', 'file://localhost', 1)}"
    with tempfile.TemporaryDirectory() as name, session.chdir(name):
        for script in ("examples/quickstart.py", *(f"tests/production/{n}.py" for n in ("models", "serve", "chat"))):
            shutil.copy(ROOT / script, name)
        Path("constraints.txt").write_text("\n".join(group("torch")))
        for requirements in (sorted(built.values()), [url]):
            run = clean_environment(session, requirements)
            run("quickstart.py")
            run("models.py", "deploy", "example.npz")
            run("chat.py", "compile", "llm")
        run = clean_environment(session, lean)
        run("serve.py", "deploy", "example.npz", "--lean")
        run("chat.py", "serve", "llm")


def clean_environment(session, requirements):
    """Install into a new environment in the working directory. Gives a function that runs its Python."""
    shutil.rmtree("cache", ignore_errors=True)
    session.run(sys.executable, "-m", "venv", "--clear", "env")
    variables = {"PYTHONPATH": None, "KERNEL_LENS_CACHE_DIR": os.path.abspath("cache")}

    def run(*arguments):
        session.run(os.path.abspath("env/bin/python"), *arguments, env=variables)

    run("-m", "pip", "install", "--quiet", "--no-compile", "--constraint=constraints.txt", *requirements)
    return run
