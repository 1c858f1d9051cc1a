"""Fusion does not compute a costly tensor again for each of its many readers."""

import pytest
import torch
from torch.nn import functional as F

from generated import generate, randn
from kl_trace._generate import fusion

ROWS = torch.arange(40)


@pytest.mark.parametrize(
    ("forward", "kernels"),
    [
        pytest.param(lambda x: x.sin()[ROWS % 4], 2, id="gather"),
        pytest.param(lambda x: F.avg_pool2d(x.sin(), 7, 1, 3), 2, id="window"),
        pytest.param(lambda x: torch.cat([x[:1].sin().expand(4, -1, -1), x], 2), 2, id="broadcast"),
        pytest.param(lambda x: (x + 1)[ROWS % 4], 1, id="cheap"),
        pytest.param(lambda x: torch.stack([x.sin(), x, x, x]), 1, id="stack"),
        pytest.param(lambda x: F.pad(x.sin(), (20, 20)), 1, id="pad"),
    ],
)
@pytest.mark.slow(keep_every=2)
def test_costly_work_that_is_read_often_gets_a_kernel(forward, kernels, monkeypatch):
    monkeypatch.setattr(fusion, "_LAUNCH_ELEMENTS", 0)
    generate(forward, [randn(4, 8, 8, dtype=torch.float32)], kernels=kernels, validate=False)
