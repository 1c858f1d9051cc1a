"""Small models, one per kind of launch that exporters are known to get wrong."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from corpus.registry import BS, Call, case

ANY = "batch, seq"


def blocks(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def affine(x, bias, out, n, step, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i * step, mask=i < n) * scale
    if bias is not None:
        v += tl.load(bias + i, mask=i < n)
    tl.store(out + i, v, mask=i < n)


def run_affine(x, bias=None, scale=1.0, out=None, block=256):
    out = torch.empty_like(x) if out is None else out
    affine[blocks(x.numel())](x, bias, out, x.numel(), 1, scale, BLOCK=block)
    return out


@triton.jit
def copy2d(src, dst, cols, src_row, src_col, dst_row, dst_col, scale, BLOCK: tl.constexpr):
    r, c = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(src + r * src_row + c * src_col, mask=c < cols)
    tl.store(dst + r * dst_row + c * dst_col, v * scale, mask=c < cols)


def run_copy2d(src, dst, scale):
    rows, cols = src.shape
    copy2d[rows, triton.cdiv(cols, 64)](src, dst, cols, *src.stride(), *dst.stride(), scale, BLOCK=64)
    return dst


@case(1, [BS, BS], ANY, "PyTorch layers on both sides of a launch, grid lambda")
def linear_add_linear(batch, seq):
    module = Call(
        lambda m, x, y: m.second(run_affine(m.first(x), y)),
        lambda m, x, y: m.second(m.first(x) + y),
        first=torch.nn.Linear(48, 32),
        second=torch.nn.Linear(32, 8),
    )
    return module, (torch.randn(batch, seq, 48), torch.randn(batch, seq, 32))


@case(1, [BS], ANY, "None then an int equal to 1; one kernel, two specialisations; odd sizes; float scalar")
def none_then_one(batch, seq):
    module = Call(
        lambda m, x: run_affine(run_affine(x, None, 0.125, block=128), x, -3.0, block=512),
        lambda m, x: x * 0.125 * -3.0 + x,
    )
    return module, (torch.randn(batch, seq, 7),)


@triton.autotune(
    [
        triton.Config({"BM": 128, "BN": 128, "BK": 64}, num_warps=8, num_stages=3),
        triton.Config({"BM": 128, "BN": 256, "BK": 64}, num_warps=8, num_stages=3),
    ],
    key=["N", "K"],
)
@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    k = tl.arange(0, BK)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        left = tl.load(a + m * K + start + k[None, :], mask=(m < M) & (start + k[None, :] < K), other=0)
        right = tl.load(b + (start + k[:, None]) * N + n, mask=(start + k[:, None] < K) & (n < N), other=0)
        total = tl.dot(left, right, total)
    tl.store(c + m * N + n, total.to(c.dtype.element_ty), mask=(m < M) & (n < N))


def run_matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    matmul[lambda meta: (triton.cdiv(M, meta["BM"]), triton.cdiv(N, meta["BN"]))](a, b, c, M, N, K)
    return c


@case(1, [BS, {}], ANY, "autotune, over 48 KB of shared memory, sizes taken from two inputs")
def tuned_matmul(batch, seq):
    module = Call(lambda m, a, b: run_matmul(a.flatten(0, 1), b), lambda m, a, b: a.flatten(0, 1) @ b)
    return module, (torch.randn(batch, seq, 256).half() / 16, torch.randn(256, 384).half())


@triton.jit
def row_max(x, best, where, cols, BLOCK: tl.constexpr):
    r, c = tl.program_id(0), tl.arange(0, BLOCK)
    v = tl.load(x + r * cols + c, mask=c < cols, other=-float("inf"))
    tl.store(best + r, tl.max(v, 0))
    tl.store(where + r, tl.argmax(v, 0).to(tl.int64))


def run_row_max(x):
    best = x.new_empty(x.shape[:-1])
    where = torch.empty_like(best, dtype=torch.int64)
    row_max[(best.numel(),)](x, best, where, x.shape[-1], BLOCK=triton.next_power_of_2(x.shape[-1]))
    return best, where


@case(1, [BS], ANY, "a float32 and an int64 output, neither shaped like the input")
def max_and_index(batch, seq):
    return Call(lambda m, x: run_row_max(x), lambda m, x: tuple(x.max(-1))), (torch.randn(batch, seq, 100),)


@case(3, [BS], "batch; seq per power of two", "a constexpr that follows a varying size")
def block_follows_size(batch, seq):
    return Call(lambda m, x: run_row_max(x), lambda m, x: tuple(x.max(-1))), (torch.randn(batch, seq),)


@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def square(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if EVEN:
        v = tl.load(x + i)
        tl.store(out + i, v * v)
    else:
        v = tl.load(x + i, mask=i < n)
        tl.store(out + i, v * v, mask=i < n)


@case(3, [BS], ANY, "a heuristic that is true of the example and false of later inputs")
def heuristic_even(batch, seq):
    def forward(m, x):
        out = torch.empty_like(x)
        square[blocks(x.numel())](x, out, x.numel(), BLOCK=32)
        return out

    return Call(forward, lambda m, x: x * x), (torch.randn(batch, seq),)


@triton.jit
def count(ids, bins, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(bins + tl.load(ids + i, mask=i < n, other=0), 1.0, mask=i < n)


@case(2, [BS, BS], ANY, "atomics into two equal torch.zeros, which must start at zero on every run")
def atomics_into_zeros(batch, seq):
    def histogram(ids):
        bins = torch.zeros(16, device=ids.device)
        count[blocks(ids.numel())](ids, bins, ids.numel(), BLOCK=64)
        return bins

    module = Call(
        lambda m, a, b: histogram(a) - 2 * histogram(b),
        lambda m, a, b: (a.flatten().bincount(minlength=16) - 2 * b.flatten().bincount(minlength=16)).float(),
    )
    return module, tuple(torch.randint(16, (batch, seq), dtype=torch.int32) for _ in range(2))


@case(2, [BS], ANY, "an intermediate that PyTorch lays out transposed")
def transposed_intermediate(batch, seq):
    def forward(m, x):
        t = x.flatten(0, 1).t() + 1
        return run_copy2d(t, x.new_empty(t.shape), 2.0)

    return Call(forward, lambda m, x: (x.flatten(0, 1).t() + 1) * 2), (torch.randn(batch, seq, 24),)


@case(2, [BS], ANY, "offset, unaligned views read; two launches write parts of one filled buffer")
def slices_of_one_buffer(batch, seq):
    def forward(m, x):
        x = x.flatten(0, 1)
        out = x.new_full((x.shape[0], 40), 7.0)
        run_copy2d(x[:, 1:11], out[:, 3:13], 2.0)
        run_copy2d(x[:, 12:32:2], out[:, 20:30], -1.0)
        return out

    def reference(m, x):
        x = x.flatten(0, 1)
        out = x.new_full((x.shape[0], 40), 7.0)
        out[:, 3:13], out[:, 20:30] = x[:, 1:11] * 2, -x[:, 12:32:2]
        return out

    return Call(forward, reference), (torch.randn(batch, seq, 32),)


@case(2, [BS], ANY, "one tensor as input and output of a launch, its old value still needed")
def in_place_intermediate(batch, seq):
    def forward(m, x):
        h = x.relu()
        before = h.clone()
        run_affine(h, h, 2.0, out=h)
        return h + before

    return Call(forward, lambda m, x: 4 * x.relu()), (torch.randn(batch, seq, 16),)


@case(2, [BS, BS], ANY, "the caller's tensor is updated in place", mutates=(1,))
def state_input(batch, seq):
    module = Call(
        lambda m, x, state: run_affine(state, x, 0.5, out=state).tanh(),
        lambda m, x, state: state.mul_(0.5).add_(x).tanh(),
    )
    return module, (torch.randn(batch, seq, 16), torch.randn(batch, seq, 16))


@triton.jit
def halve(v):
    return v * 0.5


@triton.jit
def mixed(pair, out, n, negate, big, fine: tl.float64, FN: tl.constexpr, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = FN(tl.load(pair[0] + i, mask=i < n).to(TYPE)) * tl.load(pair[1]) + (big >> 32) + fine
    tl.store(out + i, tl.where(negate, -v, v), mask=i < n)


@case(3, [BS], ANY, "tuple, 0-d tensor, bool, int64, float64, function and dtype arguments; bfloat16 input")
def every_argument_kind(batch, seq):
    def forward(m, x):
        out = torch.empty_like(x, dtype=torch.float32)
        mixed[blocks(x.numel())]((x, m.gain), out, x.numel(), True, 5 << 32, 0.25, halve, tl.float32, BLOCK=128)
        return out

    gain = torch.nn.Parameter(torch.tensor(1.5))
    module = Call(forward, lambda m, x: -(x.float() * 0.5 * m.gain + 5.25), gain=gain)
    return module, (torch.randn(batch, seq, 8).bfloat16(),)


@torch.library.triton_op("corpus::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(affine)[blocks(x.numel())](x, None, out, x.numel(), 1, 3.0, BLOCK=256)
    return out


@torch.library.custom_op("corpus::negate", mutates_args=())
def negate(x: torch.Tensor) -> torch.Tensor:
    return run_affine(x, None, -1.0)


negate.register_fake(torch.empty_like)


@case(3, [BS], ANY, "launches behind torch.library.triton_op and custom_op")
def library_ops(batch, seq):
    return Call(lambda m, x: negate(triple(x)), lambda m, x: -3 * x), (torch.randn(batch, seq, 8),)


@triton.jit
def host_tiles(src, dst):
    row = tl.program_id(0) * 32
    dst.store([row, 0], src.load([row, 0]) + 1)


@triton.jit
def device_tiles(src, dst, rows):
    row = tl.program_id(0) * 32
    tile = tl.make_tensor_descriptor(src, [rows, 64], [64, 1], [32, 64]).load([row, 0])
    tl.make_tensor_descriptor(dst, [rows, 64], [64, 1], [32, 64]).store([row, 0], tile + 1)


@case(4, [BS], ANY, "TMA descriptors made on the host")
def host_descriptors(batch, seq):
    def forward(m, x):
        x = x.flatten(0, 1)
        out = torch.empty_like(x)
        host_tiles[(triton.cdiv(x.shape[0], 32),)](*(TensorDescriptor.from_tensor(t, [32, 64]) for t in (x, out)))
        return out

    return Call(forward, lambda m, x: x.flatten(0, 1) + 1), (torch.randn(batch, seq, 64),)


@case(4, [BS], ANY, "TMA descriptors made in the kernel, which need scratch memory sized by the grid")
def device_descriptors(batch, seq):
    triton.set_allocator(lambda size, align, stream: torch.empty(size, dtype=torch.int8, device="cuda"))

    def forward(m, x):
        x = x.flatten(0, 1)
        out = torch.empty_like(x)
        device_tiles[(triton.cdiv(x.shape[0], 32),)](x, out, x.shape[0])
        return out

    return Call(forward, lambda m, x: x.flatten(0, 1) + 1), (torch.randn(batch, seq, 64),)
