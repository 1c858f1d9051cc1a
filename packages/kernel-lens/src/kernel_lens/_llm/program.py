"""Turns a `transformers` model into what `compile` takes: a module, its methods and the bundle's own files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from kernel_lens._llm.architecture import Architecture
from kernel_lens._llm.decoder import Decoder
from kernel_lens._llm.generation import read_settings
from kernel_lens._llm.positions import default_length
from kernel_lens._llm.probe import Probe
from kernel_lens._llm.tokenizer import chat_settings, serialise
from kl_core import Method, UsageError, logger
from kl_llm import CONFIG_FILE, SHORTEST_CHUNK, TOKENIZER_FILE, Config

_TYPICAL_POSITION = 1024


@dataclass(frozen=True)
class DecoderProgram:
    """What `compile` is given for a language model, and the files that its bundle gets besides."""

    decoder: Decoder
    config: Config
    methods: dict[str, Method]
    files: dict[str, bytes]


def make_program(
    model: Any, tokenizer: Any, max_batch: int, max_length: int | None, prefill_chunk: int
) -> DecoderProgram:
    """Check a language model, and wrap it in the methods that `kl_llm` calls."""
    architecture = Architecture(model)
    if model.training:
        raise UsageError("The model is in training mode.", "Call eval() on it.")
    settings = read_settings(architecture.generation_config)
    if settings.unapplied_filters and settings.default_temperature:
        logger.warning(
            "The model's generation config samples with %s, which a compiled model does not apply. It will generate "
            "only with temperature=0.",
            ", ".join(settings.unapplied_filters),
        )
    if max_length is None:
        max_length = default_length(architecture.text_config)
    files = {} if tokenizer is None else {TOKENIZER_FILE: serialise(tokenizer)}
    logger.info("Comparing the model's cache with a fixed one of %d tokens", max_length)
    probe = Probe(model, architecture, max_batch, max_length)
    decoder = probe.decoder(settings.repetition_penalty, settings.min_p)
    config = Config(
        vocabulary=probe.vocabulary,
        max_batch=max_batch,
        max_length=max_length,
        prefill_chunk=min(prefill_chunk, max_length),
        needs_clearing=bool(decoder.unmasked_state()),
        stop_tokens=settings.stop_tokens,
        max_new_tokens=settings.max_new_tokens,
        stop_length=settings.max_length,
        temperature=settings.default_temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        unapplied_filters=settings.unapplied_filters,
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
    token = config.vocabulary // 2
    position = typical_position(config.max_length)
    # The example has one row, so that a step gets the matrix-vector kernels. Its next token is forced, since in a
    # near tie the bundle and eager may choose different ones.
    forced = one(token)
    seeds = one(0)
    greedy = torch.tensor([0.0, 0.0, 1.0], device=device)  # The temperature, top-k and top-p.
    step = one(token), one(position), forced, seeds, greedy
    methods = {
        "decode": Method(step, dynamic_shapes=(rows, rows, rows, rows, None) if rows else None),
        "prefill": Method((chunk, one(0), one(0)), dynamic_shapes=({0: length}, None, None)),
    }
    if config.needs_clearing:
        methods["clear"] = Method((one(0),))
    return methods
