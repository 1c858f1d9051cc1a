"""Methods share weights and state, and a branch on a size keeps both sides."""

import json

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from typer.testing import CliRunner

import kernel_lens as kl
from comparing import Function, assert_matches
from kernel_lens._cli import app
from kernels import scaled
from kl_core import GRAPH, WEIGHTS
from kl_trace._capture.real_runs import run_at
from kl_trace._example.example import Example
from support import both_backends, check, compile_function, device_of

WIDTH = 96


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.register_buffer("total", torch.ones(2, WIDTH))
        self.register_buffer("count", torch.zeros(2, dtype=torch.int64))

    def absorb(self, x):
        self.total += self.layer(scaled(x)).sum(1)
        self.count += x.shape[1]

    def answer(self, x, gain=2):
        return (self.layer(self.total * x) * gain).tanh()

    def forward(self, x):
        return x + 1


def absorb(module, x):
    """`Memory.absorb`, with no kernel."""
    module.total += module.layer(x * 2).sum(1)
    module.count += x.shape[1]


def methods_of_memory(device):
    x = torch.randn(2, 3, WIDTH, device=device)
    return {
        "absorb": kl.Method((x,), dynamic_shapes=({1: Dim("seq", max=8)},)),
        "answer": kl.Method((x[:, 0].clone(),), kwargs={"gain": 3}),
    }


@pytest.fixture(scope="module")
def paths():
    return {}


@pytest.fixture
def memory(backend, paths):
    module = Memory().to(device_of(backend))
    if backend not in paths:
        methods = methods_of_memory(device_of(backend))
        paths[backend] = kl.compile(module, methods=methods, name=f"memory on {backend}", backends=backend).path
    with kl.load(paths[backend]) as compiled:
        yield compiled, module


@both_backends
def test_a_method_reads_what_another_wrote(memory, backend):
    (compiled, module), device = memory, device_of(backend)
    x = torch.randn(2, WIDTH, device=device) / 8
    bound = compiled.methods["answer"].bind((x,), kwargs={"gain": 3})
    for length in (1, 8, 3, 3, 3, 3):
        given = torch.randn(2, length, WIDTH, device=device) / 8
        assert compiled.methods["absorb"](given) is absorb(module, given)
        assert_matches([compiled.run(x, kwargs={"gain": 3}, method="answer"), bound()], [module.answer(x, 3)] * 2)
    assert compiled.get_state()["count"].tolist() == [21, 21]


@both_backends
def test_state_is_saved_restored_and_reset_by_row(memory, backend):
    (compiled, module), x = memory, torch.randn(2, 3, WIDTH, device=device_of(backend))
    assert compiled.get_state()["total"].tolist() == module.total.tolist()
    compiled.methods["absorb"](x), absorb(module, x)
    saved = compiled.get_state()
    assert_matches(torch.from_numpy(saved["total"]), module.total.cpu())
    compiled.methods["absorb"](x)
    compiled.set_state(saved)
    compiled.reset_state(row=1)
    assert compiled.get_state()["total"].tolist() == [saved["total"][0].tolist(), [1] * WIDTH]
    compiled.set_state({"count": torch.tensor([5, 0, 6, 0], device=x.device)[::2]})
    compiled.reset_state(names="total")
    assert {name: values.sum() for name, values in compiled.get_state().items()} == {"total": 2 * WIDTH, "count": 11}


@pytest.mark.parametrize("backend", ["reference"])
def test_mistakes_are_named_and_change_nothing(memory, tmp_path):
    compiled, _ = memory
    for action, message in [
        (lambda: compiled(torch.ones(3)), r"no method 'forward'.*\n.*\['absorb', 'answer'\]"),
        (lambda: compiled.set_state({"count": np.array([1, 1]), "totals": 0}), "no state 'totals'"),
        (lambda: compiled.set_state({"count": np.array([1, 1]), "total": np.ones(3)}), r"expected float32 \(2, 96\)"),
        (lambda: compiled.reset_state(row=2), "Give 0 to 1"),
        (lambda: compiled.graphs[1].export(tmp_path / "one"), "one graph of a bundle"),
        (lambda: kl.compile(Memory(), methods={"absent": kl.Method()}, backends="reference"), "no method 'absent'"),
        (lambda: kl.compile(Memory(), torch.ones(3), methods={"forward": kl.Method()}), "its own example"),
        (lambda: kl.compile(Memory(), methods=["absorb"]), "must map names"),
    ]:
        with pytest.raises((kl.UsageError, kl.InputError), match=message):
            action()
    assert not compiled.get_state()["count"].any()


