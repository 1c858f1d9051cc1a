"""What a language model's bundle holds beside its methods."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field

from kl_core import Bundle, BundleError

CONFIG_FILE = "llm/config.json"
TOKENIZER_FILE = "llm/tokenizer.json"
WEIGHTS_PREFIX = "model."
"""The compiled module has the user's model under this name."""

ZERO_PAGE = 0
"""This page of the cache is never written. Attention reads it in place of the positions past a row's end."""
SCRAP_PAGE = 1
"""Padding writes to this page, and no real token reads it."""
SPARE_PAGES = 2
MOST_LOGPROBS = 20

_VERSION = 2  # Version 1 ends with the field `special_tokens`.


@dataclass(frozen=True)
class Config:
    """The limits of a compiled language model, and the defaults from its generation config.

    - `needs_clearing`: whether a row has state that no mask hides, as a recurrent layer's is.
    - `stop_length`: the length of prompt plus answer at which an answer ends, if nothing gives `max_new_tokens`.
    - `temperature`: 0 unless the generation config samples.
    - `unapplied_filters`: the generation config's sampling settings that the compiled model does not apply. If there
      are any, sampling is refused.
    - `special_tokens`: the variables of `chat_template`, such as `bos_token`.
    - `page_size`: the tokens in one page of the cache. It is 0 in version 1, whose cache is part of the bundle.
    - `batch_sizes`, `chunk_sizes`: the numbers of rows that `decode` takes, and of tokens that `prefill` takes.
    - `pads_prompts`: whether a chunk may be filled up with tokens that do not count.
    """

    vocabulary: int
    max_batch: int
    max_length: int
    prefill_chunk: int
    needs_clearing: bool = False
    stop_tokens: list[int] = field(default_factory=list)
    max_new_tokens: int | None = None
    top_k: int = 0
    top_p: float = 1.0
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    stop_length: int | None = None
    temperature: float = 0.0
    unapplied_filters: list[str] = field(default_factory=list)
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    page_size: int = 0
    batch_sizes: list[int] = field(default_factory=list)
    chunk_sizes: list[int] = field(default_factory=list)
    pads_prompts: bool = False

    def to_bytes(self) -> bytes:
        return json.dumps({"version": _VERSION, **dataclasses.asdict(self)}, indent=1).encode()

    @staticmethod
    def of(bundle: Bundle) -> Config:
        name = bundle.manifest.name
        if CONFIG_FILE not in bundle.manifest.files:
            raise BundleError(
                f"{name!r} is not a language model.",
                "Give one that compile_causal_lm made, or `kernel-lens compile` from a checkpoint.",
            )
        fields = json.loads(bundle.file(CONFIG_FILE).read_bytes())
        if (version := fields.pop("version")) not in range(1, _VERSION + 1):
            raise BundleError(
                f"{name!r} is a language model of version {version}, and this kl-llm reads up to version {_VERSION}.",
                "Upgrade kl-llm, or compile the model again.",
            )
        return Config(**fields)
