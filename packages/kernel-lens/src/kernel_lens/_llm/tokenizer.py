"""Takes from a `transformers` tokenizer what a host needs that has only the package `tokenizers`."""

from __future__ import annotations

from typing import Any

from kl_core import UsageError


def serialise(tokenizer: Any) -> bytes:
    """A tokenizer as the JSON that the package `tokenizers` reads."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not hasattr(backend, "to_str"):
        raise UsageError(
            f"Expected a tokenizer that is built on the package tokenizers, got a {type(tokenizer).__name__}.",
            "Load it with AutoTokenizer, or leave it out and give token ids.",
        )
    return str(backend.to_str()).encode()  # type: ignore[union-attr]


def chat_settings(tokenizer: Any) -> dict[str, Any]:
    """The fields of `kl_llm.Config` that it gives."""
    template = tokenizer.chat_template
    return {
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    }
