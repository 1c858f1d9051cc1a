"""How the models of zoo.py are compared with eager, and timed."""

import copy
import time

import torch


def eager(module, inputs):
    with torch.no_grad():
        return module(*copy.deepcopy(inputs))


def difference(ours, theirs):
    pairs = zip(torch.utils._pytree.tree_leaves(ours), torch.utils._pytree.tree_leaves(theirs), strict=True)
    worst = 0.0
    for a, b in pairs:
        if a.shape != b.shape or a.dtype != b.dtype:
            return float("inf")
        error = (a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-9)
        worst = max(worst, error.nan_to_num(float("inf")).item())
    return worst


def micros(function, repeats=20):
    times = []
    for _ in range(repeats + 4):
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return round(1e6 * sorted(times[4:])[repeats // 2])
