"""Prologues: operands that a template computes from small weights, so that the wide ones are never written.

A quantised weight is some expression such as `((packed >> 4) - zero) * scale`. Whatever its spelling, there is a
*code* in it: the first value that has only a few possibilities, here the four bits. The codes are computed at
compile time, and stored in the order in which a matrix product reads them fastest.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kl_trace._compat.torch_api import real_tensors
from kl_trace._generate.evaluate import can_evaluate, evaluate, grid
from kl_trace._generate.half_arithmetic import SmallInteger, in_half
from kl_trace._generate.index import Index, Lookup, Var, loops, of
from kl_trace._generate.ops import LIBDEVICE, Op
from kl_trace._generate.program import IndexedView, LoopProgram
from kl_trace._generate.rewrite import Rewrite, definition_at, find, walk
from kl_trace._generate.values import Apply, Load, TensorBuffer, Value, bitcast, constant, index_value
from kl_trace._interpreter.memory import bits_of
from kl_trace._sizes.arithmetic import power_of_2_factor
from kl_trace._sizes.symbols import Size

_MAX_NODES = 300  # The most values in a prologue. A weight that needs more is written to memory.
_WORD_BITS = 16
_SPANS = (32, 16)  # The choices for `Prologue.span`, the better first.
_TILE = 64  # The words of this many columns lie together in memory, for each step along the depth.
_CHUNK = 1 << 24  # The most codes that are computed at once.
_SAMPLE = 64  # The columns on which a value is first tried as the code.
# A small integer in the low bits of this word is the float `offset + integer`.
_MAGIC = {torch.bfloat16: (0x4300, 128), torch.float16: (0x6400, 1024)}


@dataclass(frozen=True)
class Prologue:
    """A weight matrix as the expression `value` of its `column` and its `depth`.

    If its codes are repacked, they lie in 16-bit words with several `fields` each. A step of `fields * span` along the
    depth takes `span` words of a column. For example, 4-bit codes have 4 fields. With a span of 32, word `i` then holds
    the codes `i`, `i + 32`, `i + 64` and `i + 96` of its step. So each field is a block of a product's operand as it
    stands, and unpacking moves nothing between threads.

    If the codes are not repacked, `fields` and `span` are 0.
    """

    value: Value
    column: Var
    depth: Var
    fields: int = 0
    span: int = 0

    @property
    def is_repacked(self) -> bool:
        return self.fields != 0

    def at(self, column: Index, depth: Index) -> Value:
        return Rewrite({self.column: column, self.depth: depth})(self.value)


def prologue_of(
    p: LoopProgram, element: Callable[[Index, Index], Value], columns: Size, depth: Size
) -> Prologue | None:
    """The prologue for a matrix that is computed from weights. `element` loads it at a column and a depth."""
    column, place = loops([columns, depth])
    weight = _from_weights(p, element(of(column), of(place)))
    if weight is None or isinstance(weight, Load):
        return None
    if (repacked := _repacked_prologue(p, weight, column, place)) is not None:
        return repacked
    is_costly = any(value.op in LIBDEVICE for value in find(Apply, [weight]))  # Each block of rows would repeat it.
    return None if is_costly else Prologue(weight, column, place)


def _from_weights(p: LoopProgram, site: Value) -> Value | None:
    """If `site` loads a tensor that is computed from weights, the expression that computes it from those."""
    if not (isinstance(site, Load) and site.buffer.value is not None and p.is_fixed(site.buffer)):
        return None

    def inlined(value: Value) -> Value:
        return definition_at(value) if isinstance(value, Load) and value.buffer.data is None else value

    value: Value = site
    while any(other.buffer.data is None for other in find(Load, [value])):
        value = Rewrite(change=inlined)(value)
        if len(walk([value])) > _MAX_NODES:
            return None
    return value if find(Load, [value]) else None


def _repacked_prologue(p: LoopProgram, weight: Value, column: Var, depth: Var) -> Prologue | None:
    """`weight`, as it is computed from repacked codes. None if it has no codes that take as little room as it does."""
    if weight.free != {column, depth} or not (isinstance(column.size, int) and isinstance(depth.size, int)):
        return None
    source = max((site.buffer for site in find(Load, [weight])), key=_bytes)
    assert source.data is not None
    most_bits = 8 * _bytes(source) // (column.size * depth.size)
    for code in _bottlenecks(weight, source):
        if not can_evaluate(code):
            return None
        if code.free != weight.free:
            continue
        with real_tensors():  # New weights need not repeat this search. `_words` reads what they must satisfy.
            coding = _coding(code, column, depth, source.data.device, most_bits)
        if coding is None:
            continue
        fields = _WORD_BITS // coding.bits
        span = next((span for span in _SPANS if depth.size % (fields * span) == 0), None)
        if span is None:
            return None
        words = _shared(p, source.data, _words(coding, code, column, depth, span, source.data.device))
        tile = words.sizes[2]
        step, within = of(depth).divide(fields * span)
        word = words.at([of(column) // tile, step, of(column) % tile, within % span])
        half = weight.dtype if weight.dtype in _MAGIC else torch.float16
        decoded = coding.decoded(p, word, within // span * coding.bits, half)
        rest = Rewrite(known=_side_tables(p, weight, code, column, depth))
        return Prologue(in_half(rest(weight), rest(code), decoded, half), column, depth, fields, span)
    return None


def _bytes(buffer: TensorBuffer) -> int:
    return int(buffer.size) * buffer.dtype.itemsize


def _shared(p: LoopProgram, source: Tensor, words: Tensor) -> IndexedView:
    """A constant with these `words`. It is an earlier product's, if that has made equal ones from the same `source`."""
    known = p.shared.setdefault(("repacked", source.data_ptr(), words.shape), [])
    for view in known:
        if view.buffer.data is not None and torch.equal(view.buffer.data, words):
            return view
    known.append(p.constant(words))
    return known[-1]


