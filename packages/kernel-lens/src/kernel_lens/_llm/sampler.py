"""Chooses each row's next token on the GPU, with no sort. Many programs share a row of logits.

A logit's bits give a key in the order of the numbers. Top-k and top-p each keep the keys from some floor up: the
highest floor above which there are k tokens, or p of the probability. Each round of a search tallies the 16 floors that
its next four bits allow. Tallies are integers, so the order of the programs does not change them. The draw is the
largest sum of a scaled logit and Gumbel noise, which depends on the row's seed, the position and the token alone.
Min-p needs no search: it keeps the scaled logits that are within log(min_p) of the largest.
"""

# The backend `reference` runs a stored model from this source, and refuses one whose kernels have changed here.
# Triton reads the annotations of a kernel, and knows only its own.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

_BLOCK = 1024
_OPTIONS = {"enable_fp_fusion": True}  # New releases of Triton warn about a launch that leaves it to the default.
_DIGIT_BITS = tl.constexpr(4)
_DIGITS = tl.constexpr(16)
_UNIT = tl.constexpr(2.0**32)  # What the likeliest token, or any one in a count, adds to a tally.
_INF = tl.constexpr(float("inf"))
_SETTINGS = tl.constexpr(3)  # A row's temperature, top-k and top-p.
_ADJUSTMENTS = tl.constexpr(4)  # A row's repetition, presence and frequency penalties, and its min-p.


@triton.jit
def _load_part(logits, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """This program's tokens, their logits in float32, and their keys."""
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + tl.program_id(1) * VOCABULARY + tokens, mask=tokens < VOCABULARY, other=0.0)
    if values.dtype.primitive_bitwidth == 16:
        bits = values.to(tl.int16, bitcast=True).to(tl.int64)
    else:
        bits = values.to(tl.int32, bitcast=True).to(tl.int64)
    keys = tl.where(bits < 0, -1 - bits, bits + (1 << (values.dtype.primitive_bitwidth - 1)))
    inside = tokens < VOCABULARY
    return tokens, tl.where(inside, values.to(tl.float32), -_INF), tl.where(inside, keys, -1)


@triton.jit
def _load_parts(values, other, PARTS: tl.constexpr):
    """What each program of this row has stored."""
    parts = tl.arange(0, triton.next_power_of_2(PARTS))
    return tl.load(values + tl.program_id(1) * PARTS + parts, mask=parts < PARTS, other=other)


@triton.jit
def _floor(tallies, sampling, search, rounds_done, ROUNDS: tl.constexpr):
    """What the rounds so far say of the floor of top-k (search 0) or top-p (search 1). Untallied, it is 0."""
    tallies += (tl.program_id(1) * 2 + search) * ROUNDS * _DIGITS
    rounds = tl.arange(0, ROUNDS)
    places = rounds[:, None] * _DIGITS + tl.arange(0, _DIGITS)[None, :]
    found = tl.load(tallies + places, mask=rounds[:, None] < rounds_done, other=0)
    whole = tl.load(tallies, mask=rounds_done > 0, other=0)
    wanted = tl.load(sampling + 1 + search).to(tl.float64) * tl.where(search == 0, _UNIT, whole.to(tl.float64))
    enough = (found.to(tl.float64) >= wanted) & (found > 0)
    digits = tl.maximum(tl.sum(enough.to(tl.int64), 1) - 1, 0)
    return tl.sum(digits << ((ROUNDS - 1 - rounds) * _DIGIT_BITS).to(tl.int64))


@triton.jit
def sample_peaks(
    logits, peaks, tallies, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, ROUNDS: tl.constexpr
):
    """Finds each part's largest logit, and clears the row's tallies."""
    _, values, _ = _load_part(logits, VOCABULARY, BLOCK)
    tl.store(peaks + tl.program_id(1) * PARTS + tl.program_id(0), tl.max(values))
    if tl.program_id(0) == 0:
        tl.store(tallies + tl.program_id(1) * 2 * ROUNDS * _DIGITS + tl.arange(0, 2 * ROUNDS * _DIGITS), 0)


@triton.jit(do_not_specialize=["search", "turn"])
def sample_tally(
    logits,
    peaks,
    tallies,
    sampling,
    search,
    turn,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    ROUNDS: tl.constexpr,
):
    """One round of a search. It does nothing if the settings do not ask for that search."""
    temperature, limit = tl.load(sampling), tl.load(sampling + 1 + search)
    if (temperature > 0) & (limit > 0) & ((search == 0) | (limit < 1)):
        _, values, keys = _load_part(logits, VOCABULARY, BLOCK)
        weights = tl.full((BLOCK,), 1.0, tl.float32)
        if search == 1:
            weights = tl.exp((values - tl.max(_load_parts(peaks, -_INF, PARTS))) / temperature)
            weights = tl.where(keys >= _floor(tallies, sampling, search - 1, search * ROUNDS, ROUNDS), weights, 0.0)
        above = keys - _floor(tallies, sampling, search, turn, ROUNDS)
        reach = tl.minimum(tl.maximum(above >> ((ROUNDS - 1 - turn) * _DIGIT_BITS).to(tl.int64), -1), _DIGITS)
        digits = tl.arange(0, _DIGITS)
        sums = tl.sum(tl.where(reach.to(tl.int32)[None, :] >= digits[:, None], weights[None, :], 0.0), 1)
        place = ((tl.program_id(1) * 2 + search) * ROUNDS + turn) * _DIGITS
        tl.atomic_add(tallies + place + digits, (sums * _UNIT).to(tl.int64), mask=sums > 0, sem="relaxed")


