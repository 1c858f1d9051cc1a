"""Short Fourier transforms as straight-line arithmetic on values. A part that is known to be 0 costs nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from kl_trace._generate.values import Value, constant


def _is_zero(value: Value) -> bool:
    return value is constant(0, value.dtype)


def _sum(left: Value, right: Value) -> Value:
    if _is_zero(left):
        return right
    return left if _is_zero(right) else left + right


def _difference(left: Value, right: Value) -> Value:
    if _is_zero(right):
        return left
    return -right if _is_zero(left) else left - right


def _product(left: Value, right: Value) -> Value:
    return constant(0, left.dtype) if _is_zero(left) or _is_zero(right) else left * right


@dataclass(frozen=True)
class Complex:
    """A complex number, as two values."""

    real: Value
    imaginary: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(_sum(self.real, other.real), _sum(self.imaginary, other.imaginary))

    def __sub__(self, other: Complex) -> Complex:
        return Complex(_difference(self.real, other.real), _difference(self.imaginary, other.imaginary))

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            _difference(_product(self.real, other.real), _product(self.imaginary, other.imaginary)),
            _sum(_product(self.real, other.imaginary), _product(self.imaginary, other.real)),
        )

    def times(self, number: complex) -> Complex:
        """The product with a fixed number."""
        dtype = self.real.dtype
        return self * Complex(constant(float(number.real), dtype), constant(float(number.imag), dtype))


def _root(steps: int, length: int) -> complex:
    """exp(2πi steps / length), exact at each quarter of a turn."""
    quarters, rest = divmod(4 * steps, length)
    if rest == 0:
        return (1, 1j, -1, complex(0, -1))[quarters % 4]
    angle = 2 * math.pi * (steps % length) / length
    return complex(math.cos(angle), math.sin(angle))


def transform(points: Sequence[Complex], sign: int) -> list[Complex]:
    """The Fourier transform of `points`, with no normalisation. `sign` is -1 forward, and 1 for the inverse."""
    length = len(points)
    if length == 2:
        return [points[0] + points[1], points[0] - points[1]]
    factor = next((each for each in (4, 2, 3, 5) if each < length and length % each == 0), None)
    if factor is None:
        return _of_odd_length(points, sign)
    rest = length // factor
    inner = [transform(points[start::rest], sign) for start in range(rest)]
    outer = [
        transform([line[low].times(_root(sign * low * start, length)) for start, line in enumerate(inner)], sign)
        for low in range(factor)
    ]
    return [outer[frequency % factor][frequency // factor] for frequency in range(length)]


def _of_odd_length(points: Sequence[Complex], sign: int) -> list[Complex]:
    """A frequency and its mirror image share their products: the cosines take sums, and the sines differences."""
    length = len(points)
    half = range(1, length // 2 + 1)
    sums = {at: points[at] + points[-at] for at in half}
    differences = {at: points[at] - points[-at] for at in half}
    found = {0: sum(sums.values(), points[0])}
    for frequency in half:
        roots = {at: _root(sign * at * frequency, length) for at in half}
        even = sum((sums[at].times(roots[at].real) for at in half), points[0])
        sines = (differences[at].times(complex(0, roots[at].imag)) for at in half)
        odd = functools.reduce(Complex.__add__, sines)
        found[frequency] = even + odd
        found[length - frequency] = even - odd
    return [found[frequency] for frequency in range(length)]
