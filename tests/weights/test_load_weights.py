"""A compiled model takes new weights, whole or not at all."""

import copy
import dataclasses
import functools
import gc
import json
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kernel_lens as kl
from comparing import assert_matches
from kernels import scaled
from kl_core import WEIGHT_PROGRAM, WEIGHTS, Bundle
from kl_core._weights.adapters import Adapters
from kl_trace._compat.torch_api import real_tensors
from kl_trace._passes import constants
from support import ON_GPU, both_backends, device_of

safetensors = pytest.importorskip("safetensors.torch")


@pytest.fixture(autouse=True)
def _by_rule(monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")


class Mixed(nn.Module):
    """It has tied, equal, folded, read, unused and unnamed weights, views of one tensor, and state."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 8), nn.Linear(8, 12, bias=False)
        self.head.weight = self.embed.weight
        self.first, self.second = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))
        self.base, self.down, self.up = (nn.Parameter(torch.randn(shape)) for shape in ((8, 8), (2, 8), (8, 2)))
        self.left, self.right = map(nn.Parameter, torch.randn(2, 8))
        self.gate, self.unused = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.zeros(3))
        self.register_buffer("order", torch.tensor([7, 1, 2, 3, 4, 5, 6, 0]))
        self.register_buffer("mask", torch.ones(8, 8).tril(), persistent=False)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, tokens):
        self.calls += 1
        x = self.embed(tokens) * self.first + self.second
        x = F.linear(x, (self.base + self.up @ self.down) * self.mask)[:, self.order] * self.left + self.right
        return self.head(x if self.gate.item() > 0 else -x) + self.calls


def tuned(module, keep=("gate", "order", "calls")):
    """A copy with other weights."""
    other = copy.deepcopy(module)
    for name, tensor in other.state_dict().items():
        if name not in keep and tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 4)
    return other


@functools.cache
def _compiled(backend):
    torch.manual_seed(0)
    module, tokens = Mixed().to(device_of(backend)), torch.tensor([3, 11, 0], device=device_of(backend))
    return module, tokens, kl.compile(module, (tokens,), "mixed", backend, optimize=True)


@pytest.fixture
def mixed(backend):
    module, tokens, compiled = _compiled(backend)
    with kl.load(compiled.path) as model, torch.no_grad():
        yield copy.deepcopy(module), tokens, model


@both_backends
def test_state_and_bound_calls_outlast_the_change(mixed, backend):
    module, tokens, model = mixed
    weights = tuned(module).state_dict()
    bound = model.bind((tokens,))
    for call in (bound, bound, bound, functools.partial(model, tokens)):
        assert_matches(call(), module(tokens))
    before = model.runner().bundle.path
    model.load_weights(weights)
    module.load_state_dict({name: value for name, value in weights.items() if name != "calls"}, strict=False)
    for tensor in weights.values():  # The model has its own copy.
        tensor.zero_()
    assert (model._bundle.path == before) == (backend == "onnx")  # On a GPU, no file has been written.
    for call in (bound, functools.partial(model, tokens)):
        assert_matches(call(), module(tokens))
    assert backend == "reference" or model.runner().why_not_replayed is None


@both_backends
def test_some_weights_at_a_time_reach_a_later_load_and_an_export(mixed, tmp_path):
    module, tokens, model = mixed
    new = tuned(module).state_dict()
    for names in (["second"], ["head.weight", "right", "unused"], ["base", "up", "down"]):
        part = {name: new[name] for name in names}
        model.load_weights({name: tensor.cpu().numpy() for name, tensor in part.items()})
        module.load_state_dict(part, strict=False)
    expected = copy.deepcopy(module)(tokens)
    assert_matches(model(tokens), expected)
    assert_matches(pickle.loads(pickle.dumps(model))(tokens), expected)
    assert_matches(kl.load(model.export(tmp_path / "new"))(tokens), expected)
    written = model.path
    model.close(), gc.collect()
    assert not written.exists()


REFUSED = {
    "has no weight 'frist'.*\n.*nearest is 'first'": {"frist": torch.ones(8)},
    "has no weight 'weight'.*\n.*put 'embed.' at the start of prefix=": {"weight": torch.ones(12, 8)},
    "If you mean 'embed.weight', remove 'module.' from": {"module.embed.weight": torch.ones(12, 8)},
    r"expected float32 \(8,?\), got float32 \(9,?\)": {"first": torch.ones(9)},
    "got float16.*\n.*Convert it to float32": {"first": torch.ones(8).half()},
    "is a list": {"first": [1.0] * 8},
    "is a meta or sparse tensor": {"first": torch.ones(8, device="meta")},
    "computed from 'up' and from .*not given.\nFix: Pass 'base', 'down' too": {"up": torch.ones(8, 2)},
    "'gate' cannot change, since the model's code reads": {"gate": torch.tensor(-1.0)},
    "'order' lack a property": {"order": torch.arange(1, 9)},
    "'calls' is state": {"calls": torch.ones(1)},
    "are one tensor": {"embed.weight": torch.ones(12, 8), "head.weight": torch.zeros(12, 8)},
}


@pytest.mark.parametrize("backend", ["reference"])
def test_an_error_changes_nothing(mixed, tmp_path):
    module, tokens, model = mixed
    assert_matches(model(tokens), module(tokens))
    for message, wrong in REFUSED.items():
        with pytest.raises(kl.InputError, match=message):
            model.load_weights({"second": torch.zeros(8), **wrong})
    safetensors.save_file({"second": torch.zeros(8)}, file := tmp_path / "cut.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    for path, message in [(file, "no valid safetensors"), (tmp_path / "none", "Cannot read"), (module, "by name")]:
        with pytest.raises(kl.InputError, match=message):
            model.load_weights(path)
    assert_matches(model(tokens), module(tokens))


@pytest.mark.parametrize("backend", ["reference"])
def test_a_backend_that_fails_to_load_again_keeps_the_old_weights(mixed, monkeypatch):
    module, tokens, model = mixed
    assert_matches(model(tokens), module(tokens))
    before = model.path
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("kernel_lens._reference.backend.ReferenceBackend.load", lambda *_: 1 / 0)
        model.load_weights({"second": torch.zeros(8)})
    assert_matches(model(tokens), module(tokens))
    assert model.path == before


@pytest.mark.parametrize("backend", ["reference"])
def test_bundles_that_cannot_take_weights_say_why(mixed, tmp_path):
    _, _, model = mixed
    folder, manifest = model.export(tmp_path / "copy"), model.bundle.manifest
    unknown = dataclasses.replace(manifest.backends["reference"], weights=None)
    with pytest.raises(kl.BackendError, match="does not say which of its files"):
        kl.CompiledModel(
            Bundle.seal(folder, dataclasses.replace(manifest, backends={"reference": unknown}))
        ).load_weights({})
    (folder / WEIGHT_PROGRAM).unlink()
    with pytest.raises(kl.BundleError, match=r"earlier release.*\n.*Compile it again"):
        kl.CompiledModel(Bundle.seal(folder, manifest)).load_weights({})


@pytest.mark.parametrize("backend", ["reference"])
def test_a_host_without_torch_writes_what_a_compile_would(backend, tmp_path):
    def make():
        layers = [nn.Conv1d(4, 4, 3), nn.LayerNorm(6), nn.Linear(6, 5)]
        return tuned(nn.Sequential(*layers).to(torch.bfloat16))

    old, new, x = make(), make(), torch.randn(2, 4, 8).bfloat16()
    first, second = (kl.compile(one, (x,), f"model {id(one)}", backend) for one in (old, new))
    safetensors.save_file(
        {f"{name[2:]}": tensor for name, tensor in new.state_dict().items() if name[0] == "2"},
        tmp_path / "a.safetensors",
    )
    (shards := tmp_path / "shards").mkdir()
    for layer in "01":
        part = {name: tensor for name, tensor in new.state_dict().items() if name[0] == layer}
        safetensors.save_file(part, shards / f"{layer}.safetensors")
    code = (
        "import sys, kl_ort; model = kl_ort.load(sys.argv[1]); model.load_weights('shards');"
        "model.load_weights('a.safetensors', prefix='2.'); model.export('new'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, first.path], check=True, cwd=tmp_path)
    assert (tmp_path / "new" / WEIGHTS).read_bytes() == (second.path / WEIGHTS).read_bytes()


class Stages(nn.Module):
    """With its three weights equal, each method gives 0. `read` takes them in different stages."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(64)), nn.Parameter(torch.ones(64))

    def plain(self, x):
        return scaled(x * self.a) - scaled(x * self.b)

    def read(self, x):
        y = x * self.a
        return y - x * self.b if y.sum() > 0 else y


@both_backends
def test_other_threads_see_old_weights_or_new_ones(backend):
    x = torch.ones(64, device=device_of(backend))
    methods = {"plain": kl.Method((x,)), "read": kl.Method((x,))}
    model = kl.compile(Stages().to(x.device), methods=methods, backends=backend, optimize=False)
    done, seen = threading.Event(), {name: [] for name in methods}

    def serve(name):
        while not done.wait(0.001):
            seen[name].append(float(model.run(x, method=name).abs().max()))

    threads = [threading.Thread(target=serve, args=(name,)) for name in methods]
    model.run(x, method="plain"), model.run(x, method="read")
    for thread in threads:
        thread.start()
    try:
        for value in range(2, 6 if backend == "reference" else 200):
            model.load_weights({name: np.full(64, value, np.float32) for name in "ab"})
        assert all(thread.is_alive() for thread in threads)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert [set(values) for values in seen.values()] == [{0.0}, {0.0}]
    model.load_weights({"a": np.full(64, 1000, np.float32)})
    assert all(model.run(x, method=name).min() > 0 for name in methods)


@pytest.mark.parametrize("backend", [ON_GPU])
@pytest.mark.parametrize("optimize", [False, True])
def test_a_convolutional_network_on_the_gpu(optimize, backend):
    """In the plain graph ONNX Runtime may fold the batch norm, so the session is loaded again."""
    module = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 9))
    module, x = module.cuda().half().eval(), torch.randn(2, 8, 8, 8).cuda().half()
    model = kl.compile(module, (x,), backends=backend, optimize=optimize)
    bound = model.bind((x,))
    for _ in range(3):
        with torch.no_grad():
            for call in (bound, bound, bound, functools.partial(model, x)):
                assert_matches(call(), module(x))
        module = tuned(module)
        model.load_weights(module.state_dict())
    assert model.runner().why_not_replayed is None


