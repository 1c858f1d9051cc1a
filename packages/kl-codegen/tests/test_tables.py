"""The generated tables, read back through the runtime's own planner."""

import ctypes
import dataclasses
import re

import pytest

import handmade
import kl_codegen
from kl_core import BuildError, Condition, Param

PLANNER = """
KL_EXPORT const char* plan(kl::Int n, kl::Int* bytes) {
  static kl::Error error;
  kl::Shape input{1, {n}};
  kl::Plan planned;
  if (!kl::plan(*kOps[0], &input, planned, error)) return error.text;
  *bytes = planned.bytes[1];
  return nullptr;
}
"""


def planner(spec, folder):
    handmade.seal(folder)
    source = kl_codegen.tables_source([spec]) + PLANNER
    function = ctypes.CDLL(str(kl_codegen.build_library("test", source, kl_codegen.cubin_files([spec], folder)))).plan
    function.restype = ctypes.c_char_p

    def plan(n):
        size = ctypes.c_int64()
        error = function(ctypes.c_int64(n), ctypes.byref(size))
        return size.value if error is None else error.decode()

    return plan


def test_the_plugin_enforces_the_domain(tmp_path):
    plan = planner(handmade.spec(), tmp_path)
    assert [plan(1), plan(4096)] == [4, 16384]
    assert "kernel scale at n=4097: n is outside the compiled range 1..4096" in plan(4097)
    assert "outside the compiled range" in plan(0)
    assert "the code at model.py:7 needs n != 13" in plan(13)


def test_names_reach_errors_as_text_and_change_no_code(tmp_path):
    def named(name):
        spec = handmade.spec(name)
        (variant,) = spec.variants
        variant = dataclasses.replace(
            variant,
            params=tuple(dataclasses.replace(param, name=name) for param in variant.params),
            binary=dataclasses.replace(variant.binary, entry=name),
            constants={name: name},
        )
        return dataclasses.replace(
            spec,
            buffers=tuple(dataclasses.replace(buffer, name=name) for buffer in spec.buffers),
            variants=(variant,),
            domain=dataclasses.replace(spec.domain, conditions=(Condition(spec.domain.conditions[0].holds, name),)),
        )

    sources = [kl_codegen.tables_source([named(name)]) for name in ["plain", *handmade.AWKWARD_NAMES]]
    assert len({re.sub(r'"(?:[^"\\\n]|\\[0-7]{3})*"', '""', source) for source in sources}) == 1
    name = '"); %s%n */\n模型\\'
    assert f"kernel {name} at n=13: the code at {name} needs" in planner(named(name), tmp_path)(13)


def test_a_kernel_past_the_limits_is_refused_by_name():
    spec = handmade.spec("wide")
    variant = dataclasses.replace(spec.variants[0], params=(Param("n", "scalar", "i32", handmade.N),) * 513)
    with pytest.raises(BuildError, match="'wide' has 513 parameters, and the limit is 512"):
        kl_codegen.tables_source([dataclasses.replace(spec, variants=(variant,))])
