"""Loads and compiles a checkpoint in the format of the Hugging Face Hub."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernel_lens._llm.compile import compile_causal_lm
from kernel_lens._llm.extra import require_extra
from kl_core import UsageError, logger

if TYPE_CHECKING:
    from kl_llm import LLM

_DTYPES = ("float32", "float16", "bfloat16")


def names_checkpoint(source: str) -> bool:
    """Whether it is a folder or `owner/name`, and not a factory."""
    return bool(source) and (Path(source).is_dir() or ("/" in source and ":" not in source and source[-3:] != ".py"))


def compile_checkpoint(source: str, *, liger: bool = False, dtype: str | None = None, **options: Any) -> LLM:
    """Load a language model from a folder or from the Hub, and compile it.

    `options` are those of `compile_causal_lm`. Code that comes with the checkpoint is never run.
    """
    if dtype not in (None, *_DTYPES):
        raise UsageError(f"--dtype {dtype} is unknown.", f"Use one of {', '.join(_DTYPES)}.")
    require_extra("kl_llm", "transformers")
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    try:
        if liger:
            _apply_liger(AutoConfig.from_pretrained(source, trust_remote_code=False).model_type)
        model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=dtype or "auto", trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(
            f"{source} cannot be loaded: {error}",
            "Name a causal language model with its tokenizer, as a folder or as owner/name.",
        ) from error
    if torch.cuda.is_available():
        model = model.cuda()
    logger.info("Compiling %s in %s", type(model).__name__, str(model.dtype).removeprefix("torch."))
    name = options.pop("name", Path(source).resolve().name)
    return compile_causal_lm(model, tokenizer, name, **options)


def _apply_liger(model_type: str) -> None:
    try:
        from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN
    except ImportError as error:
        raise UsageError(f"--liger needs the package {error.name}.", "pip install liger-kernel") from None
    if model_type not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise UsageError(f"Liger Kernel has no patches for models of the type {model_type!r}.", "Leave --liger out.")
    MODEL_TYPE_TO_APPLY_LIGER_FN[model_type]()
