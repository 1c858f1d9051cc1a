"""The builder's own process."""

import functools
import logging
import os
import sys
import types

import pytest
from trt_testing.builders import fail, fault, report
from trt_testing.graphs import bundle_of

from kl_core import BuildError, RunError, logger
from kl_trt._api import V3
from kl_trt._engine import job
from kl_trt._engine.builder import EngineSource
from kl_trt._engine.parts import Parts


@pytest.fixture
def build(tmp_path, monkeypatch):
    bundle = bundle_of("(float[n] x) => (float[n] y) { y = Neg(x) }", tmp_path)
    parts = Parts.of(bundle, V3)
    source = EngineSource(bundle.path, bundle.file(parts.portable.plain), bundle.manifest, None, parts.namespace)
    trt, gpu = types.SimpleNamespace(__version__="8.6"), types.SimpleNamespace(ordinal=0, name="X", arch="sm_90")

    def run(work, start=int):
        monkeypatch.setattr(job, "_start", start)
        monkeypatch.setattr(job, "_work", work)
        return job.build_engine(trt, gpu, source, parts.profile)

    return run


def test_the_engine_and_the_log_come_from_another_process(build, caplog):
    caplog.set_level(logging.INFO, logger.name)
    process, _, rest = build(report).partition(b" ")
    assert int(process) != os.getpid()
    assert rest == b"n 1..64 " + bytes(1 << 22)
    assert "100% of sample" in caplog.messages


def test_a_crash_is_an_error(build):
    with pytest.raises(BuildError, match=r"signal 11 \(Segmentation fault\) on 'sample'") as raised:
        build(fault)
    assert "memory" not in raised.value.remedy


def test_an_error_keeps_its_cause_and_remedy(build):
    with pytest.raises(BuildError) as raised:
        build(functools.partial(fail, BuildError("cause", "remedy")))
    assert (raised.value.cause, raised.value.remedy) == ("cause", "remedy")


@pytest.mark.parametrize("executable", ["", "/usr/bin/some-server", "/nowhere/python3"])
def test_with_no_interpreter_to_start_it_builds_here(executable, build, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", executable)
    assert int(build(report).split()[0]) == os.getpid()
    assert "in this process" in caplog.text


def test_a_gpu_that_admits_one_process_builds_here_and_a_full_one_does_not(build, caplog):
    busy = functools.partial(fail, RunError("CUDA_ERROR_DEVICE_UNAVAILABLE"))
    assert int(build(report, busy).split()[0]) == os.getpid()
    assert "DEVICE_UNAVAILABLE" in caplog.text
    with pytest.raises(RunError, match="OUT_OF_MEMORY"):
        build(report, functools.partial(fail, RunError("CUDA_ERROR_OUT_OF_MEMORY")))
