"""`compile_causal_lm`, the entry point for language models."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from kernel_lens._backends import options_by_backend
from kernel_lens._compile import compile_program
from kernel_lens._llm.extra import require_extra
from kl_core import Bundle, TraceError, UsageError

if TYPE_CHECKING:
    from kl_llm import LLM

_LEAST_LENGTH = 4
_MOST_ROWS = 1024


def compile_causal_lm(
    model: Any,
    tokenizer: Any = None,
    name: str = "chat",
    max_batch: int = 32,
    max_length: int | None = None,
    backends: str | Sequence[str] | None = None,
    *,
    prefill_chunk: int = 512,
    arch: str | Sequence[str] | None = None,
    validate: bool = True,
    plugin_api: Literal["auto", "v2", "v3"] = "auto",
    verbose: bool | None = None,
    optimize: bool | Literal["auto"] = "auto",
    replacements: Mapping[Any, Callable[..., Any]] | None = None,
    backend_options: Mapping[str, Mapping[str, object]] | None = None,
) -> LLM:
    """Compile a causal language model of `transformers` with a cache and a sampler, and keep it under `name`.

    With a `tokenizer`, the compiled model takes text and chats as well as token ids.

    `max_batch` is the most requests that share a decoding step. `max_length` is the most tokens in a prompt and its
    answer together. It defaults to 4096, or less if the model has fewer positions or changes its rotary frequencies
    earlier. A prompt is read `prefill_chunk` tokens at a time. The other arguments are as in `compile`.
    """
    limits = {"max_batch": (max_batch, 1), "prefill_chunk": (prefill_chunk, _LEAST_LENGTH)}
    if max_length is not None:
        limits["max_length"] = (max_length, _LEAST_LENGTH)
    for label, (value, least) in limits.items():
        if type(value) is not int or value < least:
            raise UsageError(f"{label}={value!r:.60} is not valid.", f"Give a whole number from {least}.")
    if max_batch > _MOST_ROWS:
        raise UsageError(f"max_batch={max_batch} is over the limit.", f"Give at most {_MOST_ROWS}. More requests wait.")
    options = options_by_backend(backend_options, plugin_api)
    require_extra("kl_llm", "transformers")
    from kernel_lens._llm.compiled import CompiledLLM
    from kernel_lens._llm.program import make_program

    program = make_program(model, tokenizer, max_batch, max_length, prefill_chunk)
    compile = functools.partial(
        compile_program,
        arch=arch,
        validate=validate,
        verbose=verbose,
        optimize=optimize,
        replacements=replacements,
        backend_options=options,
        host_reads=False,  # The scheduler runs ahead of the GPU.
    )
    compiled = compile(program.decoder, program.methods, name, backends, attachments=program.files)
    _require_full_batch(compiled.bundle, max_batch)
    return CompiledLLM(compiled, model, tokenizer, compile)


def _require_full_batch(bundle: Bundle, max_batch: int) -> None:
    """Refuse a model that has no graph for `max_batch` rows. The scheduler can pad a smaller batch to a larger one."""
    signatures = [graph.signature for graph in bundle.manifest.portable_graphs if graph.method == "decode"]
    if all(one.domain.violation(one.example | {"batch": max_batch}) for one in signatures):
        raise TraceError(
            f"The model's code cannot be traced for a batch of {max_batch} requests.", "Lower max_batch (--max-batch)."
        )
