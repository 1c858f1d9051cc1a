"""Compares numpy arrays as `comparing` does tensors, for the processes that have no torch."""

import numpy as np

# Relative to an element or to the typical one, whichever is larger.
TOLERANCES = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 2e-2}


def typical_magnitude(array):
    """The size of the terms that an element near 0 may be the sum of. A few large elements do not raise it.

    It is four times the median magnitude, and at most the maximum. Of two middle values, the median is the lower.
    """
    magnitudes = np.abs(array[np.isfinite(array) & (array != 0)])
    if not magnitudes.size:
        return 0
    middle = (magnitudes.size - 1) // 2
    median = np.partition(magnitudes, middle)[middle]
    return min(4 * median, magnitudes.max())


def compare(found, expected, what):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), f"{what}: {found.dtype} {found.shape}"
    if np.array_equal(found, expected):
        return
    assert expected.dtype.name in TOLERANCES, f"{what}: {(found != expected).sum()} values differ"
    tolerance = TOLERANCES[expected.dtype.name]
    found = found.astype(np.float64).ravel()
    expected = expected.astype(np.float64).ravel()
    magnitudes = np.where(np.isfinite(expected), np.abs(expected), 0)
    scale = np.maximum(magnitudes, typical_magnitude(expected))
    with np.errstate(invalid="ignore"):  # The difference of two equal infinities is NaN.
        close = np.abs(found - expected) <= tolerance * scale
    close |= (found == expected) | (np.isnan(found) & np.isnan(expected))
    wrong = np.flatnonzero(~close)
    first = wrong[:4]
    assert not wrong.size, f"{what}: {wrong.size} of {close.size} differ: {found[first]} for {expected[first]}"
