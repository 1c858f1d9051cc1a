"""Times `compile` from empty caches and again, and finds its peak memory. Each compile has a process of its own.

The GPU's memory is read for the whole card, so nothing else should use the card meanwhile.
"""

import json
import mmap
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import torch
import triton
import triton.language as tl

SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
TOKENS = 128
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLL_SECONDS = 0.01

held = {}


@triton.jit
def silu(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + places, places < count).to(tl.float32)
    tl.store(target + places, x * tl.sigmoid(x), places < count)


@triton.jit
def edited_silu(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + places, places < count).to(tl.float32)
    tl.store(target + places, x / (1 + tl.exp(-x)), places < count)


class Activation(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x):
        result = torch.empty_like(x)
        self.kernel[(triton.cdiv(x.numel(), 1024),)](x, result, x.numel(), BLOCK=1024)
        return result


class Prefill(torch.nn.Module):
    """A Llama whose activation is a Triton kernel."""

    def __init__(self, sizes, layers, kernel):
        from transformers import AutoModelForCausalLM, LlamaConfig

        super().__init__()
        config = LlamaConfig(vocab_size=8192, num_hidden_layers=layers, **sizes)
        self.llama = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for layer in self.llama.model.layers:
            layer.mlp.act_fn = Activation(kernel)

    def forward(self, ids):
        return self.llama(ids, use_cache=False, logits_to_keep=1).logits


def load(cache, sizes, layers, is_edited):
    """Make this process's model, and give the process's id and the bytes of the weights."""
    for variable in ("KERNEL_LENS_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, variable)
    import kl_trace  # noqa: F401 (importing is not timed)

    torch.manual_seed(0)
    with torch.device("cuda"):
        held["module"] = Prefill(sizes, layers, edited_silu if is_edited else silu).eval().requires_grad_(False)
        held["ids"] = torch.randint(8192, (1, TOKENS))
        torch.ones(8, 8) @ torch.ones(8, 8)  # A process that has run its model has loaded cuBLAS.
    torch.cuda.synchronize()
    return os.getpid(), sum(parameter.nbytes for parameter in held["module"].parameters())


def compile_seconds():
    import kernel_lens as kl

    begun = time.perf_counter()
    kl.compile(held["module"], (held["ids"],), backends=["onnx"]).close()
    return time.perf_counter() - begun


def compile_as_on_a_full_card():
    """Compile as `compile` does where the GPU has no room for a second copy of the weights."""
    from kl_trace._verify import lending

    lending.is_short_of_memory = lambda weight_bytes, device: True
    compile_seconds()


def memory_in_use(pid):
    """The bytes in use on the GPU, and those that a process has on the host: in all, and without mapped files."""
    free, total = torch.cuda.mem_get_info()
    _, resident, of_files, *_ = (int(pages) * mmap.PAGESIZE for pages in Path(f"/proc/{pid}/statm").read_text().split())
    return {"gpu": total - free, "host": resident, "host_without_files": resident - of_files}


def peak_memory(process, pid):
    """Compile in this process, and give the most bytes of each kind that it has added at any time."""
    before = peak = memory_in_use(pid)
    compiling = process.submit(compile_as_on_a_full_card)
    while wait([compiling], POLL_SECONDS).not_done:
        peak = {kind: max(size, peak[kind]) for kind, size in memory_in_use(pid).items()}
    compiling.result()
    return {kind: size - before[kind] for kind, size in peak.items()}


def chat_seconds():
    """The time of the README's command that compiles a chat model, from empty caches. The download is not timed."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for part in (AutoTokenizer, AutoModelForCausalLM):
        part.from_pretrained(CHAT_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: os.path.join(folder, name) for name in ("KERNEL_LENS_CACHE_DIR", "TRITON_CACHE_DIR")}
        command = [sys.executable, "-m", "kernel_lens", "compile", CHAT_MODEL, "--liger", "--name", "smol"]
        begun = time.perf_counter()
        subprocess.run(command, env=os.environ | caches, check=True)
        return time.perf_counter() - begun


def measure():
    """Seconds to compile a Llama of 3 and of 30 layers, and the memory to compile six layers of Llama 8B."""
    # Each has the name of its cache, and the arguments of its model.
    runs = {
        "3 layers": ("shallow", SMALL, 3, False),
        "30 layers": ("deep", SMALL, 30, False),
        "30 layers again": ("deep", SMALL, 30, False),
        "30 layers, one kernel edited": ("deep", SMALL, 30, True),
        "memory": ("wide", LLAMA_8B, 6, False),
    }
    processes = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in runs}
    with tempfile.TemporaryDirectory() as folder:
        try:
            loading = {
                name: processes[name].submit(load, os.path.join(folder, cache), *model)
                for name, (cache, *model) in runs.items()
            }
            torch.cuda.mem_get_info()
            loaded = {name: future.result() for name, future in loading.items()}
            seconds = {name: processes[name].submit(compile_seconds).result() for name in ("3 layers", "30 layers")}
            # These two need a core each, and no more, so they run side by side.
            repeats = {
                name: processes[name].submit(compile_seconds)
                for name in ("30 layers again", "30 layers, one kernel edited")
            }
            seconds |= {name: future.result() for name, future in repeats.items()}
            pid, weight_bytes = loaded["memory"]
            peaks = peak_memory(processes["memory"], pid)
        finally:
            for process in processes.values():
                process.shutdown(cancel_futures=True)
    first = seconds["30 layers"]
    return {
        "seconds": seconds,
        "ten_times_the_layers": first / seconds["3 layers"],
        "again_over_first": seconds["30 layers again"] / first,
        "edited_over_first": seconds["30 layers, one kernel edited"] / first,
        "weight_bytes": weight_bytes,
        "peak_bytes_beyond_the_model": peaks,
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=1))
