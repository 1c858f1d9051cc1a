"""The stages of a method that reads values on the host. Each is a graph, and a read lies between two."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class HostRead:
    """A number that the code at `origin` reads, and `what` it is. Later stages have it as the size `symbol`."""

    symbol: str
    origin: str
    what: str


@dataclass(frozen=True)
class Stage:
    """A graph's place in its method. It runs after the stage whose `number` it `follows`, if its domain allows.

    With `reads`, its first result has their values as int32, and the others are for later stages. Without, it is the
    last, and returns a tuple whose first item is what the method returns.

    A stage that follows another takes the method's inputs, and then more that go by their labels: an earlier
    stage's result, or for a read's symbol an array of the shape (value, 0).
    """

    number: int
    follows: int | None
    reads: tuple[HostRead, ...] = ()

    def __post_init__(self) -> None:
        if self.follows is not None and not 0 <= self.follows < self.number:
            raise ValueError(f"stage {self.number} cannot follow stage {self.follows}")
