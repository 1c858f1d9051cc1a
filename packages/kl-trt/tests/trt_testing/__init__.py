"""Helpers of the TensorRT tests. The `*_worker` modules are scripts for a process with one TensorRT in it."""

import json
import os
import subprocess
import sys
from pathlib import Path


def run_worker(name, *arguments, python=sys.executable, path=None, **variables):
    """The worker's stdout and stderr, if it succeeds. `path` is a folder to import from."""
    paths = [str(entry) for entry in (path, os.environ.get("PYTHONPATH")) if entry]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    command = [python, "-X", "faulthandler", Path(__file__).with_name(f"{name}_worker.py"), *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-5000:]}"
    return done.stdout, done.stderr


def build_on_rtx(folder, bundles):
    """The outcome for each graph of these bundles. `folder` holds TensorRT-RTX."""
    output, _ = run_worker("rtx", *(bundle.path for bundle in bundles), path=folder)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
