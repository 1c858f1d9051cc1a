"""Generates tokens and text from a compiled language model, with no PyTorch."""

from kl_llm._config import CONFIG_FILE, SHORTEST_CHUNK, TOKENIZER_FILE, Config
from kl_llm._llm import LLM, load

__all__ = ["CONFIG_FILE", "LLM", "SHORTEST_CHUNK", "TOKENIZER_FILE", "Config", "load"]
