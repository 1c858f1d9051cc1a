"""A Hugging Face Llama with Liger Kernel's patches, compiled for any batch and sequence. It needs a GPU.

pip install transformers liger-kernel
"""

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

import kernel_lens as kl

VOCABULARY = 4096


class Logits(torch.nn.Module):
    def __init__(self, llama):
        super().__init__()
        self.llama = llama

    def forward(self, input_ids):
        return self.llama(input_ids, use_cache=False).logits


def build(device="cuda", dtype=torch.float16):
    """A small model with random weights."""
    apply_liger_kernel_to_llama()
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=4, **sizes))
    return Logits(llama).to(device, dtype).eval().requires_grad_(False)


def tokens(batch, seq, device="cuda"):
    return torch.randint(VOCABULARY, (batch, seq), device=device)


def main():
    model = build()
    axes = {0: torch.export.Dim("batch", min=1, max=8), 1: torch.export.Dim("seq", min=2, max=512)}
    compiled = kl.compile(model, tokens(2, 80), "liger_llama", ["onnx"], dynamic_shapes=(axes,))
    for shape in [(2, 80), (3, 203), (1, 16), (8, 512)]:
        ids = tokens(*shape)
        ours, theirs = compiled(ids), model(ids)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=4e-3 * theirs.abs().max().item())
        print(f"{shape}: the logits are within {(ours - theirs).abs().max():.1e} of eager's")


if __name__ == "__main__":
    main()
