"""A refusal lists what it can find and says where it is, and `replacements` mends code that the user cannot edit."""

import importlib
import logging
import re
import sys
import threading
import zlib

import pytest
import torch

import kernel_lens as kl
from comparing import Function
from kernels import scaled
from support import both_backends, check, compile_function, device_of

LIBRARY = """\
import functools
import torch

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

@logged
def positive_sum(x, *, power=1):
    return x.new_tensor((x.cpu().numpy().clip(min=0) ** power).sum())

class Layer(torch.nn.Module):
    def forward(self, x):
        return x * torch.digamma(x)

class Head(torch.nn.Module):
    def forward(self, x):
        return x + positive_sum(x, power=2)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("installed")
    del sys.modules["installed"]


@pytest.fixture(scope="module")
def extension():
    """Operators as a C++ extension registers them: with no Python body for the GPU."""
    with torch.library._scoped_library("native", "DEF") as operators:
        for name in ("twice", "opaque"):
            operators.define(f"{name}(Tensor x) -> Tensor")
            operators.impl(name, lambda x: x * 2, "CPU")
        operators.impl("twice", torch.empty_like, "Meta")
        yield torch.ops.native


class Model(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        self.layers = torch.nn.ModuleList(library.Layer() for _ in range(3))
        self.head = library.Head()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(torch.dropout(x, 0.5, True))


def refusal_of(model, **options):
    with pytest.raises(kl.TraceError) as refusal:
        kl.compile(model, torch.rand(8) + 1, backends="reference", **options)
    return str(refusal.value)


def test_one_compile_lists_each_blocker_with_its_places(library):
    loop, last = (Model.forward.__code__.co_firstlineno + at for at in (2, 3))
    heading, digamma, random, mask = re.split(r"\n\d\. ", refusal_of(Model(library)))
    assert heading == "The model is refused in 3 places."
    assert "installed.py:16 calls digamma" in digamma and "'layers.0' (Layer) and 2 more" in digamma
    assert (
        f"from tests/capture/test_refusals.py:{loop}." in digamma
        and "replacements={installed.Layer.forward: yours}" in digamma
    )
    assert f"test_refusals.py:{last} draws random" in random and "submodule" not in random and "replace" not in random
    assert (
        "installed.py:12" in mask and "'head' (Head)" in mask and f"from tests/capture/test_refusals.py:{last}." in mask
    )
    assert "replacements={installed.positive_sum: yours}" in mask and mask.endswith("the next compile may list more.")


def test_going_past_a_blocker_draws_no_numbers_and_compiles_nothing():
    x, state = torch.ones(8), torch.get_rng_state()
    with pytest.raises(kl.TraceError, match=r"(?s)refused in 2 places.*The rest of the model was traced"):
        kl.compile(
            lambda x: scaled(torch.dropout(x, 0.5, True) + torch.poisson(torch.ones(8))), x, backends="reference"
        )
    assert torch.equal(state, torch.get_rng_state())


def test_a_long_list_is_cut():
    namespace = {"torch": torch, "__name__": "many"}
    exec("def forward(x):\n" + "    x = torch.poisson(x)\n" * 25 + "    return x", namespace)
    text = refusal_of(namespace["forward"])
    assert "25 places. These are the first 20." in text and "\n20. " in text and "\n21. " not in text


def test_an_extension_is_named_with_its_remedy(extension):
    text = refusal_of(lambda x: extension.opaque(extension.twice(x)).digamma())
    assert "refused in 2 places" in text and text.endswith("the next compile may list more.")
    assert all(f"replacements={{torch.ops.native.{name}: yours}}" in text for name in ("twice", "opaque"))


def test_an_extension_with_an_onnx_form_and_a_size_from_the_data_is_named_too():
    if hasattr(torch.ops.torchvision, "roi_align"):
        pytest.skip("needs to define torchvision's operator itself")
    with torch.library._scoped_library("torchvision", "FRAGMENT") as operators:
        operators.define("roi_align(Tensor boxes, Tensor scores, float threshold) -> Tensor")

        @torch.library.register_fake("torchvision::roi_align", lib=operators)
        def _(boxes, scores, threshold):
            return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)

        text = refusal_of(lambda x: torch.ops.torchvision.roi_align(x[:, None].expand(-1, 4), x, 0.5))
    assert "replacements={torch.ops.torchvision.roi_align: yours}" in text


def without_a_mask(x, *, power=1):
    return (scaled(x, 1.0).clamp(min=0) ** power).sum()


@both_backends
def test_a_librarys_function_is_replaced_only_meanwhile(library, backend):
    head, x = library.Head(), torch.randn(8, device=device_of(backend))
    code = library.positive_sum.__code__
    compiled = kl.compile(head, x, backends=backend, replacements={library.positive_sum: without_a_mask})
    assert library.positive_sum.__code__ is code and len(compiled.kernels) == 1
    check(compiled, head, [-x], backend)
    assert compiled.verify(head, x).ok


def test_the_check_is_against_the_original(library):
    head, x = library.Head(), torch.arange(8.0)
    compiled = kl.compile(head, x, backends="reference", replacements={library.Head.forward: lambda _, x: x + x.sum()})
    with pytest.raises(kl.ValidationError, match=r"replacement for installed\.Head\.forward gives the same"):
        compiled.verify(head, x)


@torch.library.custom_op("refusals::median", mutates_args=())
def median(x: torch.Tensor) -> torch.Tensor:
    return x.new_tensor(float(x.median()))


def test_operators_are_replaced_by_any_of_their_names(extension):
    def forward(x):
        return extension.twice.default(x), extension.opaque(x), median(x), torch.digamma(x * 0 + 1), torch.sin(x)

    replacements = {
        extension.twice: scaled,
        extension.opaque.default: lambda x: extension.twice(x),
        median: torch.median,
        torch.digamma: lambda x: x * -0.5772156649,
        torch.sin: lambda x: -torch.sin(-x),
    }
    x = torch.randn(9)
    check(compile_function(forward, [x], replacements=replacements), forward, [-x])


def test_native_code_is_replaced_under_each_name(library):
    library.native = native = zlib.adler32
    model = Function(lambda x: x * library.native(b"") * model.held(b""))
    model.held = native
    x, seen = torch.randn(8), []

    def other(data):
        thread = threading.Thread(target=lambda: seen.append(library.native(b"")))
        thread.start()
        thread.join()
        return 5

    compiled = kl.compile(model, x, backends="reference", replacements={native: other})
    assert library.native is native and model.held is native and set(seen) == {1}
    check(compiled, lambda x: x * 25, [x])


def test_a_replacement_that_is_not_used_is_reported(caplog):
    with caplog.at_level(logging.WARNING):
        compile_function(lambda x: x.sin(), [torch.randn(8)], replacements={torch.sin: torch.cos})
    assert "never called torch.sin" in caplog.text


@pytest.mark.parametrize(
    ("replacements", "cause"),
    [
        ([(torch.sin, torch.cos)], "is a list"),
        ({"torch.sin": torch.cos}, "key 'torch.sin'"),
        ({torch.nn.ReLU: torch.cos}, "no function or operator"),
        ({torch.nn.ReLU().forward: torch.cos}, "no function or operator"),
        ({torch.sin: None}, "replacement for torch.sin is None"),
    ],
)
def test_bad_replacements(replacements, cause):
    with pytest.raises(kl.UsageError, match=cause):
        compile_function(torch.sin, [torch.randn(8)], replacements=replacements)


def adds_to_the_bits(x):
    y = x * 2
    y.view(torch.int32).add_(1)
    return y


@pytest.mark.filterwarnings("ignore")
def test_a_refusal_has_a_remedy_for_its_own_cause():
    x = torch.randn(3, 4)
    sparse, quantised = x.to_sparse(), torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)
    traced = torch.jit.trace(lambda x: x / x.shape[0], x)
    x.scale = 2
    for words, function in {
        "torch.sparse_coo.*to_dense": lambda x: torch.sparse.mm(sparse, x.T),
        "int_repr": lambda x: x + quantised.dequantize(),
        "'scale' was set on an input": lambda x: x * x.scale,
        "call the original function": traced,
        "cannot write through such a view": adds_to_the_bits,
    }.items():
        with pytest.raises(kl.TraceError, match=f"(?s){words}"):
            compile_function(function, [x])
