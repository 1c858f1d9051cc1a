"""How the server is to schedule a model's requests."""

from __future__ import annotations

import os
from dataclasses import dataclass

from kl_core._errors import UsageError

_MOST = 2**31 - 1


@dataclass(frozen=True)
class ServerOptions:
    """The keyword arguments of `export` for a server. docs/triton-server.md has their meanings."""

    max_batch_size: int = 0
    max_queue_delay_us: int = 0
    check_rows: bool | str = True
    max_sequences: int | None = None
    max_idle_s: int = 60
    served_from: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        _require_count("max_batch_size", self.max_batch_size, 0)
        _require_count("max_queue_delay_us", self.max_queue_delay_us, 0)
        _require_count("max_idle_s", self.max_idle_s, 1)
        if self.max_sequences is not None:
            _require_count("max_sequences", self.max_sequences, 0)
        if not isinstance(self.check_rows, (bool, str)):
            raise UsageError(f"check_rows={self.check_rows!r:.40} is not valid.", "Give True, False or a backend.")
        if self.max_queue_delay_us and not self.max_batch_size:
            raise UsageError("max_queue_delay_us is how long a batch may wait.", "Give max_batch_size too.")
        is_path = isinstance(self.served_from, (str, os.PathLike))
        if self.served_from is not None and not (is_path and os.path.isabs(self.served_from)):
            raise UsageError(
                f"served_from={self.served_from!r:.80} is not an absolute path.",
                'Give the path at which the server sees the repository, such as "/models".',
            )


def _require_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or not least <= value <= _MOST:
        raise UsageError(f"{name}={value!r:.40} is not valid.", f"Give a whole number from {least} to {_MOST}.")