@pytest.mark.parametrize("backend", ["reference"])
def test_an_export_has_each_weight_once_under_its_name_and_is_checked_whole(memory, tmp_path):
    compiled = kl.load(memory[0].export(tmp_path / "bundle"))
    assert compiled.bundle.file(WEIGHTS).stat().st_size < 1.2 * 4 * WIDTH**2
    for graph in compiled.graphs:
        initializers = onnx.load(graph.bundle.file(GRAPH), load_external_data=False).graph.initializer
        assert "layer.weight" in [tensor.name for tensor in initializers]
    (tmp_path / "bundle/graphs/1" / GRAPH).write_bytes(b"damaged")
    with pytest.raises(kl.BundleError, match=f"graphs/1/{GRAPH}"):
        kl.load(tmp_path / "bundle")


@both_backends
def test_verify_compares_each_method_and_the_state_that_it_leaves(memory):
    compiled, module = memory
    assert {check.method for check in compiled.verify(module, across_range=False).checks} == {"absorb", "answer"}
    module.absorb = lambda x: (Memory.absorb(module, x), module.count.add_(1))[0]
    with pytest.raises(kl.ValidationError, match=r"seq=3 of absorb\. In the state 'count'"):
        compiled.verify(module, across_range=False)


def test_functions_and_bound_methods_compile():
    module, x = Memory(), torch.randn(2, WIDTH) / 8
    for function in (module.answer, lambda x: module.answer(x) + 1):
        compiled = kl.compile(function, x, backends="reference")
        assert_matches(compiled(x), function(x))
        assert compiled.verify(function).ok
    assert list(kl.compile(module.absorb, x[:, None], backends="reference").get_state()) == ["total", "count"]


LENGTH = ({0: Dim("n", min=1, max=20)},)


def by_length(x):
    if x.shape[0] == 1:
        return x.exp()
    if x.shape[0] % 4:
        x = F.pad(x, (0, 4 - x.shape[0] % 4))
    return x.view(-1, 4).cumsum(1)


@both_backends
def test_each_branch_has_its_graph(backend, caplog):
    compiled = compile_function(by_length, [torch.ones(5)], backend, dynamic_shapes=LENGTH)
    assert len(compiled.graphs) == 3 and "no graph takes" not in caplog.text
    compiled.warm_up([{"n": 20}, {"n": 1}, {"n": 19}])
    for length in [*range(1, 21)] * 2:
        check(compiled, by_length, [torch.randn(length)], backend)
    with pytest.raises(kl.InputError, match=r"outside the compiled range 1\.\.20"):
        compiled(torch.ones(21, device=device_of(backend)))
    checks = compiled.verify(by_length, torch.randn(8, device=device_of(backend))).checks
    assert {1, 2, 4, 19, 20} <= {check.sizes["n"] for check in checks if check.status == "agrees"}


def fourth_or_doubled(x):
    """The short side can only index past its input."""
    return scaled(x)[torch.arange(3, 4, device=x.device)] if x.shape[0] < 4 else scaled(x)


@both_backends
def test_a_branch_that_the_module_rejects_costs_only_its_own_sizes(backend):
    compiled = compile_function(fourth_or_doubled, [torch.ones(8)], backend, dynamic_shapes=LENGTH)
    check(compiled, lambda x: 2 * x, [torch.randn(13)], backend)
    with pytest.raises((kl.InputError, kl.RunError), match=r"but the code at|outside the compiled|index 3 is out"):
        compiled(torch.ones(2, device=device_of(backend)))


def test_tuning_and_the_check_of_launches_pass_on_no_bad_index_from_made_up_inputs():
    example = Example(Function(lambda x: x[torch.tensor([3])]), torch.ones(8))
    run_at(example, [(4,)])
    for made_up in (example, example.made_up()):
        with pytest.raises(IndexError, match="gets the index 3 for an axis of size 3"):
            run_at(made_up, [(3,)])


def test_the_branches_share_state_that_only_one_writes():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))

        def forward(self, x):
            if len(x.shape) and x.shape[0] == 1:
                self.steps += 1
            return x + self.steps

    compiled = kl.compile(Counting(), torch.ones(3), backends="reference", dynamic_shapes=LENGTH)
    assert [compiled(torch.zeros(length))[0] for length in (2, 1, 1, 5)] == [0, 1, 2, 2]


def test_uneven_pooling_leaves_no_hole():
    def forward(x):
        return F.adaptive_avg_pool1d(x[None], 2)

    compiled = compile_function(forward, [torch.ones(6)], dynamic_shapes=({0: Dim("n", min=2, max=12)},))
    for length in range(2, 13):
        check(compiled, forward, [torch.randn(length)])


