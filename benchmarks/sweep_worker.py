"""Compiles, checks and times one case of the operator sweep, in a worker process.

All repeated work on the GPU happens in this process's turn. Making the inputs, eager's first call and loading the
model do not: they keep the host busy for up to a second each, and the GPU for a moment.
"""

import collections
import contextlib
import faulthandler
import gc
import logging
import signal
import time
import traceback

import gpu_lock
import systems
import torch
from sweep_cases import CASES
from sweep_cases.tensors import build
from torch.utils._pytree import tree_leaves

import kernel_lens as kl
from kl_core import logger
from kl_trace import Clock, outline

# A case that takes more than this many times eager's time is explained by its kernels.
EXPLAINED_RATIO = 1.1
# A larger error is a wrong result. Convolutions and recurrent layers in float32 use TF32. Integers must be equal.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}

_HEAD_START_SECONDS = 0.0005
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_TIMING_SECONDS = 0.1


def run_case(name, keep_source, stack_file, timeout):
    """What was found for one case. A crash, or a hang of `timeout` seconds, leaves its stack in `stack_file`."""
    found = {}
    with open(stack_file, "w") as stack:
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGALRM, stack, all_threads=False, chain=True)
        faulthandler.dump_traceback_later(timeout, file=stack, exit=True)
        try:
            _measure(name, keep_source, found)
        except Exception as error:
            found["failed"] = f"{type(error).__name__}: {error}"[:400]
            found["stack"] = traceback.format_exc(limit=-8)[-3000:]
        gc.collect()
        faulthandler.cancel_dump_traceback_later()
        faulthandler.unregister(signal.SIGALRM)
        faulthandler.disable()
    return found


def free_memory():
    """Give the last case's memory back. This fails if that case has left CUDA unusable."""
    torch.randn(1, device="cuda").item()
    torch.cuda.empty_cache()


def _measure(name, keep_source, found):
    """It fills `found` as it goes, so a failure keeps what came before it."""
    torch.backends.cudnn.allow_tf32 = True  # PyTorch's default.
    gpu_lock.tune_in_turns()
    function, inputs, dynamic_shapes = build(CASES[name])
    expected = function(*inputs)
    eager, found["eager_replayed"] = _eager_call(name, function, inputs)
    begun = time.perf_counter()
    with _tuner_log() as found["tuning"]:
        compiled = kl.compile(
            function, inputs, name, "onnx", dynamic_shapes=dynamic_shapes, optimize=True, validate=False
        )
    found["compile_s"] = round(time.perf_counter() - begun, 1)
    with contextlib.closing(compiled):
        found |= _contents(compiled, keep_source)
        bound = compiled.bind(inputs)
        clock = Clock(inputs[0].device, on_gpu=True)
        with gpu_lock.turn():
            for _ in range(3):  # Two plain runs, then a replay.
                results = bound()
            found["error"], found["wrong"] = _error(results, expected)
            found["us"], found["eager_us"] = _fastest_us([bound, eager], clock)
            found["ratio"] = round(found["us"] / found["eager_us"], 2)
            found["not_replayed"] = compiled.runner().why_not_replayed
            if found["ratio"] > EXPLAINED_RATIO and compiled.generated_kernels:
                found["kernel_us"] = _kernel_us(compiled, inputs, clock)


def _eager_call(name, function, inputs):
    """Eager's call to time, and whether that is a replay. An operator that waits for the GPU cannot be captured."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*inputs)
    except RuntimeError:
        return lambda: function(*inputs), False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return systems.bare_replay(name, function, inputs)["bare replay"], True


@contextlib.contextmanager
def _tuner_log():
    """Give a list that collects the tuner's reports. The other steps of a compile are not shown."""
    lines = []

    def collect(record):
        if record.getMessage().startswith("Timed"):
            lines.append(record.getMessage())
        return record.levelno > logging.INFO

    kl.set_verbose()
    logger.addFilter(collect)
    try:
        yield lines
    finally:
        logger.removeFilter(collect)
        kl.set_verbose(False)


def _contents(compiled, keep_source):
    """The generated kernels, and the nodes that are left to the runtime."""
    kernels = {}
    for kernel in compiled.generated_kernels:
        if kernel.name not in kernels:
            variant = kernel.variant
            kernels[kernel.name] = {
                "launches": 0,
                "grid": kernel.grid,
                "constants": variant.constants,
                "threads": variant.binary.threads,
                "registers": kernel.registers,
                "shared_bytes": kernel.shared_bytes,
            }
            if keep_source:
                kernels[kernel.name]["source"] = kernel.get_kernel_source()
        kernels[kernel.name]["launches"] += 1
    nodes = collections.Counter(row.title for row in outline(compiled.bundle) if row.kind == "operator")
    return {"kernels": kernels, "nodes": dict(nodes)}


def _error(results, expected):
    """The largest error of any result, and whether any is wrong.

    A result's error is the larger of two: its norm's and its worst element's, each relative to eager's result.
    """
    largest, wrong = 0.0, False
    for ours, theirs in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"a result is {ours.dtype} {ours.shape}"
        if theirs.is_floating_point():
            difference, exact = ours.double() - theirs.double(), theirs.double()
            error = torch.maximum(difference.norm() / exact.norm(), difference.abs().max() / exact.abs().max())
        else:
            error = (ours != theirs).double().mean()
        error = error.nan_to_num(1.0).item()
        largest = max(largest, error)
        wrong = wrong or error > TOLERANCES.get(theirs.dtype, 0)
    return largest, wrong


def _fastest_us(calls, clock):
    """The GPU's time for each call, at its best. The GPU is kept busy while the host queues a call."""
    times = [[] for _ in calls]
    end = time.perf_counter() + _TIMING_SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > end:
            break
        for call, taken in zip(calls, times, strict=True):
            clock.hold(_HEAD_START_SECONDS)
            before = clock.mark()
            call()
            after = clock.mark()
            clock.wait()
            taken.append(1000 * clock.milliseconds(before, after))
    return [round(min(taken), 1) for taken in times]


def _kernel_us(compiled, inputs, clock):
    """The time of each generated kernel. It comes from events, since PyTorch's profiler would slow later cases."""
    totals = collections.Counter()
    for timed in clock.time_launches(compiled.runner(), lambda: lambda: compiled.run(inputs), runs=3):
        totals[compiled.bundle.manifest.kernel(timed.launch.op_type).name] += 1000 * timed.duration_ms
    return {kernel: round(total, 1) for kernel, total in totals.most_common()}
