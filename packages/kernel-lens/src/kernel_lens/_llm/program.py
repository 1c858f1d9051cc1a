"""Turns a `transformers` model into what `compile` takes: a module, its methods and the bundle's own files."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from kernel_lens._llm.architecture import Architecture
from kernel_lens._llm.decoder import PAGE_SIZE, Decoder
from kernel_lens._llm.generation import read_settings
from kernel_lens._llm.positions import default_length
from kernel_lens._llm.probe import Probe
from kernel_lens._llm.tokenizer import chat_settings, serialise
from kl_core import Method, UsageError, logger
from kl_llm import CONFIG_FILE, MOST_LOGPROBS, SCRAP_PAGE, SPARE_PAGES, TOKENIZER_FILE, Config

_TYPICAL_POSITION = 1024
# The shortest chunk of a prefill. It is shorter for a model that cannot take padding, because decoding steps must
# read the tokens that fill no chunk, one at a time.
_SHORTEST_PADDED_CHUNK, _SHORTEST_EXACT_CHUNK = 16, 4
# The cache may hold up to this many times `max_batch * max_length` tokens. The extra room serves prefix caching.
_SPARE_CACHE = 16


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
    logger.info("Checking that the model gives the same logits with a paged cache of %d tokens", max_length)
    probe = Probe(model, architecture, max_length, batches=max_batch > 1)
    reader = probe.reader()
    prefill_chunk = min(prefill_chunk, max_length)
    pads_prompts = not (reader.layout.recurrent or reader.right_aligned)
    shortest = _SHORTEST_PADDED_CHUNK if pads_prompts else _SHORTEST_EXACT_CHUNK
    config = Config(
        vocabulary=probe.vocabulary,
        max_batch=max_batch,
        max_length=max_length,
        prefill_chunk=prefill_chunk,
        needs_clearing=bool(reader.layout.recurrent),
        stop_tokens=settings.stop_tokens,
        max_new_tokens=settings.max_new_tokens,
        stop_length=settings.max_length,
        temperature=settings.default_temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        repetition_penalty=settings.repetition_penalty,
        unapplied_filters=settings.unapplied_filters,
        page_size=PAGE_SIZE,
        batch_sizes=_sizes(1, max_batch, stride=16),
        chunk_sizes=_sizes(shortest, prefill_chunk, stride=128) if reader.reads_chunks else [],
        pads_prompts=pads_prompts,
        **({} if tokenizer is None else chat_settings(tokenizer)),
    )
    with probe.running(f"{max_batch} rows"):
        decoder = Decoder(model, reader, max_batch)
        methods = _Examples(decoder, config, probe.logits_dtype).methods()
    return DecoderProgram(decoder, config, methods, files | {CONFIG_FILE: config.to_bytes()})


def typical_position(max_length: int) -> int:
    """The position of a step's example, at which kernels are tuned."""
    return min(max_length // 2, _TYPICAL_POSITION)


def _sizes(least: int, most: int, stride: int) -> list[int]:
    """Sizes that double up to `stride`, and then grow by that or by a quarter: 1, 2, 4, 8, 16, 32, 48, 64, 80 for 16.

    They are few, so that each can be captured before the first request.
    """
    sizes = []
    size = least
    while size < most:
        sizes.append(size)
        size += max(min(size, stride), (1 << size.bit_length()) // 8)
    return [*sizes, most]


def _first_axis(name: str, sizes: list[int]) -> dict[int, Any] | None:
    """The entry of `dynamic_shapes` for a tensor whose first axis takes only these sizes."""
    if len(sizes) < 2:
        return None
    dim: Any = torch.export.Dim(name, min=sizes[0], max=sizes[-1])
    dim.listed = sizes
    return {0: dim}


class _Examples:
    """Makes the example of each method. A step has one row, so that it gets the matrix-vector kernels."""

    def __init__(self, decoder: Decoder, config: Config, logits_dtype: torch.dtype) -> None:
        self._config = config
        self._logits_dtype = logits_dtype
        self._device = decoder.reader.architecture.device
        self._noise = torch.Generator(self._device).manual_seed(0)
        self._position = typical_position(config.max_length)
        self._rows = _first_axis("batch", config.batch_sizes)
        in_a_row = math.ceil(config.max_length / PAGE_SIZE)
        used = math.ceil(max(self._position + 1, config.prefill_chunk) / PAGE_SIZE)
        self._pools = [pool.normal_(generator=self._noise) for pool in decoder.new_pools(used)]
        numbers = torch.arange(in_a_row, dtype=torch.int32, device=self._device)[None]
        self._pages = torch.where(numbers < used, SPARE_PAGES + numbers, SCRAP_PAGE)
        # With fewer than 2**31 elements in a pool, kernels count in 32 bits.
        most = (2**31 - 1) // max((pool.shape[1] for pool in self._pools), default=1) // PAGE_SIZE - SPARE_PAGES
        if most < in_a_row:
            raise UsageError(
                f"max_length={config.max_length} is more than a cache can hold.", f"Give at most {most * PAGE_SIZE}."
            )
        most = min(most, _SPARE_CACHE * config.max_batch * in_a_row)
        slots = torch.export.Dim("slots", min=(SPARE_PAGES + 1) * PAGE_SIZE, max=(SPARE_PAGES + most) * PAGE_SIZE)
        self._slots = [{0: slots}] * len(self._pools)
        has_check = self._device.type == "cuda"  # Only the check reads the example's values.
        if has_check and self._pools and config.chunk_sizes:
            self.write_past(decoder)

    def write_past(self, decoder: Decoder) -> None:
        """Let the model itself write the keys and values that the step's example attends to.

        With random keys, a trained model is so sensitive to rounding that the check would reject a right bundle.
        """
        chunk = self._config.prefill_chunk
        for start in range(0, self._position, chunk):
            count = self._vector(min(chunk, self._position - start))
            decoder.prefill(self._tokens(start), self._vector(start), count, self._pages, self._pools)
        for state in decoder.recurrent.buffers():
            state.zero_()

    def methods(self) -> dict[str, Method]:
        config = self._config
        token = self._vector(config.vocabulary // 2)
        step = (token, self._vector(self._position), self._pages, self._pools)
        methods = {"decode": Method(step, dynamic_shapes=(*[self._rows] * 3, self._slots))}
        if config.chunk_sizes:
            chunk = (self._tokens(0), self._vector(0), self._vector(config.prefill_chunk), self._pages, self._pools)
            length = _first_axis("length", config.chunk_sizes)
            methods["prefill"] = Method(chunk, dynamic_shapes=(length, None, None, None, self._slots))
        if config.needs_clearing:
            methods["move"] = Method((self._vector(config.max_batch), self._vector(0)))
        return methods | {
            name: Method(inputs, dynamic_shapes=(self._rows,) * len(inputs))
            for name, inputs in self._choosing().items()
        }

    def _choosing(self) -> dict[str, tuple[torch.Tensor, ...]]:
        """The example inputs of the methods that sample or rank tokens, by method."""
        config = self._config
        logits = torch.randn(1, config.vocabulary, generator=self._noise, device=self._device)
        logits[0, :MOST_LOGPROBS] = 8 + torch.arange(min(MOST_LOGPROBS, config.vocabulary)) / 8  # These have no ties.
        logits = logits.to(self._logits_dtype)
        token = self._vector(config.vocabulary // 2)
        positions = self._vector(self._position)
        forced = self._vector(-1)  # No token is forced.
        seeds = self._vector(0)
        sampling = self._vector([0.7, 50, 0.9])  # The temperature, top-k and top-p.
        sampled = (logits, token, positions, forced, seeds, sampling)
        places = torch.arange(config.max_length, dtype=torch.int32, device=self._device)[None]
        history = torch.where(places < self._position, places * 3 % config.vocabulary, -1)
        allowed = torch.full((1, math.ceil(config.vocabulary / 32)), -2, dtype=torch.int32, device=self._device)
        adjustments = self._vector([1.1, 0.1, 0.1, 0.05])  # The repetition, presence and frequency penalty, and min-p.
        prompt_lengths = self._vector(1).int()
        adjusted = (adjustments, history, prompt_lengths, allowed)
        return {
            "sample": sampled,
            "sample_unfiltered": sampled,
            "sample_adjusted": sampled + adjusted,
            "rank": (logits, token),
        }

    def _tokens(self, start: int) -> torch.Tensor:
        """A chunk of a made-up prompt, from the position `start` on."""
        positions = torch.arange(start, start + self._config.prefill_chunk, device=self._device)
        return (positions + 1) * 7919 % self._config.vocabulary

    def _vector(self, item: Any) -> torch.Tensor:
        return torch.tensor([item], device=self._device)
