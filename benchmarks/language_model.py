"""Times generation with the 1B Llama and a Qwen3-MoE, beside `generate` with a static cache and `torch.compile`."""

import statistics
import time

import systems  # noqa: F401 (it puts the corpus on the path)
import torch
import triton
import triton.language as tl

from corpus import models

PROMPT, NEW, ROUNDS = 1024, 128, 3
# Each has a process. For the Llama, ours are named by their cache's length or their backend,
# and `generate`'s by their batch.
OURS = {
    "cache_2048": {"max_batch": 8, "max_length": 2048},
    "cache_32768": {"max_batch": 2, "max_length": 32768, "validate": False},
    "experts": {"max_batch": 2, "max_length": 2048},
    "tensorrt": {"max_batch": 8, "max_length": 2048, "backends": "tensorrt"},
}
THEIRS = {"generate_1": 1, "generate_8": 8, "experts_generate": 1}
SYSTEMS = (*OURS, *THEIRS)

held = {}


def model_of(system, plain):
    return models._qwen3_moe(plain) if system.startswith("experts") else models._llama_1b(plain)


def prompts(vocabulary, batch):
    return torch.randint(vocabulary, (batch, PROMPT), generator=torch.Generator().manual_seed(0))


def compile_ours(system):
    """The seconds that it takes, the bundle's folder, and the bytes of the weights and of the cache."""
    import kernel_lens as kl

    model, begun = model_of(system, plain=False), time.perf_counter()
    llm = kl.compile_causal_lm(model, name=system, **{"backends": "onnx"} | OURS[system])
    seconds, config = time.perf_counter() - begun, model.config
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    return {
        "prepare_s": seconds,
        "folder": str(llm.model.path),
        "weights": sum(weight.nbytes for weight in model.parameters()),
        "cache": per_token * llm.config.max_batch * llm.config.max_length,
    }


def load_ours(folder, batches):
    """The bytes that it then takes from the card, beyond a bare context."""
    import kl_llm

    free = torch.cuda.mem_get_info()[0]
    held["llm"] = llm = kl_llm.load(folder, reuse_prefixes=False)  # The rounds repeat their prompts.
    sampling = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "seed": 0}
    for batch in batches:
        ids = prompts(llm.config.vocabulary, batch).tolist()
        for label, options in {"sampled": sampling, "greedy": {}}.items():
            held[batch, label] = lambda count, ids=ids, options=options: llm.generate(
                ids, count, stop_tokens=[], **options
            )
        held[batch, "sampled"](4), held[batch, "sampled"](4)
    return free - torch.cuda.mem_get_info()[0]


def prepare_theirs(system):
    model, batch, begun = model_of(system, plain=True), THEIRS[system], time.perf_counter()
    model.generation_config.eos_token_id = None
    ids = prompts(model.config.vocab_size, batch).to(model.device)
    options = {"attention_mask": torch.ones_like(ids), "cache_implementation": "static", "max_cache_len": 2048}
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
    held[batch, "sampled"] = lambda count: model.generate(ids, max_new_tokens=count, **options, **sampling).cpu()
    for _ in range(2):  # With a static cache, it compiles its decoding step with CUDA graphs.
        held[batch, "sampled"](8)
    return {"prepare_s": time.perf_counter() - begun, "is_compiled": hasattr(model, "_compiled_call")}


def measure():
    """By batch and way to choose: the time to the first token, that of each later one, and a whole call's rate."""

    def seconds(call, count):
        times = []
        for _ in range(ROUNDS):
            torch.cuda.synchronize()
            begun = time.perf_counter()
            call(count)
            times.append(time.perf_counter() - begun)
        return statistics.median(times)

    found = {}
    for batch, label in (key for key in held if isinstance(key, tuple)):
        whole, first = (seconds(held[batch, label], count) for count in (NEW, 1))
        found[f"batch {batch}, {label}"] = {
            "first_ms": first * 1e3,
            "step_us": (whole - first) / (NEW - 1) * 1e6,
            "tokens_per_s": batch * NEW / whole,
        }
    return found


@triton.jit
def read_once(x, sums, BLOCK: tl.constexpr):
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


def read_bandwidth():
    """Bytes a second, by the faster of two kernels that read 2 GiB."""
    x, sums = torch.ones(1 << 29, device="cuda"), torch.empty(1 << 16, device="cuda")
    reads = (x.sum, lambda: read_once[(len(sums),)](x, sums, len(x) // len(sums), num_warps=8))
    return x.nbytes / min(triton.testing.do_bench(read, return_mode="median") for read in reads) * 1e3


def run_language_model(processes, names, results):
    """All compile side by side, and then one at a time is loaded and timed. It fills `results` as it goes."""
    ours = [system for system in names if system in OURS]
    asked = {system: processes.ask(f"compile {system}", compile_ours, system) for system in ours}
    asked |= {system: processes.ask(system, prepare_theirs, system) for system in names if system in THEIRS}
    for system in ours:
        processes.ask(f"serve {system}", int)  # It starts meanwhile.
    for system, future in asked.items():
        results[system] = {"failed": repr(future.exception())} if future.exception() else future.result()
        if system in OURS:
            processes.end(f"compile {system}")
    for system in (system for system in asked if "failed" not in results[system]):
        found, process = results[system], f"serve {system}" if system in OURS else system
        batches = (1, 8) if system in ("cache_2048", "tensorrt") else (1,)
        if system in OURS:
            found["memory"] = processes.ask(process, load_ours, found.pop("folder"), batches).result()
            found["bandwidth"] = processes.ask(process, read_bandwidth).result()
        found["times"] = processes.ask(process, measure).result()
    processes.close()
