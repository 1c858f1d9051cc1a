"""One answer that is being made, as the scheduler and its reader share it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from kl_llm._options import Adjustments, Draw

Array = np.ndarray[Any, Any]


class Logprob(NamedTuple):
    """A token with the logarithm of its probability, and those of the likeliest tokens in its place.

    They are the model's own: no temperature, penalty or schema changes them.
    """

    token: int
    logprob: float
    top: dict[int, float]


class Grammar(Protocol):
    """Says which tokens may come next. Its methods raise a `KernelLensError` if it cannot."""

    def allow(self, masks: Array, row: int) -> None:
        """Set one bit in `masks[row]` for each token that may come next."""

    def take(self, token: int) -> bool:
        """Go past a token, and return whether the answer is complete."""


@dataclass(eq=False)
class Request:
    """A prompt, and the tokens that have followed it so far.

    Only the scheduler's thread changes it, except that a reader sets `is_cancelled`. It appends to `logprobs` before
    `tokens`, and sets `outcome` last. So a reader that looks at them in the opposite order needs no lock.

    Attributes:
        tokens: The prompt, and then the answer.
        budget: The most tokens of the answer.
        top_logprobs: How many of the likeliest tokens each `Logprob` has. With None, there are no `logprobs`.
        is_watched: Whether `notify` is called for each token, and not only at the end.
        outcome: Why the answer has ended, or the error that ended it.
        reused: How many tokens of the prompt were in the cache already.
        logits: The model's logits for the request's last token, if `wants_logits` is set.
        position: How many of its tokens the device has been told to read. Steps that are still queued count.
        pages: The pages of the cache that hold those tokens, in order.
        digests: For each full page of `tokens` so far, a digest of all tokens up to its end.
    """

    tokens: list[int]
    budget: int
    seed: int = 0
    sampling: Draw = Draw()
    adjustments: Adjustments = Adjustments()
    stop_tokens: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    top_logprobs: int | None = None
    wants_logits: bool = False
    is_watched: bool = False
    notify: Callable[[], None] = lambda: None

    is_cancelled: bool = False
    outcome: Literal["stop", "length"] | Exception | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    reused: int | None = None
    logits: Array | None = None

    position: int = 0
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.full_length = self.prompt_length + self.budget
        # An adjusted request has a grammar, a penalty or `min_p`. Each draw waits until the host has the tokens so far.
        self.is_adjusted = self.grammar is not None or self.adjustments != Adjustments()
        if not self.budget:
            self.outcome = "length"

    @property
    def is_over(self) -> bool:
        """Whether nobody waits for more tokens."""
        return self.is_cancelled or self.outcome is not None

    def add(self, token: int) -> None:
        """Append the next token of the answer."""
        self.tokens.append(token)
        if token in self.stop_tokens or (self.grammar is not None and self.grammar.take(token)):
            self.end("stop")
        elif len(self.tokens) == self.full_length:
            self.end("length")
        elif self.is_watched:
            self.notify()

    def end(self, outcome: Literal["stop", "length"] | Exception) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self.notify()
