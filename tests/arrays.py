"""Compares numpy arrays, for the processes that have no torch."""

import numpy as np

# Relative to the largest finite value of an output.
TOLERANCES = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 2e-2}


def compare(found, expected, what):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), f"{what}: {found.dtype} {found.shape}"
    if np.array_equal(found, expected):
        return
    assert expected.dtype.name in TOLERANCES, f"{what}: {(found != expected).sum()} values differ"
    tolerance, found, expected = TOLERANCES[expected.dtype.name], found.astype(np.float32), expected.astype(np.float32)
    peak = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * peak, err_msg=what)
