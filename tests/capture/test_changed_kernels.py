"""A kernel is compiled with the globals and the helpers that it has now."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import kernel_lens as kl
import kernels
from support import check, compile_function

FACTOR = tl.constexpr(2.0)
settings = types.ModuleType("settings")
settings.FACTOR = tl.constexpr(1.0)


@triton.jit
def keep(value):
    return value


@triton.jit
def triple(value):
    return value * 3


helper = keep


@triton.jit
def inner(value):
    return helper(value) * FACTOR


@triton.jit
def outer(x, out):
    i = tl.arange(0, 4)
    tl.store(out + i, inner(tl.load(x + i)) * settings.FACTOR)


def forward(x):
    out = torch.empty_like(x)
    outer[(1,)](x, out)
    return out


CHANGES = {
    "constexpr": (sys.modules[__name__], "FACTOR", tl.constexpr(6.0)),
    "helper": (sys.modules[__name__], "helper", triple),
    "constant of a module": (settings, "FACTOR", tl.constexpr(3.0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_compiled_and_leaves_no_trace(name, monkeypatch):
    x = torch.randn(4)
    first = compile_function(forward, [x])
    check(first, lambda x: x * 2, [x])
    with monkeypatch.context() as patch:
        patch.setattr(*CHANGES[name])
        changed = compile_function(forward, [x])
        assert changed.get_kernel_source("ptx") != first.get_kernel_source("ptx")
        check(changed, lambda x: x * 6, [x])
    again = compile_function(forward, [x])
    assert again.get_kernel_source("ptx") == first.get_kernel_source("ptx")
    check(again, lambda x: x * 2, [x])


def test_tritons_own_hash_follows_a_change(monkeypatch):
    """Eager launches store their code on disk under it."""
    compile_function(forward, [torch.ones(4)])
    before = outer.cache_key
    monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(5.0))
    compile_function(forward, [torch.ones(4)])
    assert outer.cache_key != before


def test_a_change_during_forward_is_refused():
    def changing(x):
        global FACTOR
        before, FACTOR = FACTOR, tl.constexpr(7.0)
        result = forward(x)
        FACTOR = before
        return result

    with pytest.raises(kl.TraceError, match="'outer' changes while the model runs"):
        compile_function(changing, [torch.ones(4)])


INTERPRET_THEN_COMPILE = """
import sys
import torch, triton, triton.language as tl
import kernel_lens as kl
from kernels import scaled
from comparing import Function
from support import check, compile_function

@triton.jit
def capped(x, out, n):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(x + i) * min(n, 2))

def forward(x):
    out = torch.empty_like(x)
    capped[(1,)](x, out, 5)
    return out

x = torch.randn(4)
assert kl.load(sys.argv[1]).verify(Function(scaled), (x,)).ok
check(compile_function(forward, [x]), lambda x: x * 2, [x])
"""


@pytest.mark.slow
def test_compiling_works_after_the_interpreter_ran_first(tmp_path):
    bundle = compile_function(kernels.scaled, [torch.ones(4)]).bundle.path
    script = tmp_path / "script.py"
    script.write_text(INTERPRET_THEN_COMPILE)
    paths = os.pathsep.join([str(Path(kernels.__file__).parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths, "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    run = subprocess.run([sys.executable, script, bundle], env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
