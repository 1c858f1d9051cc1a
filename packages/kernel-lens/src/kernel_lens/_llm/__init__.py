"""Compiles the causal language models of `transformers`. What needs the extra `llm` is imported on first use."""

from kernel_lens._llm.compile import compile_causal_lm

__all__ = ["compile_causal_lm"]
