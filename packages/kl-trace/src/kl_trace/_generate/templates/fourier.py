"""The kernel for Fourier transforms of a fixed length. It reads each point once, and writes each frequency once.

The length is a product of up to three radices, so a position has as many digits. A pass turns one digit of the position
into one digit of the frequency. Each thread holds all the values of that digit, and transforms them in its registers.
Between two passes the threads exchange their values, which Triton does through shared memory.

Triton's blocks have sizes that are powers of 2. So each digit is padded to one, and the lanes past a radix are idle.

The time that Triton takes to compile grows with the number of loads and stores, times the square of a kernel's length.
So each of those is one block for many values of a digit, which is split into a block for each value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from kl_trace._generate.index import ZERO, Index, Var, of, stride_along
from kl_trace._generate.rewrite import find
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.templates.butterflies import Complex, transform
from kl_trace._generate.values import Load, Local, TensorBuffer, Value, constant, load
from kl_trace._generate.writer import Writer
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2
from kl_trace._sizes.symbols import Size

_MAX_RADIX = 32
_MAX_PADDED = 8192  # The most points of a line, with the padding of its digits.
_MAX_THREADS = 256
_WARP = 32
_LINE = -1  # Stands for the line among the numbers of the digits.


@functools.lru_cache(256)
def radices_of(length: int) -> tuple[int, ...] | None:
    """The radices that transform `length` points with the least work, or None if one kernel cannot."""

    def splits(rest: int, largest: int, passes: int) -> Iterator[tuple[int, ...]]:
        if rest == 1:
            yield ()
        elif passes:
            for radix in range(2, largest + 1):
                if rest % radix == 0:
                    yield from ((radix, *others) for others in splits(rest // radix, radix, passes - 1))

    fitting = [each for each in splits(length, _MAX_RADIX, 3) if each and _padded(each) <= _MAX_PADDED]
    return min(fitting, key=lambda each: (len(each) * _padded(each), each), default=None)


def _padded(radices: Sequence[int]) -> int:
    return math.prod(map(next_power_of_2, radices))


@dataclass(frozen=True)
class _Pass:
    """How the lanes share the work on one digit.

    `sizes` has the padded size of each other digit and of the line, from the slowest among the lanes to the fastest.
    """

    digit: int
    sizes: dict[int, int]

    @property
    def width(self) -> int:
        """The number of lanes. The first pass has one for each thread, and a pass with a smaller radix has more."""
        return math.prod(self.sizes.values())

    def lanes(self, digit: int) -> str:
        """The value of another digit, or of the line, in each `lane`."""
        sizes = list(self.sizes.values())
        faster = math.prod(sizes[list(self.sizes).index(digit) + 1 :])
        return f"lane // {faster} % {self.sizes[digit]}"

    def begin(self, w: Writer, values: range) -> None:
        """Set `digit` and `lane` for a block that has all the lanes for each of these `values` of the digit.

        Bit operations hide from Triton that lanes are neighbours. It would give several to one thread, as a vector.
        """
        w.line(
            f"element = tl.arange(0, {len(values) * self.width})[:, None]",
            f"digit = {values.start} + (element >> {self.width.bit_length() - 1})",
            f"lane = element & {self.width - 1}",
        )


class Fourier(Template):
    """The template of the Fourier transform of each line of a tensor, with no normalisation.

    Its axes are the line, the frequency and the part. They may end early: with one part, the result is the real one.
    `parts` are the input's real part, and its imaginary one if there is any, at `position`. `sign` is -1 for the
    forward transform, and 1 for the inverse. A config's one block counts a program's lines.
    """

    contracts = True

    def __init__(self, axes: tuple[Var, ...], position: Var, parts: Sequence[Value], sign: int) -> None:
        radices = radices_of(position.size)
        assert radices is not None
        self.axes = axes
        self.operand_axes = (axes[0], position)
        self._radices = radices
        self._sign = sign
        self._dtype = parts[0].dtype
        self._tables = [self._twiddle_table(digit) for digit in range(len(radices) - 1)]
        self.tiles = tuple(load(table, [ZERO, ZERO]) for table in self._tables)
        self.extras = tuple(parts)

    def _twiddle_table(self, digit: int) -> TensorBuffer:
        """The factors after the pass of `digit`, by their part and by the number of that digit and the later ones."""
        radix, rest = self._radices[digit], math.prod(self._radices[digit + 1 :])
        steps = torch.outer(*(torch.arange(count, dtype=torch.float64, device="cpu") for count in (radix, rest)))
        angle = steps * (self._sign * 2 * math.pi / (radix * rest))
        data = torch.stack([angle.cos(), angle.sin()]).flatten(1).to(self._dtype)
        return TensorBuffer(self._dtype, tuple(data.shape), data=data, keeps_order=True)

    @property
    def _threads_per_line(self) -> int:
        return _padded(self._radices[1:])

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        each = self._threads_per_line
        is_strided = self._reads_across(target) or self._writes_across(target, parts[0].stores)
        counts = [_MAX_THREADS, 128] if is_strided else [128, 64]
        if target.at(self.axes[0].size, point) * each < _MAX_THREADS * target.processors:
            counts = [64]
        threads = dict.fromkeys(max(count, each) for count in counts)
        return [TileConfig(count // _WARP, (count // each,)) for count in threads]

    def _reads_across(self, target: Target) -> bool:
        """Whether neighbours in the input's memory belong to neighbouring lines."""
        line, position = self.operand_axes
        sites = find(Load, self.extras)
        largest = max(sites, key=lambda site: target.example(site.buffer.size), default=None)
        return largest is not None and _runs_across(largest.position, line, position, target)

    def _writes_across(self, target: Target, stores: Sequence[Store]) -> bool:
        return _runs_across(stores[0].position, self.axes[0], self.axes[1], target)

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        (lines,) = config.blocks
        passes = [self._pass(0, lines, across=self._reads_across(w.target))]
        for digit in range(1, len(self._radices)):
            passes.append(self._pass(digit, lines, across=self._writes_across(w.target, stores)))
        w.wait()
        points = self._load(w, passes[0], self.operand_axes[1], self.extras)
        for now, following, table in zip(passes, passes[1:], self._tables, strict=False):
            place = Var(table.shape[1])
            factors = self._load(w, now, place, [load(table, [ZERO + part, of(place)]) for part in range(2)])
            first, *others = transform(points, self._sign)
            turned = [first, *map(Complex.__mul__, others, factors[1:])]
            points = _exchange(w, turned, now, following)[: self._radices[following.digit]]
        self._store(w, passes[-1], transform(points, self._sign), stores)
        return ceil_div(self.axes[0].size, lines)

    def _pass(self, digit: int, lines: int, *, across: bool) -> _Pass:
        """The lanes run along the positions in the first pass and the frequencies in the last, or `across` lines."""
        others = [*reversed(range(digit)), *range(digit + 1, len(self._radices))]
        sizes = {other: next_power_of_2(self._radices[other]) for other in others}
        sizes = {**sizes, _LINE: lines} if across else {_LINE: lines, **sizes}
        return _Pass(digit, sizes)

    def _bind_line(self, w: Writer, now: _Pass) -> None:
        line, lines = self.axes[0], now.sizes[_LINE]
        fits = isinstance(line.size, int) and line.size % lines == 0
        w.bind(line, f"pid * {lines} + {now.lanes(_LINE)}", "line", is_block=True, overshoots=not fits)

    def _bind_number(self, w: Writer, axis: Var, now: _Pass, values: range, lower: Sequence[int]) -> None:
        """Bind `axis` to the number whose highest digit is the pass's own. `lower` has the others, from the lowest."""
        terms, tests = [], []
        weight = 1
        for digit in lower:
            terms.append(f"{now.lanes(digit)} * {weight}")
            weight *= self._radices[digit]
            if self._radices[digit] < now.sizes[digit]:
                tests.append(f"({now.lanes(digit)} < {self._radices[digit]})")
        number = " + ".join([*terms, f"digit * {weight}"])
        if tests:  # An idle lane gets a number past the end.
            number = f"tl.where({' & '.join(tests)}, {number}, {axis.size})"
        w.bind(axis, number, "number", is_block=True, overshoots=bool(tests) or values.stop * weight > axis.size)

    def _load(self, w: Writer, now: _Pass, position: Var, parts: Sequence[Value]) -> list[Complex]:
        """`parts` for each value of the pass's digit. `position` is the number of that digit and the later ones."""
        points: list[Complex] = []
        for values in _runs(self._radices[now.digit]):
            with w.scope():
                now.begin(w, values)
                self._bind_line(w, now)
                self._bind_number(w, position, now, values, range(len(self._radices) - 1, now.digit, -1))
                blocks = [f"tl.broadcast_to({w.value(part)}, ({len(values) * now.width}, 1))" for part in parts]
                found = [_unstacked(w, block, len(values), now.width, self._dtype) for block in blocks]
            imaginary = found[1] if len(parts) == 2 else [constant(0, self._dtype)] * len(values)
            points += map(Complex, found[0], imaginary)
        return points

    def _store(self, w: Writer, last: _Pass, points: Sequence[Complex], stores: Sequence[Store]) -> None:
        _, frequency, part = self.axes
        for values in _runs(ceil_div(frequency.size, math.prod(self._radices[:-1]))):
            blocks = [_stacked(w, each, last.width) for each in _parts([points[at] for at in values])[: part.size]]
            result = f"tl.join({', '.join(blocks)})" if part.size == 2 else blocks[0]
            with w.scope():
                last.begin(w, values)
                self._bind_line(w, last)
                self._bind_number(w, frequency, last, values, range(last.digit))
                w.bind_block(part, "0", part.size, "part", across=True)
                w.line(f"result = {result}.reshape({len(values) * last.width}, {part.size})")
                w.define_result("result", self.axes)
                w.store(stores)


