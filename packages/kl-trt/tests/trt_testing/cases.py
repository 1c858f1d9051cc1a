"""The corpus, and models that exercise what is special to TensorRT."""

import contextlib
import sys

import pytest
import torch
import triton
import triton.language as tl

import kernel_lens as kl
from corpus import patterns
from corpus.registry import BS, CASES, Call, Case
from kl_core import DTYPES

EXAMPLE, OTHER = (4, 16), (3, 21)


@triton.jit
def threshold(x, keep, counts, flags, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    hit = tl.load(keep + i, mask=inside) & (tl.load(x + i, mask=inside) > 0)
    tl.store(flags + i, hit, mask=inside)
    tl.store(counts + i, tl.load(counts + i, mask=inside) + 100 * hit.to(tl.uint8), mask=inside)


def bool_and_uint8(batch, seq):
    def forward(m, x, keep, counts):
        flags = torch.empty_like(keep)
        threshold[(triton.cdiv(x.numel(), 64),)](x, keep, counts, flags, x.numel(), BLOCK=64)
        return flags, torch.where(flags, x, -x)

    def reference(m, x, keep, counts):
        flags = keep & (x > 0)
        counts += 100 * flags.to(torch.uint8)
        return flags, torch.where(flags, x, -x)

    x = torch.randn(batch, seq)
    return Call(forward, reference), (x, torch.randn(batch, seq) > -1, torch.randint(256, x.shape, dtype=torch.uint8))


@triton.jit
def fill(out, value):
    tl.store(out, value)


@triton.jit
def add_first(x, scalar, out):
    tl.store(out, tl.load(x) + tl.load(scalar))


def scalars_and_no_input(batch, seq):
    def forward(m, x):
        seed, out = x.new_empty(()), x.new_empty(())
        fill[(1,)](seed, 2.5)
        add_first[(1,)](x, seed, out)
        return out, x * out

    return Call(forward, lambda m, x: (x[0, 0] + 2.5, x * (x[0, 0] + 2.5))), (torch.randn(batch, seq),)


def mixed_precision(batch, seq):
    """The float32 parts overflow float16, and need their digits."""

    def wide(m, x, y):
        norms = [(each.float() * 3000).square().mean(-1).sqrt().half() for each in (x, x @ m.narrow.weight.T)]
        return m.narrow(x), (m.wide(y * 1e6) + 1e5) * 1e-3, *norms

    def forward(m, x, y):
        return wide(m, patterns.run_affine(x, None, 0.5), patterns.run_affine(y, None, 3.0))

    layers = {"narrow": torch.nn.Linear(64, 32).half(), "wide": torch.nn.Linear(64, 32)}
    module = Call(forward, lambda m, x, y: wide(m, x * 0.5, y * 3), **layers)
    return module, (torch.randn(batch, seq, 64).half(), torch.randn(batch, seq, 64))


def half_products(batch, seq):
    """Each way to lay out the operands. Halfway through the last product, each sum is past the largest float16."""

    def products(m, x):
        rows, weight, whole = x.flatten(0, 1), m.odd.weight, x.abs().ceil().repeat(1, 1, 64) * 32
        flat = m.odd(x), rows @ m.square.weight, rows.T @ rows, m.square.weight.T @ weight.T, m.one(x)
        stacked = x @ x.mT, x.mT @ x, (x @ x.mT) @ x, x.mT @ (x @ x.mT).mT
        return *flat, *stacked, m.cancelling(whole)

    sizes = {"odd": (64, 37), "square": (64, 64), "one": (64, 1), "cancelling": (4096, 8)}
    layers = {name: torch.nn.Linear(*size, bias=name == "odd").half() for name, size in sizes.items()}
    layers["cancelling"].weight.data[:] = torch.tensor([1, -1]).repeat_interleave(2048)
    module = Call(
        lambda m, x: products(m, patterns.run_affine(x, None, 2.0)), lambda m, x: products(m, x * 2), **layers
    )
    return module, (torch.randn(batch, seq, 64).half(),)


def twice_in_place(batch, seq):
    def forward(m, x):
        h = patterns.run_affine(x, None, 2.0)
        return patterns.run_affine(patterns.run_affine(h, x, 3.0, out=h), h, -2.0)

    return Call(forward, lambda m, x: -7 * x), (torch.randn(batch, seq),)


@triton.jit
def reverse(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + n - 1 - i, mask=i < n), mask=i < n)


def reversed_bits(x):
    out = torch.empty_like(x)
    bits = getattr(torch, f"int{8 * x.itemsize}")
    reverse[(triton.cdiv(x.numel(), 256),)](x.view(bits), out.view(bits), x.numel(), BLOCK=256)
    return out


