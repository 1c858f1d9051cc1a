"""The generator's index arithmetic agrees with Python's integers, and cancels what views introduce."""

import itertools

import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from kl_trace._generate.index import Div, Var, dense_axes, flatten, loops, of, unflatten
from kl_trace._sizes.arithmetic import at_most, quotient

N = sympy.Symbol("n", integer=True, positive=True)
SIZES = st.sampled_from([1, 2, 3, 4, 6, 8, N, 2 * N, N + 1])


def number(size, n):
    return int(sympy.sympify(size).subs(N, n))


def evaluate(index, values, n):
    """As a kernel does, whose division is only right for numbers that are not negative."""

    def atom(one):
        if isinstance(one, Var):
            return values[one]
        top = evaluate(one.index, values, n)
        assert top >= 0
        return divmod(top, number(one.divisor, n))[not isinstance(one, Div)]

    return number(index.constant, n) + sum(number(factor, n) * atom(one) for one, factor in index.terms.items())


@settings(max_examples=150)
@given(
    st.lists(st.tuples(SIZES, SIZES, st.booleans()), min_size=1, max_size=3),
    SIZES,
    st.lists(st.tuples(SIZES, st.booleans(), SIZES), max_size=3),
)
def test_divisions_are_simplified_exactly(terms, offset, steps):
    axes = loops(size for size, _, _ in terms)
    index = of(Var(1)) + offset
    for axis, (size, factor, flipped) in zip(axes, terms, strict=True):
        index += (of(axis) * -1 + (size - 1) if flipped else of(axis)) * factor
    made = index
    for divisor, remainder, factor in steps:
        made = made.divide(divisor)[remainder] * factor
    for n in (1, 3):
        for point in itertools.product(*(range(number(axis.size, n)) for axis in axes)):
            values = dict(zip(axes, point, strict=True))
            expected = evaluate(index, values, n)
            for divisor, remainder, factor in steps:
                expected = divmod(expected, number(divisor, n))[remainder] * number(factor, n)
            assert evaluate(made, values, n) == expected
            if bounds := made.bounds():
                assert number(bounds[0], n) <= expected <= number(bounds[1], n)


@given(st.lists(SIZES, min_size=1, max_size=4))
def test_flattening_and_unflattening_cancel(sizes):
    indices, (flat,) = tuple(map(of, loops(sizes))), loops([sympy.prod(sizes)])
    assert unflatten(flatten(indices, sizes), sizes) == indices
    assert flatten(unflatten(of(flat), sizes), sizes) == of(flat)


def test_only_a_position_that_reaches_each_place_once_is_dense():
    row, column = loops([N, 4])
    assert dense_axes(of(column) * N + of(row), 4 * N) == (column, row)
    for position in (of(row) * 8 + of(column), of(row) * 4 + of(column) + 1, of(row) + of(column), of(column)):
        assert dense_axes(position, 4 * N) is None


def test_only_what_holds_for_every_size_is_proved():
    assert at_most(N, N * N) and at_most(3, 2 * N + 1) and quotient(6 * N * N + 3 * N, 3 * N) == 2 * N + 1
    assert not at_most(2, N) and not at_most(N, 1000) and quotient(N, 2) is quotient(4, N) is None