def _runs(count: int) -> Iterator[range]:
    """`range(count)`, in runs whose lengths are powers of 2. For example, 7 gives runs of 4, 2 and 1."""
    start = 0
    while start < count:
        stop = start + 2 ** ((count - start).bit_length() - 1)
        yield range(start, stop)
        start = stop


def _parts(points: Sequence[Complex]) -> list[list[Value]]:
    """Two lists: the real parts of `points`, and their imaginary parts."""
    return [[point.real for point in points], [point.imaginary for point in points]]


def _runs_across(place: Index, line: Var, along: Var, target: Target) -> bool:
    """Whether a step to the next line moves `place` less than a step `along` the line."""
    down, onward = (abs(target.example(stride_along(place, axis) or 0)) for axis in (line, along))
    return 0 < down < onward


def _stacked(w: Writer, values: Sequence[Value], width: int) -> str:
    """A block with a row of `width` lanes for each of `values`. Their count is a power of 2."""

    def joined(some: Sequence[Value]) -> str:
        if len(some) == 1:
            return f"tl.broadcast_to({w.value(some[0])}, ({width},))"
        return w.let(f"tl.join({joined(some[::2])}, {joined(some[1::2])})")

    return w.let(f"{joined(values)}.reshape({width}, {len(values)}).permute(1, 0)")