def every_type(batch, seq):
    """As inputs, weights, outputs and between launches, with whole words and without. No bit may change."""

    def chain(step, m, *given):
        inner = [step(step(x).reshape(-1, 1)).reshape(x.shape) for x in given[:2]]
        return *inner, *map(step, (*given[2:], m.weights, m.levels)), given[0].clone().mT.mT

    def flipped(x):
        return x.view(getattr(torch, f"int{8 * x.itemsize}")).flatten().flip(0).view(x.dtype).reshape(x.shape)

    module = Call(lambda m, *x: chain(reversed_bits, m, *x), lambda m, *x: chain(flipped, m, *x))
    module.register_buffer("weights", torch.randn(601).bfloat16())
    module.register_buffer("levels", torch.randint(-128, 128, (1031,), dtype=torch.int8))
    # Float16 would take the first two for NaNs, and the third for a subnormal number.
    special = torch.tensor([-torch.inf, torch.finfo(torch.bfloat16).min, 1e-38])
    odd = torch.cat([special, torch.randn(batch * seq * 3)])[: batch * seq * 3].reshape(batch, seq, 3).bfloat16()
    ids, wide = torch.randint(-(2**62), 2**62, (batch, seq)), torch.randn(batch, seq, 2).bfloat16()
    return module, (odd, torch.randn(batch, seq).to(torch.float8_e4m3fn), ids, wide, torch.randn(batch, seq).double())


def bfloat_products(batch, seq):
    """The last operands have their batch in the middle."""

    def products(m, x):
        middle = x.transpose(0, 1)
        return m.odd(x), x @ x.mT, x.mT @ x, torch.bmm(middle, middle.mT)

    odd = torch.nn.Linear(16, 37, bias=False).bfloat16()
    module = Call(lambda m, x: products(m, patterns.run_affine(x, None, 2.0)), lambda m, x: products(m, x * 2), odd=odd)
    return module, (torch.randn(batch, seq, 16).bfloat16(),)


def joined_and_cut(batch, seq):
    """Where TensorRT drops the concatenation or the slice, a part lies at an address that is not aligned."""

    def parts(scale, x):
        rows, root = x.flatten(0, 1), x.flatten(0, 1).abs().sqrt()
        joined = torch.cat([scale(rows, 2.0), scale(rows, 3.0), root])
        return joined, scale(root, 4.0), scale(joined[1:].clone(), 5.0)

    module = Call(
        lambda m, x: parts(lambda t, factor: patterns.run_affine(t, None, factor), x), lambda m, x: parts(torch.mul, x)
    )
    return module, (torch.randn(batch, seq, 3),)


def top_indices(batch, seq):
    """A standard operator's int64 result goes to a launch and to an output."""

    def places(step, x):
        best = x.topk(2).indices
        return step(best - 3), best

    module = Call(lambda m, x: places(reversed_bits, x), lambda m, x: places(lambda t: t.flip(0, 1, 2), x))
    return module, (torch.randn(batch, seq, 6),)


PLAIN = ("bool_and_uint8", "mixed_precision", "half_products", "bfloat_products", "joined_and_cut", "top_indices")
ALL = {
    **{name: case for name, case in CASES.items() if case.build.__module__ == patterns.__name__},
    "bool_and_uint8": Case(bool_and_uint8, 3, [BS] * 3, "any", "bridged tensors", (2,)),
    "scalars_and_no_input": Case(scalars_and_no_input, 3, [BS], "any", "rank 0; a launch that reads nothing", ()),
    "mixed_precision": Case(mixed_precision, 3, [BS] * 2, "any", "float16 beside float32", ()),
    "half_products": Case(half_products, 3, [BS], "any", "float16 products that add in float32", ()),
    "twice_in_place": Case(twice_in_place, 3, [BS], "any", "an output that may overwrite its input", ()),
    "every_type": Case(every_type, 3, [BS] * 5, "any", "types that travel as words", ()),
    "bfloat_products": Case(bfloat_products, 3, [BS], "any", "bfloat16 products", ()),
    "joined_and_cut": Case(joined_and_cut, 3, [BS], "any", "parts of a larger tensor", ()),
    "top_indices": Case(top_indices, 3, [BS], "any", "int64 from a standard operator", ()),
}
ALL |= {f"{name}_generated": ALL[name] for name in PLAIN[:3]}


class Counter(torch.nn.Module):
    """Its methods read one weight, and update one state, both of a type that TensorRT 8.6 lacks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(40, 16).bfloat16())
        self.register_buffer("seen", torch.zeros(40, 16).bfloat16())

    def add(self, ids):
        self.seen[ids] = self.table[ids] * 2
        return ids + 1

    def score(self, x):
        return (self.table * self.seen * x).sum(1)


@contextlib.contextmanager
def without_tensorrt():
    """A host that has none builds the plugins for every version."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", None)
        yield


def compile_case(name, device, dynamic=True):
    """The cases about TensorRT's own layers keep them."""
    module, inputs = ALL[name](*EXAMPLE, device)
    dims = {"batch": torch.export.Dim("batch", min=1, max=8), "seq": torch.export.Dim("seq", min=1, max=64)}
    shapes = tuple({axis: dims[symbol] for axis, symbol in axes.items()} for axes in ALL[name].axes)
    label = f"trt_{name}_{'dynamic' if dynamic else 'static'}"
    return compile_module(module, inputs, label, dynamic_shapes=shapes if dynamic else None, optimize=name not in PLAIN)


def compile_module(module, inputs, name, **options):
    return kl.compile(module, inputs, name=name, backends=["tensorrt"], **options)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def to_numpy(tensor):
    dense = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")].numpy()
    return dense.view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)