@pytest.mark.parametrize("backend", [ON_GPU])
def test_a_graph_that_the_caller_captured_follows(backend):
    module, x = nn.Linear(256, 256).cuda(), torch.randn(4, 256).cuda()
    model = kl.compile(module, (x,), backends=backend)
    model(x), model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    model.load_weights((module := tuned(module)).state_dict())
    graph.replay()
    assert_matches(y, module(x).detach())


@both_backends
def test_another_lora_adapter(backend, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=True)  # Each B is zeros.
    layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    module, x = (
        peft.get_peft_model(layers, config).to(device_of(backend)).eval(),
        torch.randn(3, 8).to(device_of(backend)),
    )
    model = kl.compile(module, (x,), backends=backend)
    module = tuned(module, keep=[name for name in module.state_dict() if "lora" not in name])
    module.save_pretrained(tmp_path)
    model.load_weights(tmp_path)
    assert_matches(model(x), module(x).detach())


def adapted(**settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, 2))
    usual = {"r": 2, "lora_alpha": 8, "target_modules": ["0", "2"], "modules_to_save": ["3"]}
    return peft.get_peft_model(layers, peft.LoraConfig(**usual | settings)).eval()


def test_an_adapter_is_taken_only_if_it_gives_the_numbers_of_peft(tmp_path):
    x = torch.randn(3, 8)
    compiled = adapted()
    model = kl.compile(compiled, (x,), backends="reference", optimize=False)
    for settings, cause in (
        ({"lora_alpha": 16}, "lora_alpha to 16, and the model was compiled with 8"),
        ({"use_rslora": True}, "use_rslora"),
        ({"alpha_pattern": {"2": 4}}, "alpha_pattern"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
        ({"target_modules": ["0"]}, "no tensor for 'base_model.model.2.lora_A"),
        ({"modules_to_save": None}, "no tensor for 'base_model.model.3.modules_to_save"),
    ):
        adapted(**settings).save_pretrained(tmp_path)
        for source in (tmp_path, tmp_path / "adapter_model.safetensors"):
            with pytest.raises(kl.InputError, match=cause):
                model.load_weights(source)
    assert_matches(model(x), compiled(x).detach())

    other = adapted(lora_alpha=8.0, lora_dropout=0.1, target_modules="0|2", init_lora_weights=False)
    other = tuned(other, keep=[name for name in other.state_dict() if "default" not in name])
    other.save_pretrained(tmp_path)
    model.load_weights(tmp_path)
    assert_matches(model(x), other(x).detach())


def test_a_setting_that_an_adapters_config_lacks_has_the_default_of_peft(tmp_path):
    model = kl.compile(adapted(use_rslora=True), (torch.randn(3, 8),), backends="reference", optimize=False)
    adapted().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    del config["use_rslora"]
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(kl.InputError, match="use_rslora to false, and the model was compiled with true"):
        model.load_weights(tmp_path)


def test_each_name_that_peft_saves_stands_for_one_weight():
    peft = pytest.importorskip("peft")
    module = adapted(use_dora=True)
    adapters = Adapters(module.state_dict(), {})
    found = [adapters.weights_saved_as(name) for name in peft.get_peft_model_state_dict(module)]
    assert sorted(found) == sorted([name] for name in module.state_dict() if "default" in name)


def test_equal_layers_share_their_recipes(tmp_path):
    from tracing import write

    def recipes(count):
        layers = [nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)) for _ in range(count)]
        write(nn.Sequential(*layers), [torch.ones(2, 8)], tmp_path)
        program = json.loads((tmp_path / WEIGHT_PROGRAM).read_text())
        assert len(program["stored"]) == 2 * count
        return program["recipes"]

    assert recipes(1) == recipes(4)


