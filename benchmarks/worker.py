"""What runs in each system's own process."""

import contextlib
import itertools
import os
import random
import statistics
import time
import traceback
from pathlib import Path

import gpu_lock
import numpy as np
import torch
from systems import WORKLOADS

from comparing import assert_matches
from corpus.patterns import matmul
from corpus.workloads import Decoder

WARM_UP_SECONDS, CALLS = 0.03, 70
SHAPES = [(batch, seq) for batch in (1, 2, 3, 8) for seq in (16, 37, 128, 203, 512)]

CONFIGS = tuple(matmul.configs)

calls, models = {}, {}


def start(cache):
    """Each process has caches of its own, which begin empty."""
    for variable in ("KERNEL_LENS_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, variable)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
    gpu_lock.share(Path(cache).with_name("gpu.lock"))
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    torch.cuda.synchronize()


def describe(error):
    """An exception in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def tune():
    """Which of the matmul's configs is the fastest."""
    module, inputs = WORKLOADS["matmul_4096"]()
    module(*inputs)
    return CONFIGS.index(matmul.best_config)


def build(name, config):
    matmul.configs = [CONFIGS[config]]
    return WORKLOADS[name]()


def prepare(system, name, config):
    """The seconds until the system's first results, once those match eager's. Or why it failed."""
    try:
        module, inputs = build(name, config)
        # Eager runs first only where a system needs that, since it would fill Triton's cache.
        if system.__name__ == "bare_replay":
            module(*inputs)
        begun = time.perf_counter()
        made = system(name, module, inputs)
        for call in made.values():
            call()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - begun
        expected = module(*inputs)
        for call in made.values():
            for _ in range(8):
                assert_matches(call(), expected)
    except Exception as error:
        traceback.print_exc()
        return describe(error)
    torch.cuda.empty_cache()
    calls[name], models[name] = made, (module, inputs)
    return seconds


@contextlib.contextmanager
def one_core():
    """All systems are timed on the same core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def medians_us(in_turn, count=CALLS):
    """The first calls of a process that has slept are slow, until the CPU and the GPU are up to speed."""
    times, first = [[] for _ in in_turn], time.perf_counter() + WARM_UP_SECONDS * len(in_turn)
    with one_core():
        while len(times[0]) < count or time.perf_counter() < first + WARM_UP_SECONDS:
            counts = time.perf_counter() > first
            for call, taken in zip(in_turn, times, strict=True):
                begun = time.perf_counter()
                call()
                torch.cuda.synchronize()
                taken += [time.perf_counter() - begun] * counts
    return [statistics.median(taken) * 1e6 for taken in times]


def measure(name, count=CALLS):
    return {label: medians_us([call], count)[0] for label, call in calls.get(name, {}).items()}


def decoder(layers=8):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return Decoder(layers).half().eval().requires_grad_(False)


def tokens(batch, seq):
    return torch.randn(batch, seq, 1024, device="cuda", dtype=torch.float16)


def compile_seconds(layers):
    module, x, begun = decoder(layers), tokens(1, 16), time.perf_counter()
    import kernel_lens as kl

    kl.compile(module, x, backends=["onnx"]).close()
    return time.perf_counter() - begun


def prepare_rotation():
    import kernel_lens as kl

    module, inputs = decoder(), [tokens(*shape) for shape in SHAPES]
    axes = {0: torch.export.Dim("batch", min=1, max=8), 1: torch.export.Dim("seq", min=1, max=512)}
    dynamic = kl.compile(module, tokens(2, 80), name="dynamic", backends=["onnx"], dynamic_shapes=(axes,))
    static = [kl.compile(module, x, name=str(x.shape), backends=["onnx"], validate=False) for x in inputs]
    for x, model in zip(inputs, static, strict=True):
        assert_matches([dynamic(x), model(x)], [module(x)] * 2)
    models["dynamic"] = dynamic
    calls["dynamic"] = [lambda x=x: dynamic(x) for x in inputs]
    calls["static"] = [lambda x=x, model=model: model(x) for x, model in zip(inputs, static, strict=True)]


def measure_rotation():
    dynamic = medians_us(calls["dynamic"])
    static = [medians_us([call])[0] for call in calls["static"]]
    return {f"{b}x{s}": pair for (b, s), *pair in zip(SHAPES, dynamic, static, strict=True)}


def measure_many_shapes():
    """Each round calls 1,200 shapes in random order. A copy that never replays runs each of them twice."""
    import kernel_lens as kl

    def seconds(model, x):
        torch.cuda.synchronize()
        begun = time.perf_counter()
        model(x)
        torch.cuda.synchronize()
        return time.perf_counter() - begun

    model, plain, rounds = models["dynamic"], kl.load(models["dynamic"].path), []
    shapes = list(itertools.product(range(1, 9), range(1, 151)))
    with one_core(), plain.runner().plainly():
        for seed in range(4):
            random.Random(seed).shuffle(shapes)
            times = []
            for x in (tokens(*shape) for shape in shapes):
                times.append((seconds(model, x), seconds(plain, x), seconds(plain, x)))
            resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
            rounds.append(
                {
                    label: np.quantile([taken[0] / taken[at] for taken in times], [0.5, 0.99]).round(2).tolist()
                    for at, label in ((1, "over a plain run"), (2, "over a repeated plain run"))
                }
                | {"host_mib": resident_pages * os.sysconf("SC_PAGE_SIZE") >> 20}
            )
    return rounds


def memory_mib(bundle, count):
    """What the card holds beyond a bare context for decoder_8x512: after 20 calls, and after `count` more."""

    def used():
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 2**20

    import kl_ort

    before = used()
    model, x = decoder() if bundle is None else kl_ort.load(bundle), tokens(8, 512)
    torch.cuda.empty_cache()
    found = []
    for number in (20, count):
        for _ in range(number):
            model(x)
        found.append(used() - before)
    return found


def export(name, backend, folder, config):
    """Write a bundle and eager's inputs and outputs, for a process with no torch."""
    import kernel_lens as kl

    module, inputs = build(name, config)
    kl.compile(module, inputs, backends=[backend], validate=False).export(folder)
    arrays = {f"in{at}": tensor.cpu().numpy() for at, tensor in enumerate(inputs)}
    np.savez(f"{folder}.npz", **arrays, out0=module(*inputs).cpu().numpy())
    del module, inputs
    torch.cuda.empty_cache()