def _unstacked(w: Writer, block: str, count: int, width: int, dtype: torch.dtype) -> list[Value]:
    """The reverse of `_stacked`."""

    def split(name: str, rows: int) -> list[Value]:
        if rows == 1:
            return [Local(dtype, name)]
        even, odd = w.fresh("even"), w.fresh("odd")
        w.line(f"{even}, {odd} = tl.split({name})")
        return [value for pair in zip(split(even, rows // 2), split(odd, rows // 2), strict=True) for value in pair]

    shape = (width, *[2] * (count.bit_length() - 1))
    return split(w.let(f"{block}.reshape({count}, {width}).permute(1, 0).reshape({shape})"), count)


def _exchange(w: Writer, points: Sequence[Complex], now: _Pass, following: _Pass) -> list[Complex]:
    """Take the points that each lane has after a pass, and give those that each lane needs for the next."""
    padded = [*points, *[points[-1]] * (next_power_of_2(len(points)) - len(points))]
    before = {now.digit: len(padded), **now.sizes}
    order = tuple(map(list(before).index, [following.digit, *following.sizes]))

    def moved(values: Sequence[Value]) -> list[Value]:
        block = f"{_stacked(w, values, now.width)}.reshape{tuple(before.values())}.permute{order}"
        return _unstacked(w, block, now.sizes[following.digit], following.width, values[0].dtype)

    reals, imaginaries = _parts(padded)
    return list(map(Complex, moved(reals), moved(imaginaries)))
