"""`kl.jit` never answers from a stale bundle."""

import copy
import importlib.metadata
import inspect
import types
from pathlib import Path

import pytest
import tomllib
import torch
from torch import nn

import kernel_lens as kl
from comparing import assert_matches
from kernels import scaled
from kl_trace._jit.survey import Survey
from kl_trace._jit.watch import Watch
from support import both_backends, device_of

GAIN = 1.0


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Identity()
        self.down, self.up = nn.Parameter(torch.randn(1, 4)), nn.Parameter(torch.randn(4, 1))
        self.register_buffer("sign", torch.tensor(1.0))
        self.register_buffer("table", torch.ones(4), persistent=False)
        self.options, self.steps, self.names = types.SimpleNamespace(scale={"a": 1.0}), [1.0], ["a"]

    def forward(self, x, shift=0.0):
        y = self.linear(x) + x @ (self.up @ self.down) * self.options.scale[self.names[0]] * self.steps[0]
        return self.drop(y if self.sign > 0 else -y) * self.table * GAIN + shift + self.training


def replace_data(module):
    module.up.data = module.up.data * 2


def merge_and_remove(module):
    module.adapter = nn.Linear(1, 1)
    module.linear.weight.data += 1
    del module.adapter


def fused_step(module):
    module.up.grad = torch.ones_like(module.up)
    torch.optim.AdamW([module.up], lr=0.5, fused=True).step()


def copy_as_a_list(module):
    torch._foreach_copy_([module.up.data], [module.up * 2])


WEIGHTS = [
    lambda m: m.linear.bias.add_(1),
    lambda m: m.linear.weight.data.mul_(2),
    lambda m: m.load_state_dict(Layer().state_dict()),
    lambda m: setattr(m, "down", nn.Parameter(m.down + 1)),
    lambda m: setattr(m, "linear", nn.Linear(4, 4).to(m.up.device).eval()),
    lambda m: torch._foreach_add_([m.up], 1),
    fused_step,
    copy_as_a_list,
    replace_data,
    merge_and_remove,
]
STRUCTURE = {
    "options.scale.a": lambda m: m.options.scale.update(a=2.0),
    "options.scale.b": lambda m: m.options.scale.update(b=2.0),
    "steps.0": lambda m: m.steps.__setitem__(0, 1),
    "names.1": lambda m: m.names.append("b"),
    "table": lambda m: m.table.data.mul_(3),
    "drop": lambda m: setattr(m, "drop", nn.ReLU()),
    "training": lambda m: m.train(),
    "linear._forward_hooks": lambda m: m.linear.register_forward_hook(lambda *a: a[2] * 2),
    "sign": lambda m: m.double(),
    "up": lambda m: setattr(m, "up", nn.Parameter(m.down.T)),
}


@both_backends
def test_changed_weights_are_loaded_with_no_compile(backend, compiles):
    module, x = Layer().to(device_of(backend)).eval(), torch.randn(3, 4, device=device_of(backend))
    model = kl.jit(module, backends=backend)
    for change in (id, *WEIGHTS):
        change(model)
        for _ in range(2):
            assert_matches(model(x), module(x))
    assert len(compiles) == 1
    module.linear.bias.zero_()
    assert_matches(model.compiled(x), module(x))


@both_backends
def test_a_changed_module_is_compiled_again(backend, compiles, monkeypatch):
    module, x = Layer().to(device_of(backend)).eval(), torch.randn(3, 4, device=device_of(backend))
    model = kl.jit(module, backends=backend, max_compiles=4)
    for count, change in enumerate(
        (id, STRUCTURE["linear._forward_hooks"], lambda m: m.sign.neg_(), nn.Module.train), 1
    ):
        change(model)
        assert_matches(model(x), module(x))
        assert len(compiles) == count
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    with pytest.raises(kl.UsageError, match=r"compiled 4 times.*'the global GAIN' changed.*\n.*max_compiles"):
        model(x)


@pytest.mark.parametrize("label", STRUCTURE)
def test_each_kind_of_change_is_noticed(label):
    module = Layer().eval()
    watch = Watch(Survey(module))
    module.eval(), module.state_dict(), module.linear.weight.sum()
    assert watch.is_quiet()
    STRUCTURE[label](module)
    assert not watch.is_quiet() and Survey(module).difference(watch.survey).startswith(label)


def test_a_replaced_method_is_noticed(monkeypatch):
    module = Layer()
    watch = Watch(Survey(module))
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x)
    assert not watch.is_quiet() and Survey(module).difference(watch.survey).startswith("Linear")


def test_only_the_globals_that_forward_may_load_count(monkeypatch):
    class Scaled(nn.Module):
        def forward(self, x):
            return self.gained(x.unrelated)

        def gained(self, x):
            return x * GAIN

        def report(self):
            return unrelated  # noqa: F821

    monkeypatch.setitem(globals(), "unrelated", 1)
    assert [name for _, name, _ in Survey(Scaled()).globals] == ["GAIN"]


def test_two_watches_both_see_a_write_to_a_tensor_with_no_version():
    with torch.inference_mode():
        module = nn.Linear(2, 2)
        first, second = Watch(Survey(module)), Watch(Survey(module))
        assert first.is_quiet() and second.is_quiet()
        address = torch._C._data_address(module.bias)
        module.bias.add_(1)
    assert list(first.changed_weights(Survey(module))) == ["bias"] and module.bias.data_ptr() == address
    Watch(Survey(module))
    assert not second.is_quiet()


