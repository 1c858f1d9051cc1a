"""A chat model with Liger Kernel's patches, from its name to a streamed answer. It needs a GPU.

pip install '.[ort,llm]' liger-kernel
"""

import tempfile

from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernel_lens as kl
import kl_llm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main():
    apply_liger_kernel_to_llama()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME).cuda(), AutoTokenizer.from_pretrained(NAME)
    with tempfile.TemporaryDirectory() as folder:
        kl.compile_causal_lm(model, tokenizer, "smollm2", max_length=1024, backends="onnx").export(folder)

        # A host that serves the export needs neither PyTorch nor transformers.
        with kl_llm.load(folder) as llm:
            for piece in llm.stream([{"role": "user", "content": "What is the capital of France?"}], 64):
                print(piece, end="", flush=True)
            print()
            print(*llm.generate(["Once upon a time", "def fibonacci(n):"], 32, temperature=0.7, seed=1), sep="\n")


if __name__ == "__main__":
    main()
