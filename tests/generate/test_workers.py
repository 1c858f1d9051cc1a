"""Kernels are compiled side by side, which changes nothing but the time that it takes."""

import gc
import subprocess
import sys
from threading import get_ident

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from kl_core import UsageError
from kl_trace._capture.shims.no_gpu import pretend_gpu
from kl_trace._compat.patches import Patches
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.autotuner import compile_configs_together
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


def test_an_autotuners_configs_are_all_compiled_before_the_first_is_timed(tmp_path, monkeypatch):
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 64)
        tl.store(out + tl.arange(0, BLOCK), 1.0)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled_in, make_ir = [], ASTSource.make_ir
    monkeypatch.setattr(ASTSource, "make_ir", lambda *given: compiled_in.append(get_ident()) or make_ir(*given))
    seen = []

    def timer(call, quantiles):
        seen.append(len(compiled_in))
        call()
        return [len(seen)] * 3

    tuner = triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 16, 32)], [], do_bench=timer)(fill)
    with Patches() as patches:
        if not torch.cuda.is_available():
            pretend_gpu(patches, choose_archs("sm_90", torch.device("cpu"))[0])
        compile_configs_together(patches)
        tuner.run(torch.empty(64), grid=(1,), warmup=True)
    # Only the config that fails is compiled again, in this thread, which is how the tuner learns of its failure.
    assert seen == [3, 4, 4] and compiled_in.count(get_ident()) == 1 and tuner.best_config.kwargs == {"BLOCK": 16}
