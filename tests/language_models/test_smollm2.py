"""SmolLM2 with its real weights on the GPU: under heavy traffic, and quantised."""

import asyncio
import collections
import gc
import random

import pytest
import torch

import kernel_lens as kl
import kl_llm
from kernel_lens._llm.checkpoint import compile_checkpoint

transformers = pytest.importorskip("transformers")
psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.gpu

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("France", "the moon", "prime numbers", "bread", "whales", "chess", "rain", "Rome")
FORMS = ("Tell me about {}.", "Write a short poem on {}.", "Why do people like {0}? " * 9, "List three facts on {}.")
LONGEST = 24


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    except OSError as error:
        pytest.skip(f"needs {SMOLLM2}: {error}")


def used_memory():
    """The bytes that this process has on the host and on the GPU. In a container, only the whole GPU's are known."""
    gc.collect()
    pynvml = pytest.importorskip("pynvml")
    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    own = [
        one.usedGpuMemory
        for one in pynvml.nvmlDeviceGetComputeRunningProcesses(device)
        if one.pid == psutil.Process().pid
    ]
    return psutil.Process().memory_info().rss, own[0] if own else pynvml.nvmlDeviceGetMemoryInfo(device).used


def test_ten_thousand_mixed_requests_get_their_answers_in_steady_memory(tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).cuda()
    chats = [[{"role": "user", "content": form.format(topic)}] for topic in TOPICS for form in FORMS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    generated = model.generate(**batch.to("cuda"), max_new_tokens=LONGEST, do_sample=False, eos_token_id=-1)
    wanted = generated[:, -LONGEST:].tolist()
    path = kl.compile_causal_lm(model, tokenizer, max_batch=32, max_length=256, backends="onnx").model.path
    draw, outcomes = random.Random(0), collections.Counter()
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False

    async def ask(llm):
        at, count = draw.randrange(len(chats)), draw.randint(1, LONGEST)
        kind = draw.choices(("greedy", "drawn", "cancelled", "bad", "schema"), (70, 12, 10, 5, 3))[0]
        if kind == "drawn":  # These outgrow the cache, so other requests must give up their pages and be resumed.
            count *= 5
        options = {
            "drawn": {"temperature": 0.8, "presence_penalty": 0.5, "logprobs": 2},
            "schema": {"json_schema": schema},
        }
        if kind == "bad":
            with pytest.raises(kl.InputError):
                llm.stream(draw.choice([[], [1, 10**6], "word " * 300]), 4)
        else:
            ending = {} if kind == "schema" else {"max_new_tokens": count, "stop_tokens": []}
            with llm.updates(chats[at], **ending, **options.get(kind, {})) as stream:
                parts = [await anext(stream)] if kind == "cancelled" else [part async for part in stream]
            tokens = [token for part in parts for token in part.tokens]
            if kind == "schema":
                assert "".join(part.text for part in parts) in ('{"ok": true}', '{"ok": false}')
            else:
                assert kind == "drawn" or tokens == wanted[at][: len(tokens)]
                assert kind == "cancelled" or len(tokens) == count
        outcomes[kind] += 1

    async def serve(llm, count):
        async def client():
            for _ in range(count // 50):
                await ask(llm)

        await asyncio.gather(*(client() for _ in range(50)))

    with kl_llm.load(path, cache_tokens=640) as llm:
        asyncio.run(serve(llm, 2000))
        before = used_memory()
        asyncio.run(serve(llm, 8000))
        host, device = (after - first for after, first in zip(used_memory(), before, strict=True))
        print(outcomes, llm.statistics, host, device)
        assert outcomes.total() == 10_000 and llm.statistics.preemptions and llm.statistics.reused_tokens
    assert host < 16 << 20 and device <= 0


@pytest.mark.parametrize("scheme", ["float8", "int8", "int4"])
def test_a_quantised_model_answers_sensibly(scheme, tokenizer):
    pytest.importorskip("torchao")
    with compile_checkpoint(SMOLLM2, quantize=scheme, max_batch=1, max_length=128, backends="onnx") as llm:
        answer = llm.generate([{"role": "user", "content": "What is the capital of France?"}], 32)
    print(answer)
    assert "Paris" in answer
