"""The kernel for convolutions: a matrix product whose left operand is gathered from the windows of an image."""

from __future__ import annotations

from dataclasses import dataclass

from kl_trace._generate.index import Index, Var, flatten, of
from kl_trace._generate.parameters import Tiles
from kl_trace._generate.templates.base import TileConfig
from kl_trace._generate.templates.matmul import Product
from kl_trace._generate.templates.tma import load_box
from kl_trace._generate.values import Load, Value, inside, where
from kl_trace._generate.writer import Writer
from kl_trace._sizes.arithmetic import known_factor, volume
from kl_trace._sizes.symbols import Size


@dataclass(frozen=True)
class Windows:
    """Where the left operand of a convolution with strides of 1 lies in its image, if that is channels-last.

    The image has the `sizes` (batch, *positions, channel), and an element of the operand is at `places` in it, or is 0
    outside. `pixels` are the result's batch and positions. A group has `inputs` channels.
    """

    sizes: tuple[Size, ...]
    places: tuple[Index, ...]
    pixels: tuple[Size, ...]
    inputs: int


class Convolution(Product):
    """A convolution as a product. Its rows are pixels, and its depth runs over a window's taps and channels.

    With `windows`, a tile whose pixels lie in one line of the image is loaded by TMA, which also supplies the padding.
    A tile of several lines would pass through registers, and gain nothing.
    """

    gathers = True

    def __init__(
        self, axes: tuple[Var, ...], depth: Var, left: Value, right: Value, *, precision: str, windows: Windows | None
    ) -> None:
        super().__init__(axes, depth, left, right, precision=precision)
        self._windows = windows
        self._padding = left.mask if isinstance(left, Load) else None

    def _read(
        self, w: Writer, config: TileConfig, site: Value, axis: Var, start: str, block: int, *, across: bool
    ) -> str:
        deep = config.blocks[2]
        image = self._image(site, block, deep) if config.tma and not across else None
        if image is None or self._windows is None:
            return super()._read(w, config, site, axis, start, block, across=across)
        with w.scope():
            w.bind(axis, start, "row")
            w.bind(self.depth, f"step * {deep}", "depth")
            box = load_box(w, image, [w.index(place) for place in self._windows.places])
            return w.let(f"{box}.reshape({block}, {deep})", "block")

    def _image(self, site: Value, rows: int, deep: int) -> Tiles | None:
        """The image that `site` reads, if each block of `rows` by `deep` lies in one of its lines."""
        windows = self._windows
        if windows is None or not isinstance(site, Load) or site.mask is None or site.mask is not self._padding:
            return None
        sizes = windows.sizes
        is_dense = site.position == flatten(windows.places, sizes) and site.buffer.size == volume(sizes)
        *lines, width = windows.pixels
        is_in_a_line = volume(lines) == 1 or known_factor(width) % rows == 0
        if not is_in_a_line or not is_dense or site.dtype.itemsize != 2 or windows.inputs % deep:
            return None
        strides = tuple(volume(sizes[axis + 1 :]) for axis in range(len(sizes)))
        return Tiles(site.buffer, 0, sizes, strides, (*[1] * len(lines), rows, deep))


class MergedGroups(Convolution):
    """A grouped convolution whose narrow groups are multiplied several at a time, with zeros between their weights.

    Those zeros would turn an infinity or a NaN of one group into NaNs of the others. So a tile that has a NaN is done
    again, one group at a time. `owners` gives the group of each step of the depth, and of each column, among `count`.
    """

    owners: tuple[Index, Index]
    count: int

    def _write_sums(self, w: Writer, config: TileConfig, steps: str) -> None:
        super()._write_sums(w, config, steps)
        rows, columns, _ = config.blocks
        member = Var(self.count)
        owns_depth, owns_column = (inside(owner - of(member), 1) for owner in self.owners)
        with w.scope("if tl.max((result != result).to(tl.int32)) > 0:"), w.scope(f"for member in range({self.count}):"):
            w.bind(member, "member", "member")
            w.line(f"own = tl.zeros(({rows}, {columns}), tl.float32)")
            self._write_loop(w, config, steps, "own", where(owns_depth, self.tiles[0], 0))
            self._bind(w, self.axes[2], "column_start", columns, across=True)
            w.line(f"result = tl.where({w.value(owns_column)}, own, result)")
