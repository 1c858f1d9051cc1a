"""What a language model's bundle holds beside its methods."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field

from kl_core import Bundle, BundleError

CONFIG_FILE, TOKENIZER_FILE = "llm/config.json", "llm/tokenizer.json"
SHORTEST_CHUNK = 2
"""Models take another path for a single token, so `prefill` is never given one."""

_VERSION = 1


@dataclass(frozen=True)
class Config:
    """The limits of a compiled language model, and the defaults from its generation config.

    With `needs_clearing`, a row has state that no mask hides, and the method `clear` resets it.
    `special_tokens` are the variables of `chat_template`, such as `bos_token`.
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

    def to_bytes(self) -> bytes:
        return json.dumps({"version": _VERSION, **dataclasses.asdict(self)}, indent=1).encode()

    @staticmethod
    def of(bundle: Bundle) -> Config:
        name = bundle.manifest.name
        if CONFIG_FILE not in bundle.manifest.files:
            raise BundleError(f"{name!r} is not a language model.", "Compile it with compile_causal_lm.")
        fields = json.loads(bundle.file(CONFIG_FILE).read_bytes())
        if (version := fields.pop("version")) != _VERSION:
            raise BundleError(
                f"{name!r} is a language model of version {version}, and this kl-llm reads version {_VERSION}.",
                "Upgrade kl-llm, or compile the model again.",
            )
        return Config(**fields)
