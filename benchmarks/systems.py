"""The ways to run a model. Each function takes a module and its inputs, and gives named calls to time."""

import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "examples")]

from corpus.workloads import WORKLOADS as CORPUS  # noqa: E402

# More sets of inputs than a model keeps graphs for, so that each call must move one.
FRESH_SETS = 7


def liger_llama():
    import liger_llama

    return liger_llama.build(), (liger_llama.tokens(2, 80),)


WORKLOADS = {**CORPUS, "liger_llama": liger_llama}


def eager(name, module, inputs):
    return {"eager": lambda: module(*inputs)}


def bare_replay(name, module, inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = module(*inputs)

    def replay():
        graph.replay()
        return outputs

    return {"bare replay": replay}


def torch_compile(name, module, inputs):
    compiled = torch.compile(module, dynamic=False)
    return {"torch.compile": lambda: compiled(*inputs)}


def reduce_overhead(name, module, inputs):
    compiled = torch.compile(module, dynamic=False, mode="reduce-overhead")
    return {"reduce-overhead": lambda: compiled(*inputs)}


def aot_inductor(name, module, inputs):
    loaded = torch._inductor.aoti_load_package(
        torch._inductor.aoti_compile_and_package(torch.export.export(module, inputs, strict=True))
    )
    return {"AOTInductor": lambda: loaded(*inputs)}


def kernel_lens(name, module, inputs):
    import kernel_lens as kl

    compiled = kl.compile(module, inputs, name=name, backends=["onnx"])
    sets = itertools.cycle([tuple(tensor.clone() for tensor in inputs) for _ in range(FRESH_SETS)])
    return {
        "run": lambda: compiled.run(inputs),
        "run, fresh inputs": lambda: compiled.run(next(sets)),
        "bound": compiled.bind(inputs),
    }


def switched_off(name, module, inputs):
    import kernel_lens as kl

    with mock.patch.dict(os.environ, KERNEL_LENS_PDL="0"):
        apart = kl.compile(module, inputs, name=name, backends=["onnx"])
    with mock.patch.dict(os.environ, KERNEL_LENS_REPLAY="0"):
        plain = kl.load(name)
        plain.run(inputs)
    return {"bound, no overlap": apart.bind(inputs), "run, no overlap or replay": lambda: plain.run(inputs)}


SYSTEMS = [eager, bare_replay, torch_compile, reduce_overhead, aot_inductor, kernel_lens, switched_off]
