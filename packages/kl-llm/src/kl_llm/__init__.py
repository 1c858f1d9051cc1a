"""Generates tokens and text from a compiled language model, with no PyTorch."""

from kl_llm._config import CONFIG_FILE, SHORTEST_CHUNK, TOKENIZER_FILE, Config
from kl_llm._llm import GENAI, LLM, load

__all__ = ["CONFIG_FILE", "GENAI", "LLM", "SHORTEST_CHUNK", "TOKENIZER_FILE", "Config", "load"]