@pytest.mark.parametrize("change", [fused_step, copy_as_a_list])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_that_keeps_the_mark_and_the_version_is_noticed(change, mode, monkeypatch):
    """On a GPU, the operators on lists of tensors leave a storage copy-on-write."""
    monkeypatch.setattr("kl_trace._jit.watch.is_unwritten", lambda tensor: True)
    with mode():
        module, other = Layer(), Layer()
        watch, before = Watch(Survey(module)), module.up.clone()
        change(other)
        assert watch.is_quiet()
        change(module)
    assert not torch.equal(module.up, before)
    assert not watch.is_quiet() and list(watch.changed_weights(Survey(module))) == ["up"]
    assert Watch(Survey(module)).is_quiet() and not watch.is_quiet()


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(
    "change", [lambda w: w[0].add_(1), lambda w: w[-1].add_(1), torch.neg_, lambda w: w[:4].copy_(w[:4].roll(2))]
)
def test_a_write_to_memory_that_takes_no_mark_is_noticed(start, change, monkeypatch):
    """Where PyTorch 2.16 cannot share a GPU's memory, its lazy clone is a copy."""
    monkeypatch.setattr("kl_trace._compat.change_marks._lazy_clone", torch.clone)
    module = nn.ParameterDict({"large": torch.arange(5000.0)[start:], "small": torch.ones(3)})
    watch = Watch(Survey(module))
    assert watch.is_quiet()
    change(module.large.data)
    assert not watch.is_quiet() and list(watch.changed_weights(Survey(module))) == ["large"]


@pytest.mark.gpu
def test_weights_take_their_marks_on_any_stream():
    module = Layer().cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        watch = Watch(Survey(module))
    assert watch.is_quiet() and not watch.unmarked_on_gpu
    module.up.data.mul_(2)
    assert not watch.is_quiet()


@both_backends
def test_sizes_become_dynamic_and_constants_get_their_own_bundles(backend, compiles):
    module = Layer().to(device_of(backend)).eval()
    model = kl.jit(module, backends=backend)
    assert model.compiled is None
    for rows, shift, count in [
        (3, 0.0, 1),
        (5, 0.0, 2),
        (3, 0.0, 2),
        (1, 0.0, 2),
        (9, 1.5, 3),
        (2, 0.0, 3),
        (4, 1.5, 3),
    ]:
        x = torch.randn(rows, 4, device=device_of(backend))
        assert_matches(model(x, shift=shift), module(x, shift=shift))
        assert len(compiles) == count
    assert compiles[:2] == [None, {"x": {0: torch.export.Dim.AUTO}, "shift": None}]
    assert len(model._dispatcher._variants) == 2
    module.up.add_(1)
    assert_matches([model(x, shift=0.0), model(x, shift=1.5)], [module(x), module(x, 1.5)])
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_matches(model(x), module(x), torch.bfloat16)
    assert len(compiles) == 4


@both_backends
def test_an_input_is_changed_once_even_if_the_weights_have_changed(backend, compiles):
    step = nn.Parameter(torch.ones(4, device=device_of(backend)))
    advance = kl.jit(lambda x: x.add_(scaled(step, 2.0)), backends=backend)
    x = torch.zeros_like(step)
    advance(x), advance(x), step.add_(1), advance(x)
    assert x.tolist() == [8.0] * 4


def test_the_stand_in_is_the_module(compiles):
    module, x = Layer().eval(), torch.randn(3, 4)
    model = kl.jit(module, backends="reference")
    model.note = "shared"
    assert (
        isinstance(model, Layer) and module.note == "shared" and list(model.state_dict()) == list(module.state_dict())
    )
    assert list(inspect.signature(model.forward).parameters) == ["x", "shift"]
    other = copy.deepcopy(model)
    other.up.add_(1)
    assert type(other).__mro__[1:] == type(model).__mro__[1:] and not torch.equal(other.up, module.up)
    outer = kl.compile(nn.Sequential(model, nn.ReLU()), (x,), backends="reference")
    assert_matches(outer(x), module(x).relu())
    assert not compiles


def test_what_it_cannot_serve_is_refused():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1))

        def forward(self, x):
            return x + self.count.add_(1)

    with pytest.raises(kl.UsageError, match="updates its own tensor 'count'"):
        kl.jit(Counter(), backends="reference")(torch.ones(1))
    with pytest.raises(kl.UsageError, match="requires a gradient"):
        kl.jit(Layer())(x=[torch.ones(1, 4, requires_grad=True)])
    for options, message in [({"inputs": ()}, "no option inputs="), ({"max_compiles": 0}, "is not valid")]:
        with pytest.raises(kl.UsageError, match=message):
            kl.jit(Layer(), **options)


@both_backends
def test_torch_compile(backend, compiles):
    """The entry point is read from its source, so that the package need not be installed."""
    project = tomllib.loads((Path(__file__).parents[2] / "packages/kernel-lens/pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["kernel_lens"]
    compiler = importlib.metadata.EntryPoint("kernel_lens", target, "torch_dynamo_backends").load()
    linear = nn.Linear(4, 4).to(device_of(backend))

    def forward(x, factor):
        y = linear(x).view(x.shape[0] * 2, 2) * factor
        torch._dynamo.graph_break()
        return y.relu()

    torch._dynamo.reset()
    by_name = "kernel_lens" in torch.compiler.list_backends()
    fast = torch.compile(forward, backend="kernel_lens" if by_name else compiler, options={"backends": backend})
    for rows, factor in [(3, 2.0), (5, 2.0), (6, 2.0), (7, 3.0), (8, 3.0)]:
        x = torch.randn(rows, 4, device=device_of(backend))
        linear.bias.add_(1)
        before = len(compiles)
        assert_matches(fast(x, factor), forward(x, factor))
    assert before > 2 and len(compiles) <= before + 1
