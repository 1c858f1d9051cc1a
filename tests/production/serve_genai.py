"""Generates with onnxruntime-genai: serve_genai.py FOLDER cpu|cuda TURNS

TURNS is JSON: for each conversation, a list of prompts, in ids or as chat messages. Each is answered in up to 6 tokens.
It prints the answers likewise, and the logits of their first tokens. On the GPU, kernel-lens cannot be imported.
"""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
NEW_TOKENS = 6


def open_model(folder, device):
    if device == "cuda":
        sys.modules.update(dict.fromkeys(["torch", "triton", "transformers", "kernel_lens", "kl_core"]))
        import onnxruntime

        onnxruntime.preload_dlls()  # The CUDA libraries that pip installed are on no search path.
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    if device == "cuda":
        return genai, genai.Model(config)
    if Path(folder, "kernels").exists():  # The plugin's launches go to Triton's interpreter.
        from kernel_lens._reference.driver import attach_driver
        from kl_core import Bundle

        attach_driver(next(Path(folder).glob("onnx/*.so")), Bundle.open(Path(folder)))
    config.clear_providers()
    return genai, genai.Model(config)


def answer(generator, ids, logits):
    generator.append_tokens(ids)
    logits.append(generator.get_logits().ravel().tolist())
    start = len(generator.get_sequence(0))
    for _ in range(NEW_TOKENS):
        if not generator.is_done():
            generator.generate_next_token()
    if not generator.is_done():
        generator.get_logits()  # Otherwise the model would never read the last token of an answer that is cut short.
    return generator.get_sequence(0)[start:].tolist()


def converse(genai, model, prompts, logits):
    generator = genai.Generator(model, genai.GeneratorParams(model))
    for prompt in prompts:
        if isinstance(prompt[0], int):
            yield answer(generator, prompt, logits)
        else:
            tokenizer = genai.Tokenizer(model)
            text = tokenizer.apply_chat_template(json.dumps(prompt), add_generation_prompt=True)
            yield tokenizer.decode(answer(generator, tokenizer.encode(text), logits))


if __name__ == "__main__":
    opened, logits = open_model(*sys.argv[1:3]), []
    answers = [list(converse(*opened, prompts, logits)) for prompts in json.loads(sys.argv[3])]
    print(json.dumps([answers, logits]))
