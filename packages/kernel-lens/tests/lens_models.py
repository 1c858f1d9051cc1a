"""Small models, and factories for the command line."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256})], key=["n"])
@triton.jit
def shift_kernel(x, out, n, amount, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + amount, mask=i < n)


def scale(x, factor, out=None):
    out = torch.empty_like(x) if out is None else out
    scale_kernel[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), factor, BLOCK=128)
    return out


def shift(x, amount):
    out = torch.empty_like(x)
    shift_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), amount)
    return out


def is_traced():
    """Lets a model do something that its trace does not see."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


class TwoSteps(torch.nn.Module):
    """Each of `changes` maps a number of rows to what is added to a constant there, which a trace cannot see."""

    def __init__(self, **changes):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.changes = torch.nn.Linear(6, 6), changes

    def change(self, name, x):
        return self.changes[name](len(x)) if name in self.changes and not is_traced() else 0.0

    def forward(self, x):
        h = self.linear(scale(x, 2.0 + self.change("first", x))) + self.change("between", x)
        return shift(h, 1.0 + self.change("second", x)).tanh() + self.change("last", x)


ROWS = ({0: torch.export.Dim("rows", min=1, max=40)},)


def two_steps(device="cpu", **changes):
    return {
        "model": TwoSteps(**changes).to(device),
        "inputs": (torch.randn(8, 6, device=device),),
        "dynamic_shapes": ROWS,
    }


def as_pair():
    return TwoSteps(), (torch.randn(8, 6),)


def wrong_at_the_top():
    return two_steps(second=lambda rows: 0.5 * (rows == 40))


def on_gpu():
    return two_steps("cuda")


def broken():
    raise KeyError("no such checkpoint")
