"""What runs in each process of the real models' benchmark. Each holds one model: Liger's patches are global."""

import collections
import copy
import gc
import os
import time
import traceback
from unittest import mock

import systems
import torch
import worker
from torch.export import Dim
from triton.runtime import Autotuner

from corpus.models import MODELS

LONG_PROMPT = 32768
# The Llama's dynamic builds are also timed at each other's lengths.
OTHER_LENGTHS = {"llama_prefill_128": 2048, "llama_prefill_2048": 128}

held = {}


def dynamic_shapes(name, inputs):
    """The batch and the length, as far as the model has them. A decoding step's cache fixes its batch."""
    batch, length = Dim("batch", min=1, max=64), Dim("length", min=2, max=512 if "bert" in name else 4096)
    if "decode" in name:
        return [{1: Dim("length", min=1, max=64)}] * 2
    return [{0: batch} if tensor.ndim == 4 else {0: batch, 1: length} for tensor in inputs]


def compiled(name, module, inputs, backend="onnx", **options):
    import kernel_lens as kl

    held["compiled"] = kl.compile(module, inputs, name=name, backends=[backend], **options)
    return lambda: held["compiled"].run(inputs)


def eager_and_replay(name, module, inputs):
    module(*inputs)
    torch.cuda.reset_peak_memory_stats()
    module(*inputs)
    held["peak"] = torch.cuda.max_memory_allocated()
    return systems.eager(name, module, inputs) | systems.bare_replay(name, module, inputs)


def twin(name, module, inputs):
    return {"reduce-overhead, plain twin": systems.reduce_overhead(name, module, inputs)["reduce-overhead"]}


SYSTEMS = {
    "static": lambda name, module, inputs: {"run": compiled(name, module, inputs)},
    "dynamic": lambda name, module, inputs: {
        "run, dynamic": compiled(name, module, inputs, dynamic_shapes=dynamic_shapes(name, inputs))
    },
    "tensorrt": lambda name, module, inputs: {"run on tensorrt": compiled(name, module, inputs, "tensorrt")},
    "eager": eager_and_replay,
    "reduce_overhead": systems.reduce_overhead,
    "twin": twin,
    "aot_inductor": systems.aot_inductor,
}


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def prepare(system, name):
    """The seconds until the system's first results, once those are near eager's. Or why it failed."""
    try:
        module, inputs = held["model"] = MODELS[name](plain=system == "twin")
        begun = time.perf_counter()
        calls = SYSTEMS[system](name, module, inputs)
        for call in calls.values():
            call()
        torch.cuda.synchronize()
        seconds, expected = time.perf_counter() - begun, module(*inputs)
        for call in list(calls.values()) * 4:
            assert (error := relative_error(call(), expected)) < 0.2, f"it is {error:.2g} off eager"
    except Exception as error:
        traceback.print_exc()
        held.clear()
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0][:120]}"
    finally:
        gc.collect()
        torch.cuda.empty_cache()
    worker.calls[name] = calls
    return seconds


def errors():
    """Ours and eager's, against a float32 run. That takes each autotuner's first config, to save the time."""
    module, inputs = held["model"]
    wide = copy.deepcopy(module).float()
    for part in wide.modules():  # A cache holds the buffers that float() has just replaced.
        for at, layer in enumerate(getattr(getattr(part, "cache", None), "layers", ())):
            layer.keys, layer.values = getattr(part, f"keys_{at}"), getattr(part, f"values_{at}")
    with (
        mock.patch.object(Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1]),
        mock.patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"),
    ):
        exact = wide(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs))
    del wide
    torch.cuda.empty_cache()
    return {"run": relative_error(held["compiled"].run(inputs), exact), "eager": relative_error(module(*inputs), exact)}


def memory_mib():
    """Eager's peak, or what a model that is loaded anew takes from the card with its inputs."""
    if "peak" in held:
        return held["peak"] / 2**20
    import kl_ort

    inputs = held["model"][1]
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    loaded = kl_ort.load(held["compiled"].path)
    for _ in range(5):
        loaded.run(inputs)
    torch.cuda.synchronize()
    used = free - torch.cuda.mem_get_info()[0] + sum(tensor.nbytes for tensor in inputs)
    loaded.close()
    return used / 2**20


def in_cpp(program):
    """The C++ example beside `run`, on this process's bundle."""
    import cpp_host

    return cpp_host.compare(program, held["compiled"].path, held["model"][1])


def profile(name):
    """The launches and the µs of each kernel in a replay. Launches overlap, so each counts from the end of the last.

    Time nothing in this process afterwards: the profiler stays attached, and slows each replay.
    """
    call = next(reversed(worker.calls[name].values()))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    kernels = sorted((e for e in profiler.events() if e.device_type.name == "CUDA"), key=lambda e: e.time_range.end)
    totals, counts, last = collections.Counter(), collections.Counter(), kernels[0].time_range.start
    for kernel in kernels:
        totals[kernel.name[:60]] += kernel.time_range.end - last
        counts[kernel.name[:60]] += 1
        last = kernel.time_range.end
    return {kernel: [counts[kernel], round(total, 1)] for kernel, total in totals.most_common()}


def prompt(length):
    return torch.randint(128256, (1, length), device="cuda")


def other_length_us(length):
    """The dynamic Llama, at a length that is far from its example's."""
    ids = prompt(length)
    for _ in range(4):
        assert (error := relative_error(held["compiled"](ids), held["model"][0](ids))) < 0.2, error
    return worker.medians_us([lambda: held["compiled"].run((ids,))], 30)[0]


def compile_long_prefill():
    import kernel_lens as kl

    held["long"] = kl.compile(held["model"][0], prompt(LONG_PROMPT), name="long", backends=["onnx"], validate=False)


def long_prefill():
    """The Llama on a long prompt: the milliseconds of ours and of eager, and how far apart they are."""
    held.pop("compiled").close()
    ids, found = prompt(LONG_PROMPT), {}
    for label, call in {"run": held["long"], "eager": held["model"][0]}.items():
        for _ in range(3):
            begun = time.perf_counter()
            held[label] = call(ids)
            torch.cuda.synchronize()
        found[label] = 1000 * (time.perf_counter() - begun)
    return found | {"difference": relative_error(held["run"], held["eager"])}
