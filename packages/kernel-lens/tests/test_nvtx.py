"""Launches carry their names when a profiler is attached."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kernel_lens as kl
from kl_codegen import build_library

PROFILER = r"""
#include <stdio.h>

using Function = void (*)();
struct Callbacks {
  size_t size;
  int (*table)(int module, Function*** places, unsigned* count);
};

static int push(const char* name) { return printf("push %s\n", name); }
static int pop() { return puts("pop"); }

extern "C" __attribute__((visibility("default"))) int InitializeInjectionNvtx2(const void* (*exports)(unsigned)) {
  Function** places;
  unsigned count;
  if (!static_cast<const Callbacks*>(exports(1))->table(1, &places, &count) || count != 16) return 0;
  *places[9] = reinterpret_cast<Function>(push);
  *places[11] = reinterpret_cast<Function>(pop);
  return 1;
}
"""


@pytest.mark.slow
def test_each_launch_is_a_range(two_steps):
    variables = {
        "NVTX_INJECTION64_PATH": str(build_library("profiler", PROFILER)),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]),
    }
    code = "import sys, numpy, kernel_lens; kernel_lens.load(sys.argv[1])(numpy.ones((2, 6), 'f'))"
    printed = subprocess.check_output([sys.executable, "-c", code, two_steps], env=os.environ | variables, text=True)
    model = kl.load(two_steps)
    nodes = [kernel.launch.node for pair in zip(model.kernels, model.generated_kernels, strict=True) for kernel in pair]
    assert printed.splitlines() == [line for node in nodes for line in (f"push {node}", "pop")]
