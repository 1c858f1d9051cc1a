"""Functions for `helion.kernel`."""

import helion
import helion.language as hl
import torch


def add(x, y):
    out = torch.empty_like(x)
    for tile in hl.tile(out.size()):
        out[tile] = x[tile] + y[tile]
    return out


def softmax(x, scale: float):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        out[rows, :] = torch.softmax(x[rows, :] * scale, 1)
    return out


def matmul(x, weight):
    out = torch.empty([x.size(0), weight.size(1)], dtype=x.dtype, device=x.device)
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for depth in hl.tile(x.size(1)):
            total = torch.addmm(total, x[rows, depth], weight[depth, columns])
        out[rows, columns] = total
    return out


def over_its_length(x):
    length = hl.specialize(x.size(0))
    out = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        out[tile] = x[tile] / length
    return out


def new(function, **settings):
    """A kernel that has never run, and that Helion will not tune."""
    return helion.kernel(function, autotune_effort="none", **settings)
