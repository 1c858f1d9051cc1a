"""Text that the model makes of a size or a tensor is eager's, unless it is only a message."""

import collections
import dataclasses
import io
import json
import logging
import sys
import warnings

import numpy as np
import pytest
import torch

import kernel_lens as kl
from support import check, compile_function

LENGTH = ({0: torch.export.Dim("length", min=2, max=5)},)
FACTORS = {"3": 5, "4": 7, "(4,)": 9, "torch.Size([4])": 11, "True": 13, "2.0": 15, "tensor(3)": 17, "03": 19}

Sizes = collections.namedtuple("Sizes", "rows")


def written(x):
    buffer = io.StringIO()
    buffer.write(f"{x.shape[0]}")
    return buffer.getvalue()


def printed(x):
    buffer = io.StringIO()
    print(x.shape[0], end="", file=buffer)
    return buffer.getvalue()


OF_SIZES = {
    "written to a buffer": written,
    "printed to a buffer": printed,
    "f-string": lambda x: f"{x.shape[0]}",
    "str": lambda x: str(x.shape[0]),
    "tuple": lambda x: repr(tuple(x.shape)),
    "shape": lambda x: str(x.shape),
    "named tuple": lambda x: str(Sizes(x.shape[0])).removeprefix("Sizes(rows=").removesuffix(")"),
    "spec": lambda x: f"{x.shape[0]:02d}",
    "json": lambda x: json.dumps({"shape": x.shape}, default=str)[11:-2],
    "numpy": lambda x: str(np.array(x.shape))[1:-1],
    "test": lambda x: str(x.shape[0] > 3),
    "float": lambda x: str(x.shape[0] / 2),
}
OF_TENSORS = {"f-string": lambda t: f"{t}", "str": str, "spec": lambda t: f"{t:02d}"}


@pytest.mark.parametrize("name", OF_SIZES)
def test_a_key_made_of_a_size(name):
    def forward(x):
        return x * FACTORS.get(OF_SIZES[name](x), 1)

    compiled = compile_function(forward, [torch.ones(3)], dynamic_shapes=LENGTH)
    for length in range(2, 6):
        check(compiled, forward, [torch.randn(length)])


@pytest.mark.parametrize("name", OF_TENSORS)
def test_a_key_made_of_a_tensor_that_no_input_decides(name):
    def forward(x):
        return x * FACTORS.get(OF_TENSORS[name](torch.arange(5)[3]), 1)

    check(compile_function(forward, [torch.ones(3)]), forward, [torch.randn(3)])


@pytest.mark.parametrize("name", OF_TENSORS)
def test_a_key_made_of_data_is_refused(name):
    def forward(x):
        return x * FACTORS.get(OF_TENSORS[name](x.sum().long()), 1)

    with pytest.raises(kl.TraceError, match=r"test_text\.py:\d+ makes text of a value"):
        compile_function(forward, [torch.ones(3)])


def test_a_key_made_of_a_buffer_that_changes_is_refused():
    steps = torch.zeros((), dtype=torch.int64)

    def forward(x):
        key = str(steps)
        steps.add_(1)
        return x * FACTORS.get(key, 1)

    with pytest.raises(kl.TraceError, match="makes text of a value"):
        compile_function(forward, [torch.ones(3)])


@dataclasses.dataclass
class Report:
    rows: torch.Tensor


def test_a_message_fixes_no_size_and_reads_no_value():
    logger = logging.Logger("model")
    logger.addHandler(logging.StreamHandler())

    def forward(x):
        print(x, x.shape, Report(x), f"{x.mean():.2f} {x.sum().item()}", [str(size) for size in x.shape])
        print(f"{x.shape[0]:03d}", json.dumps(x.shape))
        print(x.shape, file=sys.stderr)
        sys.stdout.write(f"{x.shape}")
        logger.warning("%s %s", x.shape, Report(x))
        warnings.warn(f"{x.shape[0]} rows", stacklevel=1)
        error_msg = f"{x.shape} is no vector"
        torch._assert(x.dim() == 1, f"{error_msg}: {x}")
        with torch.profiler.record_function(f"rows_{x.shape[0]}"):
            return x * 2

    with pytest.warns(UserWarning, match="rows"):
        compiled = compile_function(forward, [torch.ones(3)], dynamic_shapes=({0: torch.export.Dim("n", max=500)},))
    x = torch.randn(321)
    torch.testing.assert_close(compiled(x), x * 2)
