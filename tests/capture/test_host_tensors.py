"""A model on the GPU may keep some tensors on the CPU. On `reference` all are there, so only a GPU tells them apart."""

import pytest
import torch

import kernel_lens as kl
from comparing import assert_matches
from kernels import scaled
from support import check, compile_function

pytestmark = pytest.mark.gpu

ROWS = {0: torch.export.Dim("rows", min=2, max=64)}
ORDER, WEIGHTS = torch.tensor([2, 0, 3, 1]), torch.tensor([0.5, -1.0, 2.0, 3.0])


def filled_on_the_host(x):
    row = torch.empty(4)
    row[:2], row[2:] = x[0, :2], WEIGHTS[2:]
    return x * (row + WEIGHTS).to(x.device)


def filled_from_the_host(x):
    row = x.new_empty(4)
    row.copy_(WEIGHTS)
    return x * (row + torch.arange(4, device=x.device))


def read_from_a_filled_constant(x):
    row = x.new_empty(4)
    row.copy_(WEIGHTS)
    return x * (row * torch.arange(4, device=x.device)).sum().item()


def assigned_through_a_mask(x):
    y = x.clone()
    y[y > 1] = torch.tensor(-3.0)
    return y


def assigned_at_host_indices(x):
    y = x.clone()
    y[:, ORDER[:2]] = torch.tensor(-3.0)
    return y


def updated_through_a_host_mask(x):
    y, mask = x.clone(), (x[:, 0] > 0).cpu()
    y[mask] = x[mask].exp()
    y[:, WEIGHTS > 0] += 1
    return y


USES = {
    "moved_literal": lambda x: x * (x.max() + torch.tensor(1).to(x)),
    "scalar_operand": lambda x: torch.where(x > 1, torch.tensor(0.5), x * torch.tensor(3.0)),
    "scalar_fill": lambda x: x.masked_fill(x > 1, torch.tensor(-2.0)),
    "moved_constant": lambda x: x * WEIGHTS.to(x.device),
    "constant_index": lambda x: x[:, ORDER],
    "list_index": lambda x: x[:, [3, 1, 1]],
    "constant_mask": lambda x: x[:, WEIGHTS > 0],
    "range_index": lambda x: x[torch.arange(x.shape[0]), x.argmax(1)],
    "round_trip": lambda x: (x.cpu().cumsum(0) * WEIGHTS).to(x.device),
    "host_mask": lambda x: x[(x[:, 0] > 0).cpu()],
    "mask_and_index": lambda x: x[(x[:, 0] > 0).cpu(), ORDER[:1]],
    "sum_through_a_mask": lambda x: x - x[(x > 0).cpu()].sum(),
    "host_sum_through_a_mask": lambda x: x - x[x > 0].cpu().sum(),
    "filled_through_a_mask": lambda x: x.index_put([(x > 1).cpu()], torch.tensor(-3.0)),
    "added_at_indices": lambda x: x.index_put([ORDER % 2], x[:1], accumulate=True),
    "split_at_indices": lambda x: torch.cat(x.tensor_split(torch.tensor([1, 3]), 1)[::-1], 1),
    "scalar_index": lambda x: x[:, ORDER[0]],
    "scalar_power": lambda x: x.abs() ** torch.tensor(1.5) / torch.tensor(3.0),
    "scalar_remainder": lambda x: torch.maximum(x, torch.tensor(0.25)) % torch.tensor(0.7),
    "host_nonzero": lambda x: x[(x[:, 0] > 0).cpu().nonzero()[:, 0]],
    "host_unique": lambda x: x.cpu().round().unique().to(x.device),
    "host_list": lambda x: x[: sum((x[:2, 0] > 0).cpu().long().tolist())],
    "host_repeats": lambda x: x.repeat_interleave(ORDER.to(x.device), 1),
    "host_scalar_of_data": lambda x: x - x.mean().cpu(),
}
USES |= {
    use.__name__: use
    for use in (
        filled_on_the_host,
        filled_from_the_host,
        read_from_a_filled_constant,
        assigned_through_a_mask,
        assigned_at_host_indices,
        updated_through_a_host_mask,
    )
}


def values(rows):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))


@pytest.mark.parametrize("name", USES)
def test_before_a_launch_and_a_read(name):
    def select(x, double=scaled):
        y = double(USES[name](x).contiguous())
        return y[y > 0]

    compiled = compile_function(select, [values(9)], "onnx", dynamic_shapes=(ROWS,))
    for rows in (2, 9, 37):
        check(compiled, lambda x: select(x, lambda y: y * 2), [values(rows)], "onnx")


def test_a_kernel_writes_pinned_memory_before_a_read():
    def select(x):
        y = scaled(x, out=torch.empty(x.shape, pin_memory=True))
        torch.cuda.synchronize()
        return y[y > 0]

    compiled = compile_function(select, [values(9)], "onnx", dynamic_shapes=(ROWS,))
    check(compiled, select, [values(37)], "onnx")


def test_a_state_on_the_host():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = torch.zeros(())

        def forward(self, x):
            self.calls += 1
            y = scaled(x * self.calls)
            return y[y > 0]

    x = values(9).to("cuda")
    compiled = kl.compile(Counting(), (x,), backends=["onnx"])
    for calls in (1, 2, 3):
        assert_matches(compiled(x), x[x > 0] * 2 * calls)


def test_an_example_with_gaps():
    """Its tape is run on the example's own memory and on a dense copy."""

    def model(x):
        return scaled(filled_on_the_host(x))

    x = values(18).to("cuda")[::2]
    compiled = kl.compile(model, (x,), name="gaps", backends=["onnx"])
    assert_matches(compiled(x.contiguous()), filled_on_the_host(x) * 2)
