"""No generated kernel loads registers that an unfinished product of sm_90 still reads."""

import re

import pytest
import torch.nn.functional as F

from generated import force, generate, randn
from kl_trace._generate.templates.base import TileConfig
from kl_trace._generate.templates.matmul import Product
from kl_trace._generate.templates.tma import TmaAccess
from support import both_backends, device_of


@both_backends
@pytest.mark.parametrize("through_registers", [False, True])
def test_products_stay_under_way_only_if_they_read_shared_memory(through_registers, backend, monkeypatch):
    load = TmaAccess.load

    def computing(access, *args):
        """The left operand has no negative element, so this changes only the way that it takes."""
        block = load(access, *args)
        return f"tl.abs({block})" if access.tiles.block[0] == 128 else block

    force(monkeypatch, Product, TileConfig(8, (128, 256, 64), 4, tma=True))
    if through_registers:
        monkeypatch.setattr(TmaAccess, "load", computing)
    rows, depth = (8192, 4096) if backend == "onnx" else (128, 512)
    weight = randn(256, depth).to(device_of(backend)) / 16
    compiled = generate(lambda x: F.linear(x, weight).relu(), [randn(rows, depth).abs()], backend, arch="sm_90")
    (listing,) = (file.read_text() for file in compiled.path.rglob("*.ptx"))
    assert bool(re.search(r"wgmma.mma_async.*\}, \{", listing)) == through_registers
    assert bool(re.search(r"wait_group.sync.aligned [1-9]", listing)) != through_registers
