"""A model may call TorchScript functions, as DeBERTa does."""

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


@pytest.mark.parametrize("calls_before", [0, 5])
def test_a_traced_function_keeps_the_branch_of_its_own_example(calls_before):
    def shifted(x):
        return x + torch.ones(4) * 3 if x.dim() == 1 else -x

    traced = torch.jit.trace(shifted, torch.ones(4))

    def forward(x):
        return traced(x)

    x = torch.randn(3, 4)
    for _ in range(calls_before):
        forward(x)
    recording = Recording(forward, [x], dynamic_shapes([{0: "seq"}]))
    recording.check(forward, [torch.randn(7, 4)])
    torch.testing.assert_close(forward(x), x + 3)


def test_a_function_made_from_text_takes_keywords_and_defaults():
    unit = torch.jit.CompilationUnit(
        "def affine(x, scale: float = 2.0, shift: int = 1):\n    return x * scale + shift\n"
    )

    def forward(x):
        return unit.affine(x, shift=5)

    Recording(forward, [torch.ones(3)]).check(forward, [torch.randn(3)])


def test_a_method_of_a_torchscript_module_is_refused():
    method = torch.jit.script(torch.nn.ReLU()).forward
    with pytest.raises(TraceError, match="of a TorchScript module"):
        Recording(lambda x: method(x), [torch.ones(3)])
