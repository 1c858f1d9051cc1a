"""`compile` says so if a model is slower than its module. Every time here is made up."""

import dataclasses
import itertools
import re

import pytest
import torch
from lens_models import shift

import kernel_lens as kl
import kl_trace
from kl_trace._verify import speed, validate
from support import both_backends, device_of

IDLE = [10] * 4


@pytest.mark.parametrize(
    ("compiled", "eager", "empty", "is_slower"),
    [
        pytest.param([1200, 1300, 5000], [1000] * 3, IDLE, True, id="slower"),
        pytest.param([1200] * 3, [1000, 1000, 9000], IDLE, True, id="one slow call of eager"),
        pytest.param([1200] * 3, [1000] * 3, [10, 10, 10, 2000], True, id="one hiccup"),
        pytest.param([1100] * 3, [1000] * 3, IDLE, False, id="by a small share"),
        pytest.param([40] * 3, [10] * 3, IDLE, False, id="by a few microseconds"),
        pytest.param([5000, 900, 5000], [1000] * 3, IDLE, False, id="noise in its calls"),
        pytest.param([1200] * 3, [500, 1200, 1200], IDLE, False, id="one lucky call of eager"),
        pytest.param([5000] * 3, [1000] * 3, [10, 2000, 10, 2000], False, id="a busy card"),
    ],
)
def test_only_a_clear_loss_on_an_idle_card_counts(compiled, eager, empty, is_slower):
    assert speed.Timings(compiled, eager, empty).is_slower == is_slower


class Logged(torch.nn.Module):
    """It changes its input and its state, and a third call in a row would overrun the state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(2, 6))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        x.add_(1)
        self.rows.index_copy_(0, self.count, shift(x, 1.0).softmax(-1))
        self.count += 1
        return self.rows + torch.rand_like(self.rows)


class Product(torch.nn.Module):
    def forward(self, x):
        return x @ x.T


@pytest.fixture
def warnings_of(backend, monkeypatch, empty_cache, caplog):
    """Compiles a model whose calls seem to take `compiled_us`, while eager's take 1,000 and each launch 400."""
    if backend == "reference":
        monkeypatch.setattr(kl_trace, "validate_bundle", lambda *given: validate.compare_graphs(*given, [backend]))
        monkeypatch.setattr(speed, "is_timed", lambda _: True)
    monkeypatch.delenv("KERNEL_LENS_CHECK_SPEED", raising=False)
    launches = speed._Race.launches
    monkeypatch.setattr(
        speed._Race, "launches", lambda race: [dataclasses.replace(timed, duration_ms=0.4) for timed in launches(race)]
    )

    def compile_at(compiled_us, module, x, **options):
        times = itertools.cycle([1000, 1000, compiled_us, 10, compiled_us, 10])

        def made_up_us(call, clock):
            call()
            compile_at.calls += 1
            return next(times)

        compile_at.calls = 0
        monkeypatch.setattr(speed, "_call_us", made_up_us)
        caplog.clear()
        kl.compile(module, x, "model", backend, **options)
        return [message for message in caplog.messages if "PyTorch" in message]

    return compile_at


@both_backends
def test_a_slower_model_is_told_its_kernels_and_lines_and_is_left_as_found(warnings_of, backend):
    device = device_of(backend)
    module, x = Logged().to(device), torch.ones(1, 6, device=device)
    generator = torch.get_rng_state if device == "cpu" else torch.cuda.get_rng_state
    random_state = generator()

    (warning,) = warnings_of(3000, module, x)

    heading, *parts, remedy = warning.splitlines()
    assert heading.startswith(f"'model' on {backend} is slower than PyTorch on the example")
    assert heading.endswith("a call takes 3,000 µs, against 1,000 µs.")
    assert any(re.match(r"  400 µs in the generated kernel 'fused_\w+', from .*test_speed.py:\d+", p) for p in parts)
    assert "shift_kernel" not in warning and "optimize=False" in remedy
    assert x.eq(1).all() and not module.rows.any() and not module.count.any()
    assert torch.equal(generator(), random_state)

    assert warnings_of(3000, module, x) == [warning]
    assert warnings_of.calls == 0


@both_backends
def test_a_plain_graph_is_told_the_runtimes_operators(warnings_of, backend):
    (warning,) = warnings_of(3000, Product(), torch.ones(4, 6, device=device_of(backend)))
    assert re.search(r"3,000 µs in the runtime's own operators: .*(Gemm|MatMul) at \S*test_speed.py:\d+", warning)
    assert "Try optimize=True" in warning


@both_backends
def test_a_faster_model_costs_one_round_and_no_warning(warnings_of, backend):
    assert warnings_of(500, Product(), torch.ones(4, 6, device=device_of(backend))) == []
    assert warnings_of.calls == 6


@both_backends
def test_a_failure_while_timing_does_not_fail_the_compile(warnings_of, backend, monkeypatch):
    def out_of_memory(race):
        raise torch.OutOfMemoryError("no memory")

    monkeypatch.setattr(speed._Race, "launches", out_of_memory)
    warnings = warnings_of(3000, Product(), torch.ones(4, 6, device=device_of(backend)))
    assert warnings == [f"'model' was not timed against PyTorch on {backend}: no memory"]
    assert kl.load("model").backends == [backend]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["onnx"])
def test_it_can_be_switched_off(warnings_of, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_CHECK_SPEED", "0")
    assert warnings_of(3000, Product(), torch.ones(4, 6, device="cuda")) == []
    assert warnings_of.calls == 0
