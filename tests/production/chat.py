"""A language model from end to end, for the session `wheels`.

chat.py compile FOLDER    compiles a tiny one, checks its answer against `transformers`, and exports it
chat.py serve FOLDER      does what a host with no PyTorch can: it answers, or with no GPU refuses to
"""

import importlib.util
import sys
from pathlib import Path

import kl_core
import kl_llm

MESSAGES, IDS, NEW_TOKENS = [{"role": "user", "content": "w7 w9 w4"}], [1, 7, 9, 4, 2], 3


def compile_and_export(folder):
    import tokenizers
    import torch
    import transformers

    import kernel_lens as kl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(50)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "w1 {{ messages[0].content }} w2"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.2, eos_token_id=None, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    wanted = " " + tokenizer.decode(model.generate(torch.tensor([IDS]), max_new_tokens=NEW_TOKENS)[0, len(IDS) :])
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    options = {"max_batch": 1, "max_length": 16, "backends": ["onnx", "reference"], "optimize": False}
    kl.compile_causal_lm(model, tokenizer, **options).export(folder / "bundle")
    (folder / "answer.txt").write_text(wanted)
    check_answer(folder, "reference")


def check_answer(folder, backend):
    with kl_llm.load(folder / "bundle", backend) as llm:
        answer = "".join(llm.stream(MESSAGES, NEW_TOKENS))
    assert answer == (folder / "answer.txt").read_text(), answer
    print("answered", repr(answer), "on", backend)


def serve(folder):
    assert not list(filter(importlib.util.find_spec, ["torch", "triton", "transformers", "kernel_lens"]))
    try:  # Only the chat template and the tokenizer can count these.
        kl_llm.load(folder / "bundle").generate(MESSAGES, 16)
    except kl_core.InputError as error:
        assert f"its {len(IDS)} tokens" in error.cause, error
    else:
        sys.exit("It took more tokens than fit.")
    try:
        check_answer(folder, "onnx")
    except kl_core.BackendError as error:
        if kl_core.find_gpu() is not None:
            raise
        print("refused:", error)


if __name__ == "__main__":
    {"compile": compile_and_export, "serve": serve}[sys.argv[1]](Path(sys.argv[2]))
