"""Times vLLM on a model with random weights, in an interpreter that has it: python vllm_worker.py FOLDER CACHE_BYTES

FOLDER has the model's config. Each line of stdin is a JSON load, as in serving.py, and is answered with its seconds.
"""

import json
import os
import socket
import sys
import tempfile
import time
import uuid

# One process on one GPU needs no network. vLLM's engine imports this file again, so this reaches it too.
os.environ.update(dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"))
os.environ.update(dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"))
os.environ.update(dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "NCCL_IB_DISABLE"), "1"))
os.environ.update(NCCL_RAS_ENABLE="0", VLLM_WORKER_MULTIPROC_METHOD="spawn")

import vllm
from vllm.utils import network_utils


def port_on_loopback(*_, **__):
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


network_utils._get_open_port = port_on_loopback
network_utils.get_distributed_init_method = lambda *_: f"file://{tempfile.gettempdir()}/{uuid.uuid4().hex}"


def main(folder, cache_bytes):
    limits = {"max_model_len": 2048, "max_num_seqs": 64, "kv_cache_memory_bytes": int(cache_bytes)}
    llm = vllm.LLM(
        folder,
        dtype="bfloat16",
        attention_backend="FLASH_ATTN",
        load_format="dummy",
        skip_tokenizer_init=True,
        gpu_memory_utilization=0.05,
        **limits,
    )
    for line in sys.stdin:
        load = json.loads(line)
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in load]
        options = [
            vllm.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, detokenize=False) for _, count in load
        ]
        begun = time.perf_counter()
        answers = llm.generate(prompts, options, use_tqdm=False)
        seconds = time.perf_counter() - begun
        assert [len(answer.outputs[0].token_ids) for answer in answers] == [count for _, count in load]
        print("seconds", seconds, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
