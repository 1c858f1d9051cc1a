"""Convolutions. Their results lie channels-last wherever only generated kernels see them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, Index, flatten, loops, of, unflatten
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.prologue import prologue_of
from kl_trace._generate.templates.convolution import Convolution, MergedGroups, Windows
from kl_trace._generate.values import TemplateResult, Value, all_of, inside
from kl_trace._ir.operators import WhenEmpty, rule, when_empty
from kl_trace._ir.tape import Ref
from kl_trace._operators.arguments import per_axis
from kl_trace._operators.matmul import share_count, sum_of_shares
from kl_trace._sizes.arithmetic import plain, volume
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


# With fewer channels than this, an input is read where it lies. Moving its channels last would gain no wide loads.
_WIDE = 8
_UNROLLED_TAPS = 64  # A direct convolution with at most so many terms is spelled out, with no loop.
_STEP = 64  # The depth of a product's usual step.
_LEAST_SHARE = 1024  # The least depth of one share, where a product's depth is split among programs.
_MOST_SPLITS = 12  # The most such shares.
_MERGED = 32  # Narrow groups are merged up to so many input channels.


@dataclass(frozen=True)
class _Layer:
    """One convolution, which can be defined by direct loops or as a matrix product.

    `members` is above 1 after `with_groups_merged`: each of the `groups` then holds that many of the user's groups.
    """

    p: LoopProgram
    out: Ref
    x: IndexedView
    weight: IndexedView
    strides: Sequence[int]
    pads: Sequence[int]
    dilations: Sequence[int]
    groups: int
    members: int = 1

    @property
    def inputs(self) -> int:
        """The input channels of one group."""
        return int(self.weight.sizes[1])

    @property
    def outputs(self) -> int:
        """The output channels of one group."""
        return int(self.weight.sizes[0]) // self.groups

    def places(self, at: Indices, taps: Indices) -> list[Index]:
        """The input's pixel under the filter's `taps`, for the result's pixel `at`."""
        geometry = zip(at, taps, self.strides, self.dilations, self.pads, strict=True)
        return [index * stride + tap * dilation - pad for index, tap, stride, dilation, pad in geometry]

    def window(self, x: IndexedView, image: Index, channel: Index, at: Indices, taps: Indices) -> Value:
        """The element of `x` at those `places`. It is 0 in the padding."""
        places = self.places(at, taps)
        # Without padding every tap is inside, so none needs a mask.
        sides = zip(places, self.x.sizes[2:], self.pads, strict=True)
        tests = [inside(place, size) for place, size, pad in sides if pad]
        return x.at([image, channel, *places], all_of(tests))

    def stored_as(self, order: Sequence[int], *, tf32: bool = False) -> Element:
        """The weight, with its axes in this order in memory if it is a constant."""
        tensor = self.weight.tensor()
        if tensor is None or (tensor.permute(*order).is_contiguous() and not tf32):
            return self.weight.at
        key = (self.weight.ref or self.weight.buffer, tuple(order), tf32)
        if key not in self.p.shared:
            if tf32:  # TF32 lacks the low 13 bits of a float32. Add half of their range, and clear them.
                rounded = ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
                tensor = torch.where(tensor.isnan(), tensor, rounded)
            self.p.shared[key] = [self.p.constant(tensor.permute(*order))]
        (moved,) = self.p.shared[key]
        return lambda at: moved.at([at[axis] for axis in order])

    def direct(self) -> Element:
        """The convolution as loops: each element sums its own few products. That suits a depthwise one."""
        weight = self.stored_as([*range(1, self.weight.rank), 0])
        *others, width = terms = self.weight.sizes[1:]
        is_large = volume(terms) > _UNROLLED_TAPS
        # A large window reads each element many times, so it pays to have them lie as the weights do.
        source = _channels_last(self.p, self.x, now=True) if is_large and self.groups >= _WIDE else self.x

        def factors(at: Indices, within: Indices) -> tuple[Value, Value]:
            channel = at[1] // self.outputs * self.inputs + within[0]
            value = self.window(source, at[0], channel, at[2:], within[1:])
            return value.widened(), weight([at[1], *within]).widened()

        def term(at: Indices, within: Indices) -> Value:
            return Value.__mul__(*factors(at, within))

        def line(at: Indices, within: Indices) -> Value:
            total = term(at, [*within, ZERO])
            for tap in range(1, width):
                value, factor = factors(at, [*within, ZERO + tap])
                total = value.apply(Op.FMA, factor, total)
            return total

        if is_large and width <= _UNROLLED_TAPS // 2:
            total = self.p.fold(Fold.SUM, self.out.sizes, others, line, unroll=0)
        else:
            total = self.p.fold(Fold.SUM, self.out.sizes, terms, term, unroll=_UNROLLED_TAPS)
        if source is not self.x:  # A kernel that wrote another order would not load whole runs of channels.
            total = _channels_last(self.p, total, now=True)
        return total.at

    def with_groups_merged(self) -> _Layer:
        """The same convolution with fewer and wider groups, if its own are too narrow for the tensor cores."""
        tensor = self.weight.tensor()
        most = min(_MERGED // self.inputs, 2 * _MERGED // self.outputs)
        count = max((count for count in range(1, most + 1) if self.groups % count == 0), default=1)
        if tensor is None or count == 1:
            return self
        members = tensor.unflatten(0, (-1, count, self.outputs)).movedim(1, -1)
        blocks = torch.diag_embed(members, dim1=1, dim2=3)  # The group, the member, its output, the member, its input.
        merged = self.p.constant(blocks.flatten(3, 4).flatten(0, 2))
        return replace(self, weight=merged, groups=self.groups // count, members=count)

    def as_product(self) -> Element:
        """The convolution as a matrix product, of pixels by output channels.

        The depth runs over a window's taps and channels, in the order that the input has in memory.
        """
        p, x = self.p, self.x
        rank = self.weight.rank
        is_channels_last = self.inputs >= _WIDE or (x.ref is not None and x.ref.strides[1] == 1)
        order = [0, *range(2, rank), 1] if is_channels_last else list(range(rank))
        source = _channels_last(p, x) if self.inputs >= _WIDE else x
        tf32 = x.dtype == torch.float32 and p.target.conv_tf32 and self.weight.tensor() is not None
        weight = self.stored_as(order, tf32=tf32)
        pixels = [self.out.sizes[0], *self.out.sizes[2:]]
        terms = [self.weight.sizes[axis] for axis in order[1:]]
        splits = self._splits(volume(pixels), volume(terms))
        *axes, depth = loops([self.groups * splits, volume(pixels), self.outputs, volume(terms) // splits])
        batch, row, column = map(of, axes)
        group, split = unflatten(batch, [self.groups, splits])
        image, *at = unflatten(row, pixels)

        def within_filter(place: Index) -> list[Index]:
            term = dict(zip(order[1:], unflatten(place, terms), strict=True))
            return [term[axis] for axis in range(1, rank)]

        def filter_at(output: Index, place: Index) -> Value:
            return weight([output, *within_filter(place)])

        place = split * depth.size + of(depth)
        channel, *taps = within_filter(place)
        left = self.window(source, image, group * self.inputs + channel, at, taps)
        prologue = prologue_of(p, filter_at, self.weight.sizes[0], volume(terms))
        right = (filter_at if prologue is None else prologue.at)(group * self.outputs + column, place)
        windows = None
        if is_channels_last and set(self.strides) == {1}:
            places = (image, *self.places(at, taps), group * self.inputs + channel)
            windows = Windows((x.sizes[0], *x.sizes[2:], x.sizes[1]), places, tuple(map(plain, pixels)), self.inputs)
        template = Convolution if self.members == 1 else MergedGroups
        product = template(tuple(axes), depth, left, right, precision="tf32" if tf32 else "tf32x3", windows=windows)
        if isinstance(product, MergedGroups):
            product.count = self.members
            product.owners = channel // (self.inputs // self.members), column // (self.outputs // self.members)

        def element(at: Indices) -> Value:
            which, within = unflatten(at[1], [self.groups, self.outputs])
            return TemplateResult(torch.float32, product, (which, flatten([at[0], *at[2:]], pixels), within))

        if splits == 1:
            return element

        def share(at: Indices) -> Value:
            return TemplateResult(torch.float32, product, (at[0], flatten(at[1:-1], pixels), at[-1]))

        total = sum_of_shares(p, splits, [*pixels, self.outputs], share)
        total.buffer.follows = True
        return lambda at: total.at([at[0], *at[2:], at[1]])

    def _splits(self, rows: Size, depth: int) -> int:
        """Into how many shares the depth is cut, where few pixels would leave most of the GPU idle."""
        if self.groups > 1 or self.members > 1 or self.inputs % _STEP:
            return 1
        tiles = math.ceil(self.p.target.largest(rows) / 128) * math.ceil(self.outputs / 128)
        most = min(self.p.target.processors // max(tiles, 1), _MOST_SPLITS)
        return share_count(depth, _STEP, most=most, fewest=3, shortest=_LEAST_SHARE)


def _channels_last(p: LoopProgram, x: IndexedView, *, now: bool = False) -> IndexedView:
    """A copy of `x` with its channels last in memory. It costs nothing if `x` turns out to lie that way."""
    key = ("channels last", x.buffer, x.ref, p.version(x.buffer))
    if key not in p.shared:
        sizes = [x.sizes[0], *x.sizes[2:], x.sizes[1]]
        p.shared[key] = [p.define(sizes, lambda at: x.at([at[0], at[-1], *at[1:-1]]), now=now)]
    (moved,) = p.shared[key]
    moved.buffer.keeps_order = moved.buffer.follows = True
    return replace(moved, axes=(moved.axes[0], moved.axes[-1], *moved.axes[1:-1]))


@rule(aten.convolution.default)
def _convolution(
    p: LoopProgram, out: Ref, x: IndexedView, weight: IndexedView, bias: IndexedView | None, *settings: Any
) -> None:
    *geometry, transposed, _, groups = settings
    numbers = [*weight.sizes, groups, *(number for part in geometry for number in part)]
    fixed = all(isinstance(number, int) for number in numbers)
    if transposed or not fixed or not x.dtype.is_floating_point or 0 in x.sizes:
        raise Unsupported
    strides, pads, dilations = (per_axis(part, x.rank - 2) for part in geometry)
    convolution = _Layer(p, out, x, weight, strides, pads, dilations, groups)
    is_depthwise = convolution.inputs == 1 and groups > 1
    is_small = convolution.outputs < 4 and volume(weight.sizes[1:]) <= _UNROLLED_TAPS
    if is_depthwise or is_small:
        total = convolution.direct()
    elif x.dtype != torch.float64 and p.target.oldest >= 80:
        total = convolution.with_groups_merged().as_product()
    else:
        raise Unsupported

    def element(at: Indices) -> Value:
        value = total(at)
        return value if bias is None else value + convert(bias.at(at[1:2]), value.dtype)

    p.assign(out, element)
    p.buffer(out.storage).follows = True


when_empty(WhenEmpty.GIVES_EMPTY, aten.convolution)