def _bottlenecks(root: Value, source: TensorBuffer) -> list[Value]:
    """The values that lie on every path from a load of `source` to `root`. The nearest to the loads comes first."""

    def reads_source(values: Sequence[Value]) -> bool:
        return any(isinstance(value, Load) and value.buffer is source for value in values)

    found = []
    for candidate in walk([root]):
        around = [value for value in walk([root], lambda value: value is candidate) if value is not candidate]  # noqa: B023
        if reads_source(walk([candidate])) and not reads_source(around):
            found.append(candidate)
    return found


@dataclass(frozen=True)
class _Coding:
    """How the values of a code are stored in `bits` bits.

    Whole numbers are stored as their distance from `least`. Other values are stored as their place in `table`, which
    ascends by their bits. With neither, the value is a float8_e4m3fn without a NaN, and is stored as it is.
    """

    dtype: torch.dtype
    bits: int
    least: int | None = None
    table: Tensor | None = None

    def encoded(self, values: Tensor) -> Tensor:
        if self.least is not None:
            return values.int() - self.least
        if self.table is not None:
            return torch.searchsorted(bits_of(self.table).long(), bits_of(values).long().contiguous(), out_int32=True)
        return values.view(torch.uint8).int()

    def holds(self, values: Tensor, codes: Tensor) -> bool:
        """Whether `codes`, which `encoded` gave for `values`, stand for exactly those."""
        if self.least is not None:
            restored = (codes.clamp(0, 2**self.bits - 1) + self.least).to(self.dtype)
        elif self.table is not None:
            restored = self.table[codes.clamp(max=len(self.table) - 1)]
        else:
            return bool((codes & 0x7F != 0x7F).all())  # Those bits are a NaN.
        return bool((bits_of(restored) == bits_of(values)).all())

    def decoded(self, p: LoopProgram, word: Value, start: Index, half: torch.dtype) -> SmallInteger | Value:
        """The code that begins at bit `start` of the int16 `word`."""
        greatest = 2**self.bits - 1
        if self.table is not None:
            table = p.constant(torch.cat([self.table, self.table.new_zeros(greatest + 1 - len(self.table))]))
            return table.at([of(Lookup(_picked(word, start, greatest), greatest + 1))])
        if self.least is None:
            return _from_e4m3(word, start, half)
        magic, offset = _MAGIC[half]
        low = bitcast(half, _picked(word, start, min(greatest, offset - 1), magic))
        if greatest < offset:
            return SmallInteger(low, self.least - offset, self.least, self.least + greatest)
        # Only seven bits fit into a bfloat16's fraction. The eighth chooses whether 128 or 256 is subtracted.
        taken = bitcast(half, _picked(word, start, offset, magic + offset))
        return SmallInteger(low - taken, self.least + offset, self.least, self.least + greatest)


