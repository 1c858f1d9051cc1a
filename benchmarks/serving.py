"""Times the scheduler and the HTTP server on Llamas of 1B and 8B, beside vLLM.

A load is a list of (prompt, tokens to generate). All of its requests arrive at once, and 64 are served at a time.
Each load has new prompts, so nothing is found in a cache. Decoding is greedy.
"""

import collections
import contextlib
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import gpu_lock
import language_model
import model_worker
import torch
import worker

from corpus import models

MODELS = {"llama_1b": models._llama_1b, "llama_8b": models._llama_8b}
VOCABULARY, ROWS, MAX_LENGTH = 128256, 64, 2048
PROMPT, NEW = 1024, 128
CACHE_TOKENS = ROWS * 1200  # Both systems get this, which holds every load.
CLIENT_PROCESSES = 4
FIRST_TOKEN = "import kl_llm, os, sys; kl_llm.load(sys.argv[1]).generate([1, 2, 3], 1); os._exit(0)"

held = {}


def load_of(lengths):
    return [(torch.randint(VOCABULARY, (prompt,)).tolist(), new) for prompt, new in lengths]


def mixed_lengths():
    draw = random.Random(0)
    return [(draw.randint(100, 1024), draw.randint(32, 512)) for _ in range(256)]


def compile_model(name):
    """Compile it with a tokenizer of made-up words. Gives the folder, the seconds, and the bytes that a step reads."""
    import tokenizers
    import transformers

    import kernel_lens as kl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model = MODELS[name](plain=False)
    gpu_lock.tune_in_turns()
    begun = time.perf_counter()
    llm = kl.compile_causal_lm(model, tokenizer, name, ROWS, MAX_LENGTH, "onnx", prefill_chunk=PROMPT)
    weights = sum(weight.nbytes for weight in (*model.model.layers.parameters(), model.lm_head.weight))
    return {"folder": str(llm.model.path), "compile_s": time.perf_counter() - begun, "weights": weights}


def write_config(name, folder):
    """Write the model's config for vLLM. Gives the bytes of its cache."""
    models.DEVICE = "meta"
    config = MODELS[name](plain=True).config
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    return CACHE_TOKENS * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4


def start(folder):
    import kl_llm

    held["llm"] = kl_llm.load(folder, cache_tokens=CACHE_TOKENS)
    held["llm"].start()


def our_seconds(load):
    begun = time.perf_counter()
    streams = [held["llm"].stream(prompt, count, stop_tokens=[]) for prompt, count in load]
    answers = [list(stream) for stream in reversed(streams)]
    seconds = time.perf_counter() - begun
    assert list(map(len, answers)) == [count for _, count in reversed(load)]
    return seconds


