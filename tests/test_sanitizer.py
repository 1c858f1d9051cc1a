"""NVIDIA's memory checker watches the plugins at a shape that fills no block."""

import pickle
import shutil
import subprocess
import sys

import pytest
import torch

import kernel_lens as kl
from corpus import patterns
from corpus.registry import CASES
from kernels import scale
from kl_core import DTYPES
from support import Function, dynamic_shapes

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

# A plain run, a capture and a replay.
SERVE = """
import pickle, sys, kl_ort
for path, arrays in pickle.load(sys.stdin.buffer):
    with kl_ort.load(path) as model:
        [model.run(arrays) for _ in range(3)]
    print("ran")
"""


def sanitize(calls):
    def to_numpy(tensor):
        return tensor.view(torch.uint8).numpy().view(DTYPES[str(tensor.dtype).removeprefix("torch.")].numpy())

    jobs = [(compiled.path, tuple(map(to_numpy, inputs))) for compiled, inputs in calls]
    # Some of the runner's questions to the driver are answered by an error code.
    command = ["compute-sanitizer", "--report-api-errors=no", sys.executable, "-c", SERVE]
    return subprocess.run(command, input=pickle.dumps(jobs), stdout=subprocess.PIPE).stdout.decode()


def test_the_patterns_are_clean():
    calls = []
    for name, case in CASES.items():
        if case.build.__module__ == patterns.__name__:
            compiled = kl.compile(
                *case(2, 80), name, ["onnx"], dynamic_shapes=dynamic_shapes(case.axes), validate=False
            )
            calls.append((compiled, case(3, 203, "cpu")[1]))
    report = sanitize(calls)
    assert "ERROR SUMMARY: 0 errors" in report, report[:3000]
    assert report.count("ran\n") == len(calls)


def test_a_write_past_the_end_is_seen():
    def overrun(x):
        out = torch.empty_like(x)
        scale[(64,)](x, out, 4096, 2.0, BLOCK=64)
        return out

    compiled = kl.compile(Function(overrun), torch.ones(5, device="cuda"), backends=["onnx"], validate=False)
    assert "Invalid __global__" in sanitize([(compiled, [torch.ones(5)])])
