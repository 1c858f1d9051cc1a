"""The C++ host evaluates a manifest's expressions as Python does."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest

from kl_codegen import find_compiler
from kl_core import Expr, ExpressionError
from kl_core._spec.expr import OPERATORS
from kl_core._spec.serde import encode
from kl_ort._library import write_cpp_host

PROGRAM = r"""
#include <iostream>
#include "kernel_lens/expressions.h"
int main() {
  kernel_lens::Evaluator evaluate({{"n", 7}});
  for (const auto& expression : kernel_lens::Json::parse(std::cin)) {
    try {
      std::cout << evaluate(expression) << '\n';
    } catch (const std::runtime_error&) {
      std::cout << "fault\n";
    }
  }
}
"""
OPERANDS = [Expr.of(value) for value in ("n", 0, -3, 2, 2**62, 2.5, -0.75)]


def expressions():
    """Each operator on each choice of operands. A float result is scaled and floored, since sizes are integers."""
    for op, operator in OPERATORS.items():
        for operands in itertools.product(OPERANDS, repeat=operator.arity):
            if operator.takes_floats or not any(operand.is_float for operand in operands):
                made = Expr(op, operands)
                yield Expr("floor", (Expr("mul", (made, Expr.of(1.5))),)) if made.is_float else made


def in_python(expression):
    try:
        return str(expression.integer({"n": 7}))
    except ExpressionError:
        return "fault"


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("KL_TEST_ORT_INCLUDE"), reason="needs nlohmann/json under KL_TEST_ORT_INCLUDE")
def test_each_operator(tmp_path):
    (header,) = Path(os.environ["KL_TEST_ORT_INCLUDE"]).rglob("nlohmann/json.hpp")
    flags = ["-std=c++17", "-pthread", f"-I{header.parents[1]}", f"-I{write_cpp_host(tmp_path)}"]
    command = [*find_compiler(), *flags, "-xc++", "-", "-o", tmp_path / "evaluate"]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    cases = list(expressions())
    found = subprocess.check_output(tmp_path / "evaluate", input=json.dumps(encode(cases)), text=True).split()
    assert dict(zip(map(str, cases), found, strict=True)) == {str(case): in_python(case) for case in cases}
