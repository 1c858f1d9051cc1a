"""Compiled C++ and Python must agree on every expression: the same value, or a fault in both."""

import ctypes
import itertools
import math
import random
import struct

import numpy as np
import pytest

from handmade import AWKWARD_NAMES
from kl_codegen import build_library, cpp_expr, cpp_string
from kl_core import OPERATORS, Expr, ExpressionError

SYMBOLS = ["a", "b", "c"]
EDGES = [0, 1, 2, 3, 7, 63, 64, 2**31 - 1, 2**31, 2**32 + 5, 2**53 + 1, 2**62, 2**62 + 1, 2**63 - 1]
INTEGERS = [*EDGES, *(-n for n in EDGES[1:]), -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -3.0, 0.1, 1e-320, 2.0**63, -(2.0**63), 1e308, math.inf, -math.inf, math.nan]


def integer(rng):
    return rng.choice([rng.choice(INTEGERS), rng.randint(-9, 9), rng.randint(-999, 999), rng.randint(-(2**40), 2**40)])


def expression(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return Expr.of(rng.choice([*SYMBOLS, integer(rng), integer(rng), rng.choice(FLOATS)]))
    while True:
        op = rng.choice(list(OPERATORS))
        try:
            return Expr(op, tuple(expression(rng, depth - 1) for _ in range(OPERATORS[op].arity)))
        except ExpressionError:  # A float went to an operator of integers.
            continue


def load(source):
    return ctypes.CDLL(str(build_library("test", f'#include "kl_tables.h"\n{source}')))


def in_python(expr, sizes):
    try:
        return repr(expr.evaluate(dict(zip(SYMBOLS, sizes, strict=True))))
    except ExpressionError:
        return "fault"


def compare(expressions, points):
    """Gives the values that were compared."""
    library = load(
        "".join(
            f"KL_EXPORT bool f{i}(const kl::Int* s, kl::Value* out) "
            f"{{ kl::Math m; out->{'f' if e.is_float else 'i'} = {cpp_expr(e, SYMBOLS)}; return m.fault; }}\n"
            for i, e in enumerate(expressions)
        )
    )
    values = []
    for i, expr in enumerate(expressions):
        function, out = library[f"f{i}"], (ctypes.c_double if expr.is_float else ctypes.c_int64)()
        function.restype = ctypes.c_bool
        for sizes in points:
            fault = function((ctypes.c_int64 * 3)(*sizes), ctypes.byref(out))
            values.append("fault" if fault else repr(out.value))
            assert values[-1] == in_python(expr, sizes), f"{expr} at {sizes}"
    return values


def test_random_expressions_agree():
    rng = random.Random(0)
    expressions = [expression(rng, rng.randint(1, 4)) for _ in range(800)]
    values = compare(expressions, [[integer(rng) for _ in SYMBOLS] for _ in range(40)])
    integers = [int(value) for value in values if value.lstrip("-").isdigit()]
    assert 1000 < values.count("fault") < len(values) / 2
    assert sum(n < -(2**31) for n in integers) > 500
    assert sum(n > 2**31 for n in integers) > 500


def test_each_operator_agrees_on_each_pair_of_edge_integers():
    expressions = [Expr(op, tuple(map(Expr.of, SYMBOLS[: known.arity]))) for op, known in OPERATORS.items()]
    assert compare(expressions, [(a, b, 5) for a in INTEGERS for b in INTEGERS])


def test_each_operator_agrees_on_edge_floats():
    expressions = [
        Expr(op, tuple(map(Expr.of, operands)))
        for op, known in OPERATORS.items()
        if known.takes_floats and known.arity < 3
        for operands in itertools.product([*FLOATS[1::2], math.nan, "a"], repeat=known.arity)
    ]
    assert compare(expressions, [(a, 0, 0) for a in INTEGERS])


@pytest.mark.parametrize(
    ("op", "operands", "value"),
    [("floordiv", (-7, 2), -4), ("mod", (-7, 2), 1), ("mod", (7, -2), -1), ("round", (2.5,), 2)],
)
def test_the_semantics_are_pythons(op, operands, value):
    assert compare([Expr(op, tuple(map(Expr.of, operands)))], [(0, 0, 0)]) == [repr(value)]


def test_half_precision_rounds_as_numpy_does():
    half = load("KL_EXPORT int half(double value) { return kl::half_bits(value); }").half
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = np.append((exact[:-1] + exact[1:]) / 2, 65520)
    values = np.concatenate([exact, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [np.inf, -0.0]])
    with np.errstate(over="ignore"):
        assert [half(ctypes.c_double(value)) for value in values] == values.astype(np.float16).view(np.uint16).tolist()
    assert math.isnan(struct.unpack("e", struct.pack("H", half(ctypes.c_double(math.nan))))[0])


def test_text_stays_text():
    texts = [*AWKWARD_NAMES, "".join(map(chr, range(256))), "\n1"]
    library = load("".join(f"KL_EXPORT const char text{i}[] = {cpp_string(text)};\n" for i, text in enumerate(texts)))
    for i, text in enumerate(texts):
        expected = text.encode(errors="backslashreplace") + b"\0"
        assert (ctypes.c_char * len(expected)).in_dll(library, f"text{i}").raw == expected
