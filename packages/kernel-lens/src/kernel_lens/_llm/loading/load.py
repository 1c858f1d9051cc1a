"""Loads a checkpoint's model, generation config and tokenizer, or says which file is at fault."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig

from kernel_lens._llm.architecture import is_text_encoder
from kernel_lens._llm.loading.files import find_file, loading, read_json
from kernel_lens._llm.loading.weights import add_adapter, load_model
from kl_core import UsageError, logger

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


def load_checkpoint(source: str, *, liger: bool, dtype: str | None) -> tuple[Any, Any]:
    """The model and the tokenizer in a folder or on the Hub. The tokenizer is None if it has no files.

    An adapter is put on its base model. If the adapter has no generation config or tokenizer, the base model's is used.
    """
    if Path(source).is_file():
        raise UsageError(f"{source} is a file.", "Name the checkpoint's folder, which has its config.json.")
    adapter_config = find_file(source, "adapter_config.json")
    base = source if adapter_config is None else _base_of(source, adapter_config)
    config = _load_config(base)
    generation_config = _load_generation_config((source, base))
    tokenizer = _load_tokenizer((source, base), config)
    if liger:
        _apply_liger(config.model_type)
    model = load_model(base, config, dtype=dtype or "auto", generation_config=generation_config)
    if adapter_config is not None:
        model = add_adapter(model, source)
    return model, tokenizer


def _base_of(source: str, adapter_config: Path) -> str:
    base = read_json(adapter_config).get("base_model_name_or_path")
    remedy = "Set base_model_name_or_path in adapter_config.json to the base model's folder, or its name on the Hub."
    if not base or not isinstance(base, str):
        raise UsageError(f"{source} is an adapter that names no base model.", remedy)
    try:
        find_file(base, "config.json")
    except UsageError as error:
        raise UsageError(f"{source} is an adapter, and its base model is missing. {error.cause}", remedy) from error
    return base


def _load_config(source: str) -> Any:
    if find_file(source, "config.json") is None:
        raise UsageError(
            f"{source} cannot be loaded: it has no config.json.",
            "Name the folder that save_pretrained wrote, or a model on the Hugging Face Hub that is within reach.",
        )
    with loading(source, "config.json"):
        kind = PreTrainedConfig.get_config_dict(source)[0].get("model_type")
        if kind not in transformers.CONFIG_MAPPING and importlib.util.find_spec("fla") is not None:
            importlib.import_module("fla")  # It registers its own models.
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if not _is_causal(config):
        classes = ", ".join(config.architectures or [config.model_type])
        raise UsageError(
            f"{source} is a {classes}, and not a causal language model.",
            "Write a function that loads it and returns (model, example_inputs), and compile that: kernel-lens compile "
            "file.py:function. In Python, call kernel_lens.compile(model, example_inputs).",
        )
    return config


def _is_causal(config: Any) -> bool:
    """Whether the config is that of a decoder which generates text.

    `AutoModelForCausalLM` would also take an encoder, half of an encoder-decoder, or a classifier less its head.
    """
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or is_text_encoder(config):
        return False
    with_heads = [name for name in config.architectures or () if "For" in name and hasattr(transformers, name)]
    return all(getattr(transformers, name).can_generate() for name in with_heads)


def _load_generation_config(sources: Sequence[str]) -> GenerationConfig | None:
    """The first generation config in `sources`. `from_pretrained` would silently skip one that it cannot parse."""
    for source in sources:
        if (file := find_file(source, "generation_config.json")) is None:
            continue
        settings = read_json(file)
        try:
            return GenerationConfig.from_dict(settings)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{file} has a setting that is not valid: {error}", f"Correct {file.name}.") from error
    return None


def _load_tokenizer(sources: Sequence[str], config: Any) -> Any:
    for source in sources:
        if any(find_file(source, name) for name in _TOKENIZER_FILES):
            with loading(source, "tokenizer"):
                return AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)
    logger.warning("%s has no tokenizer, so the compiled model will take token ids only.", sources[0])
    return None


def _apply_liger(model_type: str) -> None:
    try:
        from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN
    except ImportError as error:
        raise UsageError(f"--liger needs the package {error.name}.", "pip install liger-kernel") from None
    if model_type not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise UsageError(f"Liger Kernel has no patches for models of the type {model_type!r}.", "Leave --liger out.")
    MODEL_TYPE_TO_APPLY_LIGER_FN[model_type]()
