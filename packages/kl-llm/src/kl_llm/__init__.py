"""Generates tokens and text from a compiled language model, and serves it over HTTP, with no PyTorch."""

from kl_llm._answers import Answer
from kl_llm._command import serve_command
from kl_llm._config import (
    CONFIG_FILE,
    MOST_LOGPROBS,
    SCRAP_PAGE,
    SPARE_PAGES,
    TOKENIZER_FILE,
    ZERO_PAGE,
    Config,
)
from kl_llm._llm import GENAI, LLM, load
from kl_llm._options import Options
from kl_llm._scheduling.request import Logprob
from kl_llm._scheduling.scheduler import Statistics
from kl_llm._stream import Stream
from kl_llm._tools import ToolCall

__all__ = [
    "CONFIG_FILE",
    "GENAI",
    "LLM",
    "MOST_LOGPROBS",
    "SCRAP_PAGE",
    "SPARE_PAGES",
    "TOKENIZER_FILE",
    "ZERO_PAGE",
    "Answer",
    "Config",
    "Logprob",
    "Options",
    "Statistics",
    "Stream",
    "ToolCall",
    "load",
    "serve_command",
]
