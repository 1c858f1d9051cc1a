"""A model may call functions of `torch.jit.script`, as DeBERTa does."""

import pytest
import torch

from comparing import dynamic_shapes
from kl_core import TraceError
from tracing import Recording

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def scaled_rows(x, factor: int):
    scale = torch.sqrt(torch.tensor(x.size(-1), dtype=torch.float) * factor)
    rows = torch.arange(x.size(0)).unsqueeze(1).expand([x.size(0), x.size(1)])
    return (x / scale + rows).relu() * (2 if torch.jit.is_scripting() else 3)


@pytest.mark.parametrize("calls_before", [0, 5])
def test_a_scripted_function_takes_dynamic_sizes_and_stays_usable(calls_before):
    scripted = torch.jit.script(scaled_rows)

    def forward(x):
        return scripted(x, factor=2) + torch.jit.is_scripting()

    x = torch.randn(3, 4)
    for _ in range(calls_before):
        forward(x)
    recording = Recording(forward, [x], dynamic_shapes([{0: "seq"}]))
    recording.check(forward, [torch.randn(7, 4)])
    torch.testing.assert_close(forward(x), scaled_rows(x, 2) / 3 * 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.trace(lambda x: x * 2, torch.ones(3)),
        lambda: torch.jit.script(torch.nn.ReLU()).forward,
        lambda: torch.jit.CompilationUnit("def double(x):\n    return x * 2\n").double,
    ],
    ids=["traced", "method", "text"],
)
def test_torchscript_with_no_python_function_is_refused(make):
    script = make()
    with pytest.raises(TraceError, match="is TorchScript"):
        Recording(lambda x: script(x), [torch.ones(3)])