def rates(seconds_of):
    """The µs of a step by batch, and the tokens a second of the mixed load."""
    seconds_of(load_of([(prompt, 2 + new // 16) for prompt, new in mixed_lengths()[:96]]))
    found = {}
    for batch in (1, 8, ROWS):
        whole, first = (min(seconds_of(load_of([(PROMPT, new)] * batch)) for _ in range(2)) for new in (NEW, 1))
        found[f"step_us_{batch}"] = (whole - first) / (NEW - 1) * 1e6
    found["mixed_tokens_per_s"] = sum(new for _, new in mixed_lengths()) / seconds_of(load_of(mixed_lengths()))
    return found


def our_rates():
    return rates(our_seconds)


def first_token_ms():
    """The median and the 99th percentile, for 200 prompts of lengths that the idle model has not seen."""
    lengths = random.Random(0).sample(range(100, 1025), 200)
    times = [1000 * our_seconds(load_of([(length, 1)])) for length in lengths]
    return {"median": statistics.median(times), "p99": statistics.quantiles(times, n=100)[-1]}


def mixed_profile():
    """The calls and the GPU's seconds of each method in the mixed load. The GPU is idle for the rest of `seconds`."""
    from kl_llm._scheduling.engine import Engine

    call, spans = Engine._call, collections.defaultdict(list)

    def timed_call(engine, method, size=1):
        stream = torch.cuda.ExternalStream(engine.device.stream)
        begun = stream.record_event(torch.cuda.Event(enable_timing=True))
        call(engine, method, size)
        spans[method].append((begun, stream.record_event(torch.cuda.Event(enable_timing=True))))

    with mock.patch.object(Engine, "_call", timed_call):
        found = {"seconds": our_seconds(load_of(mixed_lengths()))}
    torch.cuda.synchronize()
    for method, pairs in spans.items():
        found[method] = [len(pairs), sum(begun.elapsed_time(ended) for begun, ended in pairs) / 1000]
    return found


def prompt_profile():
    """The launches and the µs of each kernel for a prompt of one whole chunk, with its first step."""
    worker.calls["prompt"] = {"prompt": lambda: our_seconds(load_of([(PROMPT + 1, 1)]))}
    return model_worker.profile("prompt")


def step_profile(batch):
    """The launches and the µs of each kernel in one step. The prompts are in the cache by then."""
    load = load_of([(PROMPT + 1, 16)] * batch)
    our_seconds(load)
    worker.calls["steps"] = {"steps": lambda: our_seconds(load)}
    return {name: [round(n / 16), round(time / 16, 1)] for name, (n, time) in model_worker.profile("steps").items()}


def stream_over_http(port, load, clients):
    """Each client takes the next request when its last one has ended. Gives the times of the start and of the end."""

    def ask(request):
        prompt, count = request
        body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            *_, usage, _, _ = connection.getresponse().read().split(b"\n\n")
        assert json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"] == count

    begun = time.time()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(ask, load))
    return begun, time.time()


def http_tokens_per_s(processes, folder):
    names = [f"client {at}" for at in range(CLIENT_PROCESSES)]
    started = [processes.ask(name, int) for name in names]
    command = [sys.executable, "-m", "kl_llm", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)/v1", server.stdout.readline())[1])
            [future.result() for future in started]
            load, each = load_of(mixed_lengths()), ROWS // len(names)
            asked = [
                processes.ask(name, stream_over_http, port, load[at :: len(names)], each)
                for at, name in enumerate(names)
            ]
            starts, ends = zip(*(future.result() for future in asked), strict=True)
        finally:
            server.terminate()
    return sum(count for _, count in load) / (max(ends) - min(starts))


class Vllm:
    """vLLM in a process of its own, which starts at once."""

    def __init__(self, python, folder, cache_bytes):
        command = [python, Path(__file__).with_name("vllm_worker.py"), folder, str(cache_bytes)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def seconds(self, load):
        print(json.dumps(load), file=self.process.stdin, flush=True)
        return float(next(line for line in self.process.stdout if line.startswith("seconds ")).split()[1])


def prepare(processes, names, vllm_python):
    """Compile the models and start vLLM on each, all side by side. Gives what `measure` takes."""
    compiled = {name: processes.ask(f"compile {name}", compile_model, name) for name in names}
    folders = {name: processes.folder / f"config-{name}" for name in names if vllm_python}
    sizes = {name: processes.ask_once(f"config {name}", write_config, name, folder) for name, folder in folders.items()}
    peers = {name: Vllm(vllm_python, folder, sizes[name].result()) for name, folder in folders.items()}
    ready = {}
    for name, future in compiled.items():
        ready[name] = future.result()
        processes.end(f"compile {name}")
        processes.ask(name, start, ready[name]["folder"]).result()
    for peer in peers.values():
        peer.seconds(load_of([(8, 2)]))
    return ready, peers


def measure(processes, ready, peers, results):
    """Time one system at a time. It fills `results` as it goes."""
    for name, found in ready.items():
        results[name] = found
        found["ours"] = processes.ask(name, our_rates).result()
        found["first_token_ms"] = processes.ask(name, first_token_ms).result()
        found["bandwidth"] = processes.ask(name, language_model.read_bandwidth).result()
        found["mixed_profile"] = processes.ask(name, mixed_profile).result()
        found["profile"] = {batch: processes.ask(name, step_profile, batch).result() for batch in (1, ROWS)}
        found["profile"]["prompt"] = processes.ask(name, prompt_profile).result()
        processes.end(name)
        if name in peers:
            found["vllm"] = rates(peers[name].seconds)
            peers[name].process.communicate()
        if name == "llama_1b":
            begun = time.perf_counter()
            subprocess.run([sys.executable, "-c", FIRST_TOKEN, found["folder"]], check=True)
            found["start_s"] = time.perf_counter() - begun
            found["http_tokens_per_s"] = http_tokens_per_s(processes, found["folder"])
        del found["folder"]
