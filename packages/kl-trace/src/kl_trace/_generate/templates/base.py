"""What the loops of every kind of generated kernel have in common."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kl_trace._generate.index import Var
from kl_trace._generate.rewrite import find
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.values import Load, Sources, TemplateResult, TensorBuffer, Value
from kl_trace._generate.writer import Writer
from kl_trace._sizes.symbols import Size

Point = Mapping[str, int]
"""A value for each dynamic size, by its symbol's name."""


@dataclass(frozen=True)
class TileConfig:
    """How a template divides its work.

    Attributes:
        blocks: The sizes of a tile. Each template says what they count.
        stages: How many steps of a loop have their loads under way at once.
        tma: Whether blocks are moved by the tensor memory accelerator of sm_90 and newer.
        persistent: Whether there is one program for each processor, which loops over the tiles.
        flipped: Whether a product is computed transposed.
        timed: Whether it competes when configs are timed. If not, it serves only where no other compiles.
    """

    warps: int
    blocks: tuple[int, ...]
    stages: int = 1
    tma: bool = False
    persistent: bool = False
    flipped: bool = False
    timed: bool = True

    def __str__(self) -> str:
        traits = ["x".join(map(str, self.blocks)), f"{self.warps} warps", f"{self.stages} stages"]
        if self.tma:
            traits.append("TMA")
        if self.persistent:
            traits.append("persistent")
        if self.flipped:
            traits.append("flipped")
        return ", ".join(traits)


class Template(abc.ABC):
    """Loops that compute a result over `axes`, and hand it to a kernel's stores as the local `result`.

    `tiles` are operands whose loads are pipelined: plain loads, or prologues of weights. `extras` may be any values.
    """

    axes: tuple[Var, ...]
    tiles: tuple[Value, ...] = ()
    extras: tuple[Value, ...] = ()
    scratch: tuple[TensorBuffer, ...] = ()
    """Buffers that its own code reads and writes, and that nothing reads later. `tiles` has a load of each.

    Such a template must run only once, so its result must be defined with `now=True`.
    """
    operand_axes: tuple[Var, ...] = ()
    """The loops in which the `extras` are computed, if those are not `axes`."""
    contracts = False
    """Whether the compiler may fuse a product and a sum into one rounding."""
    flushes_subnormals = False
    """Whether `exp2`, `log` and the like may take a subnormal number for 0, as they do by default in Triton."""
    timed_in_each_bucket = False
    """Whether its configs are timed at other sizes than the example's too."""

    @abc.abstractmethod
    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        """The few configs that are worth timing for the launch of `parts` at these sizes, the likeliest first.

        The tuner passes over one that is too large for the GPU.
        """

    @abc.abstractmethod
    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        """Write the code of the program whose number is `pid`, and return the number of programs."""

    def buckets(self, target: Target) -> tuple[Size, list[int]]:
        """A size, and ascending limits that cut its range into buckets. Each gets a config of its own."""
        return 0, []

    def accepts(self, tile: Load) -> bool:
        """Whether the template can read one of its `tiles` by this load about as fast as from a dense copy."""
        return True

    def side_stores(self) -> list[Store]:
        """What the template writes besides its result."""
        return []

    def joins(self, other: Template, target: Target) -> bool:
        """Whether one launch with one config serves both this template and `other` well."""
        return False

    def loads_early(self, config: TileConfig) -> bool:
        """Whether the kernel gains from loading weights before the previous launch has finished."""
        return False


def template_of(result: TemplateResult) -> Template:
    """The template that computes `result`."""
    assert isinstance(result.template, Template)
    return result.template


@dataclass(eq=False)
class Part:
    """One loop nest of a launch. `sources` has the operators and the user's lines that it comes from."""

    template: Template
    stores: list[Store]
    sources: Sources = field(default_factory=dict)

    @property
    def values(self) -> list[Value]:
        """All the values that the part computes."""
        stored = [value for store in self.stores for value in store.values]
        return [*self.template.tiles, *self.template.extras, *stored]

    @property
    def reads(self) -> set[TensorBuffer]:
        return {site.buffer for site in find(Load, self.values)}

    @property
    def writes(self) -> set[TensorBuffer]:
        return {*(store.buffer for store in self.stores), *self.template.scratch}
