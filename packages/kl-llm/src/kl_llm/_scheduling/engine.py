"""What the scheduler asks of a compiled model, whichever way its bundle keeps the cache."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kl_core import Bound, LoadedModel, RunError
from kl_llm._config import Config
from kl_llm._scheduling.device import Device
from kl_llm._scheduling.pages import Pages
from kl_llm._scheduling.request import Array, Request


class Choices(NamedTuple):
    """The token that a step has chosen for each row. A token is -1 if its logits were not finite.

    `ranks` is empty unless a request wants log probabilities. Then it has three arrays, each indexed by row: the chosen
    token's log probability, the log probabilities of the likeliest tokens, and the ids of those tokens.
    """

    tokens: list[int]
    ranks: list[Array]


class Engine(abc.ABC):
    """Queues a model's work on a device. Only the scheduler's thread calls it.

    A request goes through `begin`, any number of `read`s, `join`, its steps and `leave`. Only one is ever between
    `begin` and `join`. A step is `decode` and then `choose`, and leaves the next step's tokens and positions on the
    device. So the host writes those only when the rows have changed.

    Attributes:
        rows: The request in each row of a step. None stands for a row that is not in use.
        is_seated: Whether the device already has the next step's inputs for these `rows`. It turns False when a request
            joins or leaves. The host must then know each row's last token before `decode`, which writes the inputs.
        interleaves: Whether steps may run between the chunks of a prompt.
    """

    pages: Pages
    interleaves = True

    def __init__(self, model: LoadedModel, backend: str | None, config: Config, device: Device) -> None:
        self.config = config
        self.device = device
        self.rows: list[Request | None] = []
        self.is_seated = False
        self._model = model
        self._backend = backend
        self._arrays: dict[str, Any] = {}
        self._bound: dict[tuple[str, int], Bound] = {}
        self._unchecked: list[Bound] = []  # The calls since the last step's tokens were sent.
        for name in ("tokens", "positions", "forced", "seeds", "chosen"):
            self._arrays[name] = device.zeros((config.max_batch,), "int64")

    def has_room_for(self, request: Request) -> bool:
        """Whether the request can share the steps of those in `rows`."""
        return sum(row is not None for row in self.rows) < self.config.max_batch

    @abc.abstractmethod
    def begin(self, request: Request) -> None:
        """Prepare for the prefill of a request's prompt."""

    @abc.abstractmethod
    def read(self, request: Request, most: int) -> int:
        """Prefill one chunk of up to `most` tokens from the request's position on, and return its length.

        0 means that prefill is over. Decoding steps then read what is left of the prompt, one token at a time.
        """

    @abc.abstractmethod
    def join(self, request: Request) -> None:
        """Give the request a row."""

    @abc.abstractmethod
    def leave(self, request: Request) -> None:
        """Free the request's row."""

    @abc.abstractmethod
    def decode(self) -> None:
        """Queue one forward pass of the model, on each row's current token."""

    @abc.abstractmethod
    def choose(self) -> Callable[[], Choices]:
        """Queue the sampling of each row's next token.

        Returns a function that waits for those tokens. It raises if one of the model's run-time checks has failed.
        """

    def logits(self) -> Array:
        """The logits of the last `decode`, by row. It waits for them."""
        return self.device.read(self.device.first_rows(self._arrays["logits"], len(self.rows)))

    def warm_up(self) -> None:  # noqa: B027
        """Do the one-time work of every call that requests can cause."""

    def reset(self) -> None:
        """Wait for all queued work, and forget its failed checks. The caller has freed all rows first.

        This raises if the device itself has had a fault, since no later step can succeed then.
        """
        self.device.read(self._arrays["chosen"])
        self._unchecked.clear()
        for bound in self._bound.values():
            with contextlib.suppress(RunError):
                bound.check()

    @abc.abstractmethod
    def _arguments(self, method: str, size: int) -> tuple[tuple[Any, ...], list[Any] | None]:
        """The inputs and the outputs of a method, for this many rows or tokens."""

    def _call(self, method: str, size: int = 1) -> None:
        if (method, size) not in self._bound:
            inputs, outputs = self._arguments(method, size)
            options = {"outputs": outputs, "method": method, "stream": self.device.stream}
            self._bound[method, size] = self._model.bind(inputs, self._backend, **options)  # type: ignore[arg-type]
        bound = self._bound[method, size]
        self._unchecked.append(bound)
        bound()

    def _first_rows(self, names: str, count: int) -> list[Any]:
        """The first `count` rows of some arrays. `names` is separated by spaces, as in "tokens positions"."""
        return [self.device.first_rows(self._arrays[name], count) for name in names.split()]

    def _write(self, name: str, values: Any, dtype: Any = np.int64) -> None:
        self.device.write(self._arrays[name], np.ascontiguousarray(values, dtype))

    def _write_tokens(self, rows: Sequence[Request | None]) -> None:
        """Write what the device cannot know of the next step's tokens.

        A row whose next token is known already, since it is part of the prompt, has that token forced on it.
        """
        forced = [_token_at(row, 1) for row in rows]
        if not self.is_seated or max(forced) >= 0:
            self._write("forced", forced)
        if not self.is_seated:
            self._write("tokens", [max(_token_at(row, 0), 0) for row in rows])
            self._write("positions", [0 if row is None else row.position for row in rows])
            self._write("seeds", [0 if row is None else row.seed for row in rows])

    def _send(self, names: str) -> Callable[[], Choices]:
        """Queue a copy of these arrays to the host, and return a function that waits for it. The tokens come first."""
        fetch = self.device.send(self._first_rows(names, len(self.rows)))
        calls = self._unchecked
        self._unchecked = []

        def receive() -> Choices:
            tokens, *ranks = fetch()
            for call in calls:
                if call.has_failed:
                    call.check()
            return Choices(tokens.tolist(), ranks)

        return receive


def _token_at(request: Request | None, ahead: int) -> int:
    """The token `ahead` of a request's position, or -1 if it is not known yet."""
    if request is None or request.position + ahead >= len(request.tokens):
        return -1
    return request.tokens[request.position + ahead]
