"""Times new weights for the 1B Llama, and what a call through `kl.jit` adds to `run`. It prints JSON."""

import json
import statistics
import time

import systems  # noqa: F401 (it puts the corpus on the path)
import torch

from corpus import models

CALLS, SWAPS = 300, 3


def wait():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def microseconds(calls, count):
    """For each call, its median time on the host until it returns, and until the GPU has finished. They take turns."""
    times = {name: [] for name in calls}
    for _ in range(count):
        for name, call in calls.items():
            wait()
            begun = time.perf_counter()
            call()
            returned = time.perf_counter()
            wait()
            times[name].append((returned - begun, time.perf_counter() - begun))
    return {
        name: {"host_us": 1e6 * statistics.median(host), "latency_us": 1e6 * statistics.median(whole)}
        for name, (host, whole) in ((name, zip(*pairs, strict=True)) for name, pairs in times.items())
    }


def relative_error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@torch.no_grad()
def measure(make=models.llama_prefill_128, backend="onnx", calls=CALLS):
    """`make` gives a module and its inputs. The errors are against eager, and show that the new weights arrived."""
    import kernel_lens as kl

    module, inputs = make()
    jitted, begun = kl.jit(module, backends=backend, validate=False), time.perf_counter()
    jitted(*inputs)
    found = {"first_call_s": time.perf_counter() - begun, "tensors": len(module.state_dict())}
    found["weight_bytes"] = sum(weight.nbytes for weight in module.parameters())
    compiled = jitted.compiled
    run = {"run": lambda: compiled.run(inputs)}
    microseconds(run, 3)  # These capture its CUDA graph.

    times = microseconds(run | {"jit": lambda: jitted(*inputs)}, calls)
    found |= times | {"jit_over_run": {key: times["jit"][key] - times["run"][key] for key in times["run"]}}

    found["run_before"] = microseconds(run, calls)["run"]
    found["load_weights_s"] = []
    for _ in range(SWAPS):
        for weight in module.parameters():
            weight.mul_(1 + torch.randn_like(weight) / 8)
        on_host = {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}
        expected = module(*inputs)
        found["error_with_old_weights"] = relative_error(compiled.run(inputs), expected)
        wait()
        begun = time.perf_counter()
        compiled.load_weights(on_host)
        found["load_weights_s"].append(time.perf_counter() - begun)
        found["error_with_new_weights"] = relative_error(compiled.run(inputs), expected)
    found["run_after"] = microseconds(run, calls)["run"]
    return found


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
