"""Extracts from a `transformers` tokenizer what a serving host needs, which has only the package `tokenizers`."""

from __future__ import annotations

from typing import Any

from kl_core import UsageError

_FEWEST_TOKENS = 2  # Beside its special tokens, an empty tokenizer may have the mark of a word's start.


def serialise(tokenizer: Any) -> bytes:
    """A tokenizer as the JSON that the package `tokenizers` reads."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not hasattr(backend, "to_str"):
        raise UsageError(
            f"Expected a tokenizer that is built on the package tokenizers, got a {type(tokenizer).__name__}.",
            "Load it with AutoTokenizer, or leave it out and give token ids.",
        )
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < _FEWEST_TOKENS:
        raise UsageError(
            "The tokenizer has no vocabulary. transformers gives such a one for a folder that lacks tokenizer.json.",
            "Save the model's tokenizer into that folder, with tokenizer.save_pretrained.",
        )
    return str(backend.to_str()).encode()  # type: ignore[union-attr]


def chat_template(tokenizer: Any) -> str | None:
    """The tokenizer's template for a plain chat, without the byte order mark that `transformers` leaves in it."""
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    return None if template is None else str(template).removeprefix("\N{BYTE ORDER MARK}")


def chat_settings(tokenizer: Any) -> dict[str, Any]:
    """The fields of `kl_llm.Config` that come from the tokenizer."""
    return {
        "chat_template": chat_template(tokenizer),
        "special_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    }
