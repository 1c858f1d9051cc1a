"""The benchmark needs a GPU to run, but not to start."""

import os
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_it_starts_with_no_path_set_and_keeps_the_compiler_from_its_peers():
    """Each worker process imports run.py, also those that time other systems."""
    code = "import run, sys; print(len(run.parse().models), 'kernel_lens' in sys.modules)"
    variables = os.environ | {"PYTHONPATH": str(BENCHMARKS)}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    models, has_compiler = done.stdout.split()[-2:]
    assert int(models) > 10 and has_compiler == "False"
