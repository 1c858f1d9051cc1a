"""Turns a `transformers` model into what `compile` takes: a module, its methods and the bundle's own files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from kernel_lens._llm import generation
from kernel_lens._llm.architecture import Architecture
from kernel_lens._llm.decoder import Decoder
from kernel_lens._llm.probe import Probe
from kernel_lens._llm.tokenizer import chat_settings, serialise
from kl_core import FREE_MEMORY, Method, UsageError, is_out_of_memory, logger
from kl_llm import CONFIG_FILE, SHORTEST_CHUNK, TOKENIZER_FILE, Config

_TYPICAL_POSITION = 1024


@dataclass(frozen=True)
class DecoderProgram:
    """What `compile` is given for a language model, and the files that its bundle gets besides."""

    decoder: Decoder
    config: Config
    methods: dict[str, Method]
    files: dict[str, bytes]


def make_program(model: Any, tokenizer: Any, max_batch: int, max_length: int, prefill_chunk: int) -> DecoderProgram:
    """Check a language model, and wrap it in the methods that `kl_llm` calls."""
    architecture = Architecture(model)
    if model.training:
        raise UsageError("The model is in training mode.", "Call eval() on it.")
    settings = architecture.generation_config
    generation.require_supported(settings)
    files = {} if tokenizer is None else {TOKENIZER_FILE: serialise(tokenizer)}
    logger.info("Comparing the model's cache with a fixed one")
    probe = Probe(model, architecture)
    probe.require_same_logits()
    try:
        decoder = probe.decoder(max_batch, max_length, generation.repetition_penalty(settings))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(
            f"A cache of {max_batch} rows of {max_length} tokens does not fit in memory.",
            f"Lower max_batch or max_length. {FREE_MEMORY}",
        ) from None
    config = Config(
        vocabulary=probe.vocabulary,
        max_batch=max_batch,
        max_length=max_length,
        prefill_chunk=min(prefill_chunk, max_length),
        needs_clearing=bool(decoder.unmasked_state()),
        **generation.defaults(settings),
        **({} if tokenizer is None else chat_settings(tokenizer)),
    )
    return DecoderProgram(
        decoder, config, _methods(config, architecture.device), files | {CONFIG_FILE: config.to_bytes()}
    )


def typical_position(max_length: int) -> int:
    """The position of a step's example, at which kernels are tuned."""
    return min(max_length // 2, _TYPICAL_POSITION)


def _methods(config: Config, device: torch.device) -> dict[str, Method]:
    def one(value: int) -> torch.Tensor:
        return torch.tensor([value], device=device)

    length = torch.export.Dim("length", min=SHORTEST_CHUNK, max=config.prefill_chunk)
    chunk = torch.arange(1, config.prefill_chunk + 1, device=device) * 7919 % config.vocabulary
    rows = {0: torch.export.Dim("batch", min=1, max=config.max_batch)} if config.max_batch > 1 else None
    token, position = config.vocabulary // 2, typical_position(config.max_length)
    # One row gets the matrix-vector kernels. Its next token is forced, since a near tie may fall either way.
    step = one(token), one(position), one(token), one(0), torch.tensor([0.0, 0.0, 1.0], device=device)
    methods = {
        "decode": Method(step, dynamic_shapes=(rows, rows, rows, rows, None) if rows else None),
        "prefill": Method((chunk, one(0), one(0)), dynamic_shapes=({0: length}, None, None)),
    }
    if config.needs_clearing:
        methods["clear"] = Method((one(0),))
    return methods
