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
    """A graph's place in its method. The graph runs after the stage numbered `follows`, if the sizes are in its domain.

    If the stage has `reads`, its first result holds their values as int32, and its other results are for later stages.
    A stage without `reads` is the last. It returns a tuple whose first item is what the method returns.

    A stage that follows another takes the method's inputs, and then more inputs, which are found by their labels. Each
    is either an earlier stage's result, or an empty array of the shape (value, 0) that carries the value of a read.
    """

    number: int
    follows: int | None
    reads: tuple[HostRead, ...] = ()

    def __post_init__(self) -> None:
        if self.follows is not None and not 0 <= self.follows < self.number:
            raise ValueError(f"stage {self.number} cannot follow stage {self.follows}")
