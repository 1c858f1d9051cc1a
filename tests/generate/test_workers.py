"""Generated kernels are compiled in other processes, which changes nothing but the time that it takes."""

import gc
import subprocess
import sys

import pytest
import torch
from triton.compiler import ASTSource

from kl_core import UsageError
from tracing import write


def cubins(folder, monkeypatch, workers, cache):
    """Compile a small model with this Triton cache. Gives its cubins, the processes started, and the own compiles."""
    started, own = [], []
    popen, make_ir = subprocess.Popen, ASTSource.make_ir

    def start(command, **options):
        process = popen(command, **options)
        if "compile_worker" in str(command):
            started.append(process)
        return process

    folder.mkdir()
    with monkeypatch.context() as patches:
        patches.setenv("KERNEL_LENS_WORKERS", workers)
        patches.setenv("TRITON_CACHE_DIR", str(folder.parent / cache))
        patches.setattr(subprocess, "Popen", start)
        patches.setattr(ASTSource, "make_ir", lambda *given: own.append(given[0]) or make_ir(*given))
        write(lambda x: x.exp().sum(0) + x.amax(), [torch.randn(16, 256)], folder, optimize=True)
    return {file.name: file.read_bytes() for file in folder.glob("kernels/*.cubin")}, started, own


def test_workers_make_the_same_cubins_and_end_with_the_compile(tmp_path, monkeypatch):
    threshold = gc.get_threshold()
    expected, started, own = cubins(tmp_path / "threads", monkeypatch, "0", "first")
    assert expected and own and not started
    found, started, own = cubins(tmp_path / "workers", monkeypatch, "2", "second")
    assert found == expected and started and not own
    assert all(process.returncode is not None for process in started) and gc.get_threshold() == threshold
    assert cubins(tmp_path / "again", monkeypatch, "2", "second") == (expected, [], [])


@pytest.mark.parametrize("python", ["/bin/false", "/no/such/python"])
def test_a_compile_goes_on_without_a_worker_that_fails(python, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    found, _, own = cubins(tmp_path / "bundle", monkeypatch, "2", "cache")
    assert found and own


def test_a_count_that_is_no_number_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="KERNEL_LENS_WORKERS is 'many'"):
        cubins(tmp_path / "bundle", monkeypatch, "many", "cache")
