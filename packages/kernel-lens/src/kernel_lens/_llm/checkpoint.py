"""Compiles a checkpoint in the format of the Hugging Face Hub."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernel_lens._llm.compile import compile_causal_lm
from kernel_lens._llm.extra import require_extra
from kernel_lens._llm.quantise import quantise, require_scheme
from kl_core import UsageError, logger

if TYPE_CHECKING:
    from kl_llm import LLM

_DTYPES = ("float32", "float16", "bfloat16")


def names_checkpoint(source: str) -> bool:
    """Whether `source` is a folder or a name on the Hub.

    It is not if it names a factory, as `model.py:build` does, or a Python module whose function was left out.
    """
    if not source:
        return False
    if Path(source).is_dir():
        return True
    if ":" in source or source.endswith(".py") or Path(f"{source}.py").is_file():
        return False
    return not source.isidentifier() or importlib.util.find_spec(source) is None


def compile_checkpoint(
    source: str, *, liger: bool = False, dtype: str | None = None, quantize: str | None = None, **options: Any
) -> LLM:
    """Load a language model from a folder or from the Hub, and compile it.

    `options` are those of `compile_causal_lm`. Code that comes with the checkpoint is never run.
    """
    if dtype not in (None, *_DTYPES):
        raise UsageError(f"--dtype {dtype} is unknown.", f"Use one of {', '.join(_DTYPES)}.")
    if quantize is not None:
        require_scheme(quantize)
    require_extra("kl_llm", "transformers")
    import torch

    from kernel_lens._llm.loading.load import load_checkpoint

    model, tokenizer = load_checkpoint(source, liger=liger, dtype=dtype)
    if torch.cuda.is_available():
        model = model.cuda()
    if quantize is not None:
        quantise(model, quantize)
    logger.info("Compiling %s in %s", type(model).__name__, str(model.dtype).removeprefix("torch."))
    name = options.pop("name", Path(source).resolve().name)
    return compile_causal_lm(model, tokenizer, name, **options)