def test_the_log_and_inspect_say_which_sizes_are_left_out(caplog):
    def forward(x):
        assert x.shape[0] % 5
        return x * 2 if x.shape[0] > 2 else x * 3

    compiled = compile_function(forward, [torch.ones(6)], dynamic_shapes=LENGTH, name="holes")
    assert "so no graph takes n = 5, 10, 15, 20." in caplog.text
    with pytest.raises(kl.InputError, match="n is 10"):
        compiled(torch.ones(10))
    shown = json.loads(CliRunner().invoke(app, ["inspect", "holes", "--json"]).stdout)
    assert shown["left_out"] == [{"method": "forward", "name": "n", "values": "5, 10, 15, 20"}]
    assert len(shown["graphs"]) == 2 and CliRunner().invoke(app, ["inspect", "holes", "--graph", "1"]).exit_code == 0


def test_the_log_calls_no_size_left_out_that_runs_beside_other_sizes(caplog):
    """As in Flux, where the image's and the text's tokens together are as many as their positions."""

    def forward(image, text, positions):
        return torch.cat([image, text]) + positions

    shapes = tuple({0: Dim(name, min=2, max=20)} for name in ("image", "text", "positions"))
    compiled = compile_function(forward, [torch.ones(n) for n in (4, 3, 7)], dynamic_shapes=shapes, optimize=False)
    (warning,) = (message for message in caplog.messages if "no graph takes" in message)
    assert warning.endswith("so no graph takes some sizes, such as image=4, text=3, positions=8.")
    check(compiled, forward, [torch.randn(n) for n in (5, 3, 8)])
    with pytest.raises(kl.InputError):
        compiled(*(torch.ones(n) for n in (4, 3, 8)))


def test_the_log_blames_no_branch_that_has_a_graph(caplog):
    def forward(x):
        x = x * 2 if x.shape[0] > 2 else x * 3
        assert x.shape[1] != 5
        return x

    shapes = ({0: Dim("rows", min=1, max=6), 1: Dim("columns", min=2, max=8)},)
    compile_function(forward, [torch.ones(4, 3)], dynamic_shapes=shapes, optimize=False)
    (warning,) = (message for message in caplog.messages if "no graph takes" in message)
    assert warning.endswith("so no graph takes columns = 5.")


class Transcriber(torch.nn.Module):
    """Whisper, whose encoder leaves what it heard for the decoder."""

    def __init__(self):
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        super().__init__()
        torch.manual_seed(0)
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        config = WhisperConfig(
            **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
            **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")},
            vocab_size=50,
            d_model=32,
            num_mel_bins=8,
            max_source_positions=6,
            init_std=0.3,
        )
        self.whisper = WhisperForConditionalGeneration(config).eval()
        self.register_buffer("heard", torch.zeros(1, 6, 32))

    def encode(self, audio):
        self.heard.copy_(self.whisper.model.encoder(audio).last_hidden_state)

    def decode(self, tokens):
        return self.whisper(encoder_outputs=(self.heard,), decoder_input_ids=tokens, use_cache=False).logits[:, -1]


@both_backends
def test_an_encoder_and_a_decoder(backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    device = device_of(backend)
    module, audio, tokens = Transcriber().to(device), torch.zeros(1, 8, 12).to(device), torch.tensor([[1, 2, 3]])
    methods = {
        "encode": kl.Method((audio,)),
        "decode": kl.Method((tokens.to(device),), dynamic_shapes=({1: Dim("length", max=8)},)),
    }
    compiled = kl.compile(module, methods=methods, backends=backend)
    for audio in torch.randn(2, 1, 8, 12, device=device):
        compiled.run(audio, method="encode")
        tokens = torch.ones(1, 1, dtype=torch.long, device=device)
        for _ in range(3):
            logits = compiled.run(tokens, method="decode")
            assert_matches(logits, module.whisper(audio, decoder_input_ids=tokens).logits[:, -1].detach())
            tokens = torch.cat([tokens, logits.argmax(-1, keepdim=True)], 1)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["onnx"])
def test_the_methods_have_one_copy_of_the_weights_on_the_gpu(memory):
    compiled, x = memory[0], torch.randn(2, 3, WIDTH, device="cuda")
    compiled.run(x, method="absorb"), compiled.run(x[:, 0], kwargs={"gain": 3}, method="answer")
    executors = [compiled.runner(method=name)._sessions[0].executor for name in compiled.methods]
    addresses = [one.address for executor in executors for one in executor.weight_inputs if one.name == "layer.weight"]
    assert len(addresses) == 2 and len(set(addresses)) == 1
