"""The cases of the operator sweep, with a file for each group of families.

A case is a function that gives a function or a module, followed by its inputs. A module takes the device, the type and
the layout of its first input.
"""

import itertools

from sweep_cases import (
    attention,
    convolutions,
    elementwise,
    images,
    indexing,
    matmuls,
    quantised,
    reductions,
    sequences,
    sorting,
)

_GROUPS = (sequences, attention, convolutions, sorting, images, indexing, reductions, matmuls, quantised, elementwise)
# The groups take turns, so that a sweep which runs out of time has seen some of each.
_IN_TURN = itertools.chain.from_iterable(itertools.zip_longest(*(group.CASES.items() for group in _GROUPS)))

CASES = dict(filter(None, _IN_TURN))
