import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent.parent


@pytest.fixture(params=["reference", pytest.param("onnx", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A bundle for ONNX Runtime, and beside it `example.npz`."""
    from production.models import export_with_example

    folder = tmp_path_factory.mktemp("exported")
    export_with_example(folder / "deploy", folder / "example.npz")
    return folder / "deploy"


@pytest.fixture
def python():
    """Runs a new Python that can import the tests' modules, and gives its output."""

    def run(*arguments, prefix=(), **variables):
        path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
        done = subprocess.run(
            [*prefix, sys.executable, *arguments],
            env={**os.environ, "PYTHONPATH": path, **variables},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"status {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-6000:]}"
        return done.stdout

    return run
