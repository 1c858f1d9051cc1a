"""Real engines. They run in KL_TEST_TRT_PYTHON, or else in this interpreter, and always without torch."""

import functools
import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from trt_testing import run_worker
from trt_testing.cases import ALL, EXAMPLE, OTHER, as_tuple, compile_case, compile_module, to_numpy
from trt_testing.graphs import bundle_of, evaluate
from trt_testing.samples import SAMPLES, inputs_for

import comparing
import support
from corpus import patterns, quantised, workloads
from corpus.registry import CASES
from kl_core import GRAPH

PYTHON = os.environ.get("KL_TEST_TRT_PYTHON")
BUILDING = "Building the TensorRT engine"

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not PYTHON and not importlib.util.find_spec("tensorrt"),
        reason="needs TensorRT, or KL_TEST_TRT_PYTHON naming an interpreter that has it",
    ),
]

worker = functools.partial(run_worker, "engine", python=PYTHON or sys.executable, path=Path(support.__file__).parent)


@functools.cache
def installed_api():
    return worker("version")[0].split()[-1]


def save(folder, **groups):
    folder.mkdir()
    for prefix, arrays in groups.items():
        for at, array in arrays:
            np.save(
                folder / f"{prefix}{at}.npy", array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")
            )
    return folder


def save_eager(folder, module, inputs, mutates=()):
    before = [to_numpy(tensor) for tensor in inputs]
    with torch.no_grad():
        outputs = map(to_numpy, as_tuple(module(*inputs)))
    after = [(at, to_numpy(inputs[at])) for at in mutates]
    return save(folder, **{"in": enumerate(before), "out": enumerate(outputs), "after": after})


def match_and_reload(bundle, *cases):
    """Gives the first process's log. The second must find the engines stored."""
    output, log = worker("match", bundle.path, *cases)
    print(output, log)
    assert BUILDING not in worker("match", bundle.path, *cases)[1]
    return output + log


def check_case(name, dynamic, folder):
    bundle, case = compile_case(name, "cuda", dynamic).bundle, ALL[name]
    sizes = (EXAMPLE, OTHER, (1, 1), (8, 64)) if dynamic else (EXAMPLE,)
    cases = [save_eager(folder / f"{b}x{s}", *case(b, s), case.mutates) for b, s in sizes]
    return match_and_reload(bundle, *cases)


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workloads(name, tmp_path):
    module, inputs = workloads.WORKLOADS[name]()
    bundle = compile_module(module, inputs, f"trt_{name}").bundle
    assert "not replayed: None" in match_and_reload(bundle, save_eager(tmp_path / "case", module, inputs))


@pytest.mark.parametrize("name", ALL)
def test_dynamic_shapes(name, tmp_path):
    assert check_case(name, True, tmp_path).count(BUILDING) <= 1


@pytest.mark.parametrize("name", [name for name, case in ALL.items() if name in CASES])
def test_static_shapes(name, tmp_path):
    assert "not replayed: None" in check_case(name, False, tmp_path)


def test_sizes_past_the_first_engine_get_another(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TRT_TENSOR_MIB", "0")
    assert f"{BUILDING} of 'trt_twice_in_place_dynamic'" in check_case("twice_in_place", True, tmp_path)


def test_products_without_cublas(tmp_path, monkeypatch):
    if installed_api() != "v2":
        pytest.skip("this TensorRT multiplies float16 itself")
    monkeypatch.setenv("KERNEL_LENS_TRT_CUBLAS", "0")
    assert "Without libcublasLt" in check_case("mixed_precision", True, tmp_path)


@pytest.mark.parametrize("name", SAMPLES)
def test_rewritten_operators(name, tmp_path):
    bundle, cases = bundle_of(SAMPLES[name], tmp_path / "bundle", installed_api()), []
    for size in (5, 11):
        arrays = inputs_for(bundle, size)
        expected = map(np.asarray, evaluate(onnx.load(bundle.file(GRAPH)), arrays))
        cases.append(save(tmp_path / str(size), **{"in": enumerate(arrays), "out": enumerate(expected)}))
    assert "not replayed" in worker("match", bundle.path, *cases)[0]


def route(x):
    weights, experts = x.softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), experts.int()


def integers(x):
    small = (x * 9).int()
    return (small * 10**7).sum(-1, dtype=torch.int32), small.prod(-1, dtype=torch.int32), small ** (small.abs() % 7)


def half_top(x):
    return x.half().topk(3).values


@pytest.mark.parametrize("function", [route, integers, half_top])
def test_traced_operators(function, tmp_path):
    torch.manual_seed(0)
    module, x = comparing.Function(function), torch.randn(5, 12, device="cuda")
    bundle = compile_module(module, (x,), f"trt_{function.__name__}").bundle
    assert "not replayed" in worker("match", bundle.path, save_eager(tmp_path / "case", module, (x,)))[0]


class Double(torch.nn.Module):
    def forward(self, x):
        return patterns.run_affine(x, None, 2.0)


def test_zero_copy_and_stream_order():
    compiled = compile_module(Double(), (torch.randn(1024, device="cuda"),), "trt_double")
    assert worker("bind", compiled.path)[0].endswith("passed\n")


def test_a_bad_index_fails_its_own_call():
    table, index = torch.tensor([10.0, 20, 30], device="cuda"), torch.tensor([0, 1], device="cuda", dtype=torch.int32)
    compiled = compile_module(comparing.Function(lambda index: table[index]), (index,), "trt_lookup")
    assert worker("faults", compiled.path)[0].endswith("passed\n")


@pytest.mark.parametrize("rows", [3, 200])
def test_quantised_layers(rows, tmp_path):
    kinds = quantised.Int4Linear, quantised.Int8Linear, quantised.Float8Linear
    layers = torch.nn.ModuleList(
        kind(torch.nn.Linear(1024, 256).to("cuda", torch.bfloat16).requires_grad_(False)) for kind in kinds
    )
    module = comparing.Function(lambda x: tuple(layer(x) for layer in layers))
    x = torch.randn(rows, 1024, device="cuda", dtype=torch.bfloat16)
    bundle = compile_module(module, (x,), f"trt_quantised_{rows}").bundle
    assert "not replayed: None" in worker("match", bundle.path, save_eager(tmp_path / "case", module, (x,)))[0]
