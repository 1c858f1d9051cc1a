"""Weights that are lent to a bundle are neither uploaded nor overwritten."""

import ctypes
import dataclasses

import numpy as np

import handmade
from kl_core import GpuWeights


def test_only_the_weights_that_are_not_lent_on_this_gpu_are_uploaded(driver, tmp_path):
    owners = ctypes.create_string_buffer(b"abcd", 4)
    lent = {0: {(0, 4): ctypes.addressof(owners)}, 1: {(4, 4): 512}}
    bundle = dataclasses.replace(handmade.seal(tmp_path, weights=b"abcdefgh"), lent=lent)
    weights = GpuWeights()
    addresses = weights.upload(bundle, {"first": (0, 4), "second": (4, 4)}, 0)
    assert addresses["first"] == ctypes.addressof(owners) and ctypes.string_at(addresses["second"], 4) == b"efgh"
    weights.overwrite({0: np.zeros(4, np.uint8)}, 0)
    assert owners.raw == b"abcd"
    weights.close()
