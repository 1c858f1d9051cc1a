"""Times Triton Inference Server's Python backend beside `run` and `generate`, and checks every answer.

It needs KL_TEST_SERVER, a folder that tests/server/setup_server.sh filled. It writes server.json and server.log.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import kl_llm
from kl_core import LoadedModel, find_gpu, open_bundle
from server import harness

FORMAT = "triton-server-python"
SIZES = {
    # BERT-base, and the Llama of 1B parameters.
    "real": {"layers": 12, "width": 768, "length": 128, "batch": 32, "prompts": 8, "prompt": 128, "new": 128},
    "small": {"layers": 2, "width": 256, "length": 128, "batch": 32, "prompts": 4, "prompt": 32, "new": 128},
    # For a trial on `reference`.
    "tiny": {"layers": 1, "width": 64, "length": 4, "batch": 2, "prompts": 2, "prompt": 4, "new": 3},
}
CLIENT_PROCESSES = 8


def export_encoder(options, repository):
    """Gives rows of ids, their float32 results, and a tolerance that allows for the rounding in eager."""
    import torch
    import transformers

    import kernel_lens as kl
    from comparing import TOLERANCES
    from support import device_of

    class Encoder(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.bert = transformers.BertModel(config, add_pooling_layer=False)

        def forward(self, ids):
            return self.bert(ids).last_hidden_state[:, 0].float()

    size, device = SIZES[options.size], device_of(options.backend)
    layers = {"num_hidden_layers": size["layers"], "num_attention_heads": size["width"] // 64}
    config = transformers.BertConfig(hidden_size=size["width"], intermediate_size=4 * size["width"], **layers)
    dtype = torch.float16 if options.size == "real" else torch.float32
    torch.manual_seed(0)
    module = Encoder(config).to(device, dtype).eval().requires_grad_(False)
    ids = torch.randint(config.vocab_size, (2 * size["batch"], size["length"]), device=device)
    shapes = ({0: torch.export.Dim("rows", max=size["batch"])},)
    example = ids[: size["batch"]].clone()
    with kl.compile(
        module, example, name="encoder", backends=options.backend, dynamic_shapes=shapes, optimize=True
    ) as compiled:
        compiled.export(repository, FORMAT, max_batch_size=size["batch"])
    eager, exact = module(ids), module.float()(ids)
    rounding = ((eager - exact).abs().amax(1) / exact.abs().amax(1)).max().item()
    return ids.cpu().numpy(), exact.cpu().numpy(), TOLERANCES[dtype] + 2 * rounding


def export_chat(options, repository):
    """Gives prompts, and the tokens of `transformers` for them. In bfloat16, rounding decides too many for that."""
    import torch

    import kernel_lens as kl
    from corpus import language_models, models
    from support import device_of

    size, device = SIZES[options.size], device_of(options.backend)
    is_real = options.size == "real"
    module = models._llama_1b(plain=True) if is_real else language_models.llama().to(device).eval()
    limits = {"max_batch": size["prompts"], "max_length": size["prompt"] + size["new"]}
    with kl.compile_causal_lm(module, name="chat", backends=options.backend, **limits) as llm:
        llm.export(repository, FORMAT)
    prompts = language_models.prompts(*[size["prompt"]] * size["prompts"])
    if is_real:
        return prompts, None
    ids = torch.tensor(prompts, device=device)
    tokens = module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=size["new"], do_sample=False)
    return prompts, tokens[:, size["prompt"] :].tolist()


def rate(call, seconds):
    """The calls a second, after two that capture."""
    call(), call()
    begun, count = time.perf_counter(), 0
    while not count or time.perf_counter() < begun + seconds:
        call()
        count += 1
    return count / (time.perf_counter() - begun)


def call_encoder(address, rows, expected, tolerance, start, seconds):
    """A thread for each row sends it again and again. Gives the answers a second."""

    def client(at):
        inputs, answers = harness.tensors({"ids": rows[at : at + 1]}), []
        with harness.connect(address) as connection:
            time.sleep(max(start - time.time(), 0))
            while not answers or time.time() < start + seconds:
                answers.append(connection.infer("encoder_python", inputs).as_numpy("output")[0])
        return np.array(answers), time.time()

    with ThreadPoolExecutor(len(rows)) as pool:
        results = list(pool.map(client, range(len(rows))))
    for (answers, _), row in zip(results, expected, strict=True):
        np.testing.assert_allclose(answers, np.broadcast_to(row, answers.shape), 0, tolerance * np.abs(row).max())
    return sum(len(answers) for answers, _ in results) / (max(end for _, end in results) - start)


def time_encoder(server, pool, options, rows, expected, tolerance):
    """Rows a second. `run` takes and gives NumPy arrays, as the server does."""
    batch, seconds, found = SIZES[options.size]["batch"], options.seconds, {}
    with LoadedModel(open_bundle(server.repository / "encoder_python/1/bundle")) as model:
        for count in (batch, 1):
            found[f"run, batches of {count}"] = count * rate(lambda count=count: model.run((rows[:count],)), seconds)

    def clients(count):
        start, shares = time.time() + 0.3, np.array_split(np.arange(count), min(count, CLIENT_PROCESSES))
        arguments = [(server.address, rows[share], expected[share], tolerance, start, seconds) for share in shares]
        return sum(pool.map(call_encoder, *zip(*arguments, strict=True)))

    clients(len(rows))  # The clients start, and the model captures the sizes of its batches.
    found["server, 1 client"] = clients(1)
    before = server.counts("encoder_python")
    speed = clients(len(rows))
    answered, executions = np.subtract(server.counts("encoder_python"), before)
    return found | {f"server, {len(rows)} clients, batches of {answered / executions:.1f}": speed}


def time_chat(server, options, prompts, eager):
    """New tokens a second, with the prompts' time included."""
    new, seconds, found = SIZES[options.size]["new"], options.seconds, {}
    with kl_llm.load(server.repository / "chat_python/1/bundle") as llm:
        found["generate, 1 prompt"] = new * rate(lambda: llm.generate(prompts[0], new, stop_tokens=[]), seconds)
        speed = len(prompts) * new * rate(lambda: llm.generate(prompts, new, stop_tokens=[]), seconds)
        found[f"generate, {len(prompts)} prompts"] = speed
        alone = [llm.generate(prompt, new, stop_tokens=[]) for prompt in prompts]
    assert eager in (None, alone), "The bundle's tokens are not those of transformers."

    def ask(at, *, stream, must_match=True):
        request = {"input_ids": prompts[at], "max_new_tokens": new, "stop_tokens": np.array([], np.int64)}
        responses = server.stream("chat_python", request | {"stream": stream})
        tokens = [token for response in responses for token in response["output_ids"].tolist()]
        assert tokens == alone[at] if must_match else len(tokens) == new, "The server's tokens are not the bundle's."

    def keep_asking(at):
        return rate(lambda: ask(at % len(prompts), stream=False, must_match=eager is not None), seconds)

    for label, stream in (("whole answers", False), ("streamed", True)):
        found[f"server, 1 client, {label}"] = new * rate(lambda stream=stream: ask(0, stream=stream), seconds)
    with ThreadPoolExecutor(count := 2 * len(prompts)) as threads:
        found[f"server, {count} clients, whole answers"] = new * sum(threads.map(keep_asking, range(count)))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="real")
    parser.add_argument("--backend", default="onnx")
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    parser.add_argument("--out", type=Path, default=Path("."))
    options = parser.parse_args()
    if reason := harness.why_not_installed():
        parser.error(f"It {reason}.")
    options.out.mkdir(parents=True, exist_ok=True)
    log, spawn = options.out / "server.log", multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, harness.Server(Path(folder, "models"), log) as server:
        with ProcessPoolExecutor(2, spawn) as pool:
            exports = [pool.submit(export, options, server.repository) for export in (export_encoder, export_chat)]
            encoder, chat = (export.result() for export in exports)
        server.load("encoder_python", "chat_python")
        with ProcessPoolExecutor(CLIENT_PROCESSES, spawn) as pool:
            results = {"encoder, rows/s": time_encoder(server, pool, options, *encoder)}
        results["chat, tokens/s"] = time_chat(server, options, *chat)
    device = gpu.name if (gpu := find_gpu()) else "the CPU"
    print(f"The {options.size} models on {options.backend} and {device}. Every check passed.")
    for title, figures in results.items():
        print(title, *(f"  {label:<44}{speed:>12,.1f}" for label, speed in figures.items()), sep="\n")
    # Among them would be that a model is not replayed.
    print("The runner's warnings:", [line for line in log.read_text().splitlines() if "[kernel-lens]" in line])
    described = {"size": options.size, "backend": options.backend, "device": device}
    (options.out / "server.json").write_text(json.dumps(described | results, indent=1))


if __name__ == "__main__":
    main()