@triton.jit
def sample_draw(
    logits,
    peaks,
    tallies,
    sampling,
    seeds,
    positions,
    scores,
    winners,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    ROUNDS: tl.constexpr,
):
    """Finds each part's best token. A logit that is NaN or infinite scores infinity."""
    row, temperature = tl.program_id(1), tl.load(sampling)
    tokens, values, keys = _load_part(logits, VOCABULARY, BLOCK)
    score = values
    if temperature > 0:
        zero = tl.zeros((), tl.int32)
        floor = tl.maximum(
            _floor(tallies, sampling, zero, zero + ROUNDS, ROUNDS),
            _floor(tallies, sampling, zero + 1, zero + ROUNDS, ROUNDS),
        )
        blank = tl.zeros((BLOCK,), tl.uint32)
        position = blank + tl.load(positions + row).to(tl.uint32)
        random, _, _, _ = tl.philox(tl.load(seeds + row), tokens.to(tl.uint32), position, blank, blank)
        # The winners come from uniform numbers near 0, where float32 is finest.
        uniform = tl.minimum((random.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        noise = -tl.log(-libdevice.log1p(-uniform))
        scaled = (values - tl.max(_load_parts(peaks, -_INF, PARTS))) / temperature
        score = tl.where((keys >= floor) & (scaled > -_INF), scaled + noise, -_INF)
    score = tl.where(values < _INF, score, _INF)
    best = tl.max(score)
    tl.store(scores + row * PARTS + tl.program_id(0), best)
    tl.store(winners + row * PARTS + tl.program_id(0), tl.min(tl.where(score == best, tokens, VOCABULARY)))


@triton.jit
def sample_advance(
    scores,
    winners,
    tokens,
    positions,
    forced,
    chosen,
    LAST: tl.constexpr,
    VOCABULARY: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Picks among the parts, and leaves the next step's token and position."""
    row, score = tl.program_id(1), _load_parts(scores, -_INF, PARTS)
    best = tl.max(score)
    token = tl.min(tl.where(score == best, _load_parts(winners, VOCABULARY, PARTS), VOCABULARY))
    token = tl.where(tl.abs(best) < _INF, token, -1).to(tl.int64)
    given, position = tl.load(forced + row), tl.load(positions + row)
    token = tl.where(given >= 0, given, token)
    tl.debug_barrier()  # Every thread has read the row before one overwrites it.
    tl.store(chosen + row, token)
    tl.store(tokens + row, tl.maximum(token, 0))
    tl.store(positions + row, tl.minimum(position + 1, LAST))
    tl.store(forced + row, -1)


@triton.jit(do_not_specialize=["search", "turn"])
def sample_tally_rows(
    logits,
    peaks,
    tallies,
    sampling,
    search,
    turn,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    ROUNDS: tl.constexpr,
):
    """`sample_tally`, where each row has its own settings."""
    own = sampling + tl.program_id(1) * _SETTINGS
    sample_tally(logits, peaks, tallies, own, search, turn, VOCABULARY, BLOCK, PARTS, ROUNDS)


@triton.jit
def sample_draw_rows(
    logits,
    peaks,
    tallies,
    sampling,
    seeds,
    positions,
    scores,
    winners,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    ROUNDS: tl.constexpr,
):
    """`sample_draw`, where each row has its own settings."""
    own = sampling + tl.program_id(1) * _SETTINGS
    sample_draw(logits, peaks, tallies, own, seeds, positions, scores, winners, VOCABULARY, BLOCK, PARTS, ROUNDS)


@triton.jit
def sample_min_p(
    logits, peaks, sampling, adjustments, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr
):
    """Sets the logit to -inf for each token that is less than min-p times as likely as the likeliest."""
    row = tl.program_id(1)
    min_p = tl.load(adjustments + row * _ADJUSTMENTS + 3)
    if min_p > 0:
        tokens, values, _ = _load_part(logits, VOCABULARY, BLOCK)
        lowest = tl.max(_load_parts(peaks, -_INF, PARTS)) + tl.load(sampling + row * _SETTINGS) * tl.log(min_p)
        tl.store(logits + row * VOCABULARY + tokens, -_INF, mask=(tokens < VOCABULARY) & (values < lowest))


@triton.jit
def sample_count(history, prompt_lengths, counts, LENGTH: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """Adds 2 to a token's count for each time that the answer has it, and sets its lowest bit if the row has it."""
    row = tl.program_id(1)
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(history + row * LENGTH + places, mask=places < LENGTH, other=-1)
    is_token = (tokens >= 0) & (tokens < VOCABULARY)
    is_answered = is_token & (places >= tl.load(prompt_lengths + row))
    tl.atomic_or(counts + row * VOCABULARY + tokens, 1, mask=is_token, sem="relaxed")
    tl.atomic_add(counts + row * VOCABULARY + tokens, 2, mask=is_answered, sem="relaxed")


@triton.jit
def sample_adjust(logits, counts, adjustments, allowed, scores, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """Applies the penalties, and gives -inf to each token that is not allowed. A NaN stays, so that it is noticed."""
    row = tl.program_id(1)
    tokens, values, _ = _load_part(logits, VOCABULARY, BLOCK)
    inside = tokens < VOCABULARY
    count = tl.load(counts + row * VOCABULARY + tokens, mask=inside, other=0)
    own = adjustments + row * _ADJUSTMENTS
    repetition, presence, frequency = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    values = tl.where(count > 0, tl.where(values < 0, values * repetition, values / repetition), values)
    values = tl.where(count > 1, values - presence - frequency * (count >> 1).to(tl.float32), values)
    word = tl.load(allowed + row * ((VOCABULARY + 31) // 32) + (tokens >> 5), mask=inside, other=0)
    is_allowed = ((word >> (tokens & 31)) & 1) != 0
    tl.store(scores + row * VOCABULARY + tokens, tl.where(is_allowed | (values != values), values, -_INF), mask=inside)


def adjust(
    logits: torch.Tensor,
    adjustments: torch.Tensor,
    history: torch.Tensor,
    prompt_lengths: torch.Tensor,
    allowed: torch.Tensor,
) -> torch.Tensor:
    """The logits in float32, after each row's penalties and its grammar.

    A row of `history` has its prompt, its answer so far, and then -1. One of `allowed` has a bit for each token.
    """
    logits = logits.contiguous()
    rows, vocabulary = logits.shape
    length = history.shape[1]
    counts = logits.new_zeros((rows, vocabulary), dtype=torch.int32)
    scores = logits.new_empty((rows, vocabulary), dtype=torch.float32)
    sizes = {"VOCABULARY": vocabulary, "BLOCK": _BLOCK, **_OPTIONS}
    sample_count[triton.cdiv(length, _BLOCK), rows](history, prompt_lengths, counts, length, **sizes)
    sample_adjust[triton.cdiv(vocabulary, _BLOCK), rows](logits, counts, adjustments, allowed, scores, **sizes)
    return scores


def choose(
    logits: torch.Tensor,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    forced: torch.Tensor,
    seeds: torch.Tensor,
    sampling: torch.Tensor,
    last_position: int,
    adjustments: torch.Tensor | None = None,
    *,
    filters: bool = True,
) -> torch.Tensor:
    """Each row's next token, or -1 if its logits are not finite. A `forced` token other than -1 is taken as it is.

    A row of `sampling` has the temperature (0 is greedy), top-k (0 is off) and top-p. With `adjustments`, min-p is
    applied too, which overwrites the logits. The call updates `tokens`, `positions` and `forced` in place for the next
    step, and keeps them in range however many steps follow. Without `filters`, top-k and top-p are ignored, which
    saves most of the launches.
    """
    logits = logits.contiguous()
    rows, vocabulary = logits.shape
    parts = triton.cdiv(vocabulary, _BLOCK)
    rounds = 8 * logits.element_size() // _DIGIT_BITS.value
    sizes = {"VOCABULARY": vocabulary, "BLOCK": _BLOCK, "PARTS": parts, "ROUNDS": rounds, "num_warps": 8, **_OPTIONS}
    peaks = logits.new_empty((rows, parts), dtype=torch.float32)
    scores = logits.new_empty((rows, parts), dtype=torch.float32)
    winners = logits.new_empty((rows, parts), dtype=torch.int32)
    tallies = logits.new_empty((rows, 2, rounds, _DIGITS.value), dtype=torch.int64)
    chosen = torch.empty_like(tokens)
    sample_peaks[parts, rows](logits, peaks, tallies, **sizes)
    for search in range(2 if filters else 0):  # Top-k, and then top-p.
        for turn in range(rounds):
            sample_tally_rows[parts, rows](logits, peaks, tallies, sampling, search, turn, **sizes)
    if adjustments is not None:  # Min-p comes after top-p, whose tallies must still count the tokens that min-p drops.
        sample_min_p[parts, rows](logits, peaks, sampling, adjustments, vocabulary, _BLOCK, parts, **_OPTIONS)
    sample_draw_rows[parts, rows](logits, peaks, tallies, sampling, seeds, positions, scores, winners, **sizes)
    sample_advance[1, rows](
        scores, winners, tokens, positions, forced, chosen, last_position, vocabulary, parts, **_OPTIONS
    )
    return chosen