def _picked(word: Value, shift: Index, mask: int, flips: Value | int = 0) -> Value:
    """`word >> shift & mask ^ flips`. A shift from -8 to 0 is to the left. The mask must drop the bits that come in."""
    return word.apply(Op.PICK_BITS, index_value(shift + 32, torch.int16), mask, flips)


def _from_e4m3(word: Value, start: Index, half: torch.dtype) -> Value:
    """The float8_e4m3fn at bit `start` of `word`, in the type `half`.

    Its sign and its other bits move to where `half` has them. A multiplication then corrects the exponent's bias.
    """
    shift, factor = (4, 2.0**120) if half == torch.bfloat16 else (7, 2.0**8)
    sign = _picked(word, start - 8, -0x8000)
    return bitcast(half, _picked(word, start - shift, 0x7F << shift, sign)) * constant(factor, half)


def _chunks(code: Value, column: Var, depth: Var, device: torch.device, width: int) -> Iterator[Tensor]:
    """All codes, as matrices of `width` columns of the product, each with all of the depth."""
    for start in range(0, column.size, width):
        columns = range(start, min(start + width, column.size))
        yield evaluate(code, grid({column: columns, depth: range(depth.size)}, device)).expand(len(columns), -1)


def _width(depth: Var) -> int:
    """How many columns of codes to compute at once: whole tiles, with about `_CHUNK` codes in all."""
    return max(_CHUNK // int(depth.size) // _TILE, 1) * _TILE


def _coding(code: Value, column: Var, depth: Var, device: torch.device, most_bits: int) -> _Coding | None:
    """The narrowest way to store `code` in at most `most_bits`, if there is one."""
    if most_bits < 2 or (code.dtype.itemsize > 4 and code.dtype.is_floating_point):
        return None
    seen: Tensor | None = None
    coding = None
    sample = next(_chunks(code, column, depth, device, _SAMPLE))
    for values in itertools.chain([sample], _chunks(code, column, depth, device, _width(depth))):
        found = _distinct(values)
        if found is None:
            return None
        seen = found if seen is None else torch.cat([seen, found]).unique()
        coding = _narrowest(seen.view(code.dtype), most_bits)
        if coding is None:
            return None
    return coding


def _distinct(values: Tensor) -> Tensor | None:
    """The distinct values, as their bits. For integers, that is all from the least to the greatest.

    None if those are more than a byte can tell apart.
    """
    if values.is_floating_point() and values.itemsize > 1:
        return bits_of(values).unique()  # type: ignore[no-any-return]
    if values.is_floating_point():
        counts = torch.bincount(values.view(torch.uint8).flatten(), minlength=256)
        return counts.nonzero()[:, 0].to(torch.uint8).view(torch.int8).sort().values
    low, high = (int(end) for end in values.aminmax())
    if high - low >= 256:
        return None
    return bits_of(torch.arange(low, high + 1, device=values.device).to(values.dtype))


def _narrowest(values: Tensor, most_bits: int) -> _Coding | None:
    """The narrowest coding for a code that has these `values`, which ascend by their bits."""
    wide = values.double()
    is_whole = bool(((wide == wide.round()) & (wide.abs() <= 256) & (wide.signbit() == (wide < 0))).all())
    for bits in (2, 4, 8):
        if bits > most_bits:
            break
        if is_whole and wide.max() - wide.min() < 2**bits:
            return _Coding(values.dtype, bits, least=_least(int(wide.min()), int(wide.max()), bits))
        if bits == 8 and values.dtype == torch.float8_e4m3fn and not wide.isnan().any():
            return _Coding(values.dtype, bits)
        if bits < 8 and len(values) <= 2**bits and values.itemsize > 1:
            return _Coding(values.dtype, bits, table=values)
    return None


def _least(low: int, high: int, bits: int) -> int:
    """The number that gets the code 0. The range of an integer type is preferred, since new weights keep to it."""
    usual = (0, -(2 ** (bits - 1)))
    return next((least for least in usual if least <= low and high < least + 2**bits), min(low, 257 - 2**bits))


def _words(coding: _Coding, code: Value, column: Var, depth: Var, span: int, device: torch.device) -> Tensor:
    """The packed codes. The axes are a tile of columns, a step of the depth, a column of the tile, and a word."""
    tile = min(power_of_2_factor(column.size), _TILE)
    shifts = torch.arange(0, _WORD_BITS, coding.bits, dtype=torch.int32, device=device)[:, None]
    packed = []
    for values in _chunks(code, column, depth, device, _width(depth)):
        codes = coding.encoded(values)
        if not coding.holds(values, codes):
            raise AssertionError("The coding was chosen for these values.")
        fields = codes.reshape(len(values) // tile, tile, -1, len(shifts), span)
        packed.append((fields << shifts).sum(3, dtype=torch.int32).to(torch.int16).transpose(1, 2))
    return torch.cat(packed).contiguous()


def _side_tables(p: LoopProgram, weight: Value, code: Value, column: Var, depth: Var) -> dict[Value, Value]:
    """Better loads for the tables that have a number for each group of the depth, such as scales.

    The numbers for one group come to lie together. Two 16-bit numbers are loaded as one word, since a narrower load
    cannot run ahead of its use.
    """
    better: dict[Value, Value] = {}
    inner = set(walk([code]))
    for site in find(Load, [weight]):
        is_table = site not in inner and site.free == {column, depth} and not site.children and can_evaluate(site)
        size = _group_size(site, depth) if is_table and site.dtype.itemsize in (2, 4) else 1
        if size == 1 or column.size % 2 or column.size * depth.size // size > site.buffer.size:
            continue
        assert site.buffer.data is not None
        places = grid({depth: range(0, depth.size, size), column: range(column.size)}, site.buffer.data.device)
        table = _shared(p, site.buffer.data, evaluate(site, places).contiguous().view(torch.int32))
        pair, side = of(column).divide(4 // site.dtype.itemsize)
        word = table.at([of(depth) // size, pair])
        if site.dtype.itemsize == 2:
            # Triton keeps a prologue in registers only if it comes from nothing but loads and constants.
            shifts = p.constant(torch.tensor([0, 16], dtype=torch.int32, device=site.buffer.data.device))
            word = word.apply(Op.SHIFT_RIGHT, shifts.at([side])).to(torch.int16)
        better[site] = word if word.dtype == site.dtype else bitcast(site.dtype, word)
    return better


def _group_size(site: Load, depth: Var) -> int:
    """The longest run of the depth, among the powers of 2, over which `site` stays the same."""
    size = power_of_2_factor(depth.size)
    while size > 1:
        group, member = Var(depth.size // size), Var(size)
        if member not in Rewrite({depth: of(group) * size + of(member)})(site).free:
            break
        size //= 2
    return size