def test_a_resized_position_table_is_resized_again():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(1, 2, 3, 3))

        def forward(self, x):
            return x + F.interpolate(self.table, (5, 4), mode="bicubic")

    x = torch.randn(2, 2, 5, 4)
    model = kl.compile(Positions(), (x,), backends="reference", optimize=True)
    model.load_weights((module := Positions()).state_dict())
    assert_matches(model(x), module(x).detach())


@both_backends
@pytest.mark.slow
def test_a_language_model_takes_a_checkpoint(backend, tmp_path):
    pytest.importorskip("transformers")
    from corpus import language_models as tiny

    module = tiny.llama(tie_word_embeddings=True, num_hidden_layers=1).to(device_of(backend)).eval()
    llm = kl.compile_causal_lm(module, max_batch=1, max_length=16, backends=backend, prefill_chunk=8)
    before = llm.logits([[1, 2, 3]])
    (module := tuned(module)).save_pretrained(tmp_path)
    llm.model.load_weights(tmp_path, prefix="model.")
    expected = module(torch.tensor([[1, 2, 3]], device=device_of(backend))).logits[:, -1].detach().cpu()
    assert_matches(torch.from_numpy(llm.logits([[1, 2, 3]])), expected)
    assert not np.allclose(before, expected, atol=1e-2)


def test_a_fold_that_was_not_followed_fixes_the_weights(monkeypatch):
    """A cache in a pass could bring that about."""
    monkeypatch.setattr(constants, "_evaluate", real_tensors()(constants._evaluate))
    module = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = kl.compile(module, (torch.ones(2, 4),), backends="reference")
    with pytest.raises(kl.InputError, match="lost track"):
        model.load_weights(tuned(module).state_dict())
