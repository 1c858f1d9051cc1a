"""What runs in each process of the real models' benchmark. Each holds one model: Liger's patches are global."""

import collections
import contextlib
import copy
import gc
import os
import time
import traceback
from unittest import mock

import gpu_lock
import numpy as np
import systems
import torch
import worker
from torch.export import Dim
from triton.runtime import Autotuner

from corpus.media import MEDIA_MODELS
from corpus.models import MODELS as OTHER_MODELS
from corpus.quantised import BEFORE_FLOAT8, QUANTISED_MODELS

MODELS = OTHER_MODELS | MEDIA_MODELS | QUANTISED_MODELS
LONG_PROMPT = 32768
# The Llama's dynamic builds are also timed at each other's lengths.
OTHER_LENGTHS = {"llama_prefill_128": 2048, "llama_prefill_2048": 128}

held = {}


def dynamic_shapes(name, inputs):
    """The batch and the length, as far as the model has them. A decoding step's cache fixes its batch."""
    longest = 512 if "bert" in name else max(4096, inputs[0].shape[1])
    batch, length = Dim("batch", min=1, max=64), Dim("length", min=2, max=longest)
    if "decode" in name:
        return [{1: Dim("length", min=1, max=64)}] * 2
    return [{0: batch} if tensor.ndim == 4 else {0: batch, 1: length} for tensor in inputs]


def compiled(name, module, inputs, backend="onnx", **options):
    import kernel_lens as kl

    gpu_lock.tune_in_turns()
    held["compiled"] = kl.compile(module, inputs, name=name, backends=[backend], **options)
    return lambda: held["compiled"].run(inputs)


def own_arch():
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def eager_and_replay(name, module, inputs):
    module(*inputs)
    torch.cuda.reset_peak_memory_stats()
    module(*inputs)
    held["peak"] = torch.cuda.max_memory_allocated()
    calls = systems.eager(name, module, inputs)
    with contextlib.suppress(RuntimeError):  # A model that copies from the host cannot be captured.
        calls |= systems.bare_replay(name, module, inputs)
    return calls


def twin(name, module, inputs):
    """`torch.compile` at its best: with no Triton kernel in its way, frozen weights, and cuDNN's own search."""
    from torch._inductor import config

    config.freezing = torch.backends.cudnn.benchmark = True
    gpu_lock.tune_inductor_in_turns()
    return {"reduce-overhead, plain twin": systems.reduce_overhead(name, module, inputs)["reduce-overhead"]}


SYSTEMS = {
    "static": lambda name, module, inputs: {"run": compiled(name, module, inputs)},
    "dynamic": lambda name, module, inputs: {
        "run, dynamic": compiled(name, module, inputs, dynamic_shapes=dynamic_shapes(name, inputs))
    },
    "tensorrt": lambda name, module, inputs: {"run on tensorrt": compiled(name, module, inputs, "tensorrt")},
    "two_archs": lambda name, module, inputs: {
        "run, with sm_75 too": compiled(name, module, inputs, arch=[own_arch(), "sm_75"])
    },
    "eager": eager_and_replay,
    "reduce_overhead": systems.reduce_overhead,
    "twin": twin,
    "aot_inductor": systems.aot_inductor,
}


def applies(system, name):
    """Whether this system can run this model. The media models and the quantised ones have fixed sizes."""
    if system == "dynamic":
        return name in OTHER_MODELS
    if system == "two_archs":
        return name == "vit_32"
    return (system, name) != ("twin", "gated_delta_2x2048")


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def prepare(system, name):
    """The seconds until the system's first results, once those are near eager's. Or why it failed."""
    try:
        module, inputs = held["model"] = MODELS[name](plain=system == "twin")
        torch.cuda.empty_cache()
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
        return worker.describe(error)
    finally:
        gc.collect()
        torch.cuda.empty_cache()
    worker.calls[name] = calls
    return seconds


def exact_result(name, module, inputs):
    """The result in float32, or in float64 for a float32 model. It takes each autotuner's first config, to be quick.

    For a model in float8, it is that of the model before it was quantised.
    """
    if name in BEFORE_FLOAT8:
        module = BEFORE_FLOAT8[name]()
    dtype = torch.float64 if next(module.parameters()).dtype == torch.float32 else torch.float32
    wide = copy.deepcopy(module).to(dtype)
    for part in wide.modules():  # A cache holds the buffers that to() has just replaced.
        for at, layer in enumerate(getattr(getattr(part, "cache", None), "layers", ())):
            layer.keys, layer.values = getattr(part, f"keys_{at}"), getattr(part, f"values_{at}")
    with (
        mock.patch.object(Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1]),
        mock.patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"),
    ):
        exact = wide(*(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in inputs))
    del wide
    torch.cuda.empty_cache()
    return exact


def errors(name):
    """Ours and eager's, against the exact result."""
    module, inputs = held["model"]
    exact = exact_result(name, module, inputs)
    return {"run": relative_error(held["compiled"].run(inputs), exact), "eager": relative_error(module(*inputs), exact)}


def export_for_tensorrt(name, folder):
    """Write a bundle and its case for tensorrt_worker.py. Returns the seconds that compiling took."""
    module, inputs = MODELS[name]()
    begun = time.perf_counter()
    compiled(name, module, inputs, "tensorrt", validate=False)
    seconds = time.perf_counter() - begun
    held["compiled"].export(folder)
    # NumPy's files have no bfloat16, so such an input is stored as its bits.
    stored = [tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor for tensor in inputs]
    tensors = {f"in{at}": tensor for at, tensor in enumerate(stored)}
    tensors |= {"out0": module(*inputs).float(), "exact": exact_result(name, module, inputs)}
    np.savez(f"{folder}.npz", **{key: tensor.cpu().numpy() for key, tensor in tensors.items()})
    return seconds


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
    """The C++ host beside `run`, on this process's bundle."""
    import cpp_host

    return cpp_host.compare(program, held["compiled"].path, held["model"][1])


def profile(name):
    """The launches and the µs of each kernel in a replay. Launches overlap, so each counts from the end of the last.

    Time nothing in this process afterwards: the profiler stays attached, and slows each replay.
    """
    call = next(reversed(worker.calls[name].values()))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler, gpu_lock.turn():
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


def long_prefill():
    """The Llama on a long prompt: the milliseconds of ours and of eager, and how far apart they are."""
    import kernel_lens as kl

    held.pop("compiled").close()
    held["long"] = kl.compile(held["model"][0], prompt(LONG_PROMPT), name="long", backends=["onnx"], validate=False)
    ids, found = prompt(LONG_PROMPT), {}
    for label, call in {"run": held["long"], "eager": held["model"][0]}.items():
        for _ in range(3):
            begun = time.perf_counter()
            held[label] = call(ids)
            torch.cuda.synchronize()
        found[label] = 1000 * (time.perf_counter() - begun)
    return found | {"difference": relative_error(held["run"], held["eager"])}
