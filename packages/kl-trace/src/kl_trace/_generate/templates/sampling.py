"""The kernel that blends a few pixels of an image for each point, as resizing and `grid_sample` do.

All channels of a point share its places and their weights. So a tile is several channels by some points, and each
thread computes those once for all its channels.
"""

from __future__ import annotations

from collections.abc import Sequence

from kl_trace._generate.index import Var, of
from kl_trace._generate.rewrite import Rewrite, find
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.values import Load, Value
from kl_trace._generate.writer import Writer
from kl_trace._sizes.arithmetic import ceil_div, known_factor, next_power_of_2, power_of_2_factor, volume
from kl_trace._sizes.symbols import Size

_LOADS_PER_THREAD = 48  # Unless the image is channels-last, a thread takes channels for about so many loads.
_WORTH_TUNING = 1 << 21  # A kernel with fewer elements gets just one config.


class Sampling(Template):
    """The template that computes `value` for each channel of each point of each image.

    With `channels_last`, a pixel's channels are neighbours in memory, and a thread loads them as one vector. Otherwise
    each thread takes one point. A config's blocks are a tile's channels and points.
    """

    def __init__(self, image: Var, channel: Var, point: Var, value: Value, *, channels_last: bool) -> None:
        self.axes = (image, point, channel) if channels_last else (image, channel, point)
        self.extras = (value,)
        self._channel = channel
        self._point = point
        self._channels_last = channels_last

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        channels = max(target.at(self._channel.size, point), 1)
        if self._channels_last:
            block = min(next_power_of_2(channels), max(power_of_2_factor(known_factor(self._channel.size)), 32), 64)
            found = [TileConfig(4, (block, elements // block)) for elements in (1024, 2048)]
        else:
            taps = sum(self._channel in site.free for site in find(Load, self.extras))
            block = min(max(_LOADS_PER_THREAD // max(taps, 1), 1), 8, channels)
            found = [TileConfig(8, (block, 256))]
        is_large = target.at(volume(axis.size for axis in self.axes), point) >= _WORTH_TUNING
        return found if is_large else found[:1]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        image, channel, point = self.axes[0], self._channel, self._point
        channels, points = config.blocks
        down, across = ceil_div(channel.size, channels), ceil_div(point.size, points)
        if self._channels_last:
            channel_block, point_block = f"pid % {w.size(down)}", f"pid // {w.size(down)} % {w.size(across)}"
        else:
            point_block, channel_block = f"pid % {w.size(across)}", f"pid // {w.size(across)} % {w.size(down)}"
        w.bind(image, f"pid // {w.size(volume([down, across]))}", "image")
        w.bind_block(point, f"{point_block} * {points}", points, "point", across=True)
        w.wait()
        first = w.let(f"{channel_block} * {channels}", "first")
        if self._channels_last:
            w.bind_block(channel, first, channels, "channel", across=False)
            self._store(w, w.value(self.extras[0]), stores)
        else:
            self._channel_by_channel(w, first, channels, stores)
        return volume([image.size, down, across])

    def _channel_by_channel(self, w: Writer, first: str, count: int, stores: Sequence[Store]) -> None:
        """Each channel is a block of its own, since Triton would spread one tile's channels over the threads.

        All loads come before the first store, so that they are under way together.
        """
        channel = self._channel
        overshoots = known_factor(channel.size) % count != 0
        results = []
        for step in range(count):
            own = Var(channel.size)
            w.bind(own, f"{first} + {step}", "channel", overshoots=overshoots)
            results.append(w.value(Rewrite({channel: of(own)})(self.extras[0])))
        for step, result in enumerate(results):
            with w.scope():
                w.bind(channel, f"{first} + {step}", "channel", overshoots=overshoots)
                self._store(w, result, stores)

    def _store(self, w: Writer, result: str, stores: Sequence[Store]) -> None:
        w.line(f"result = {result}")
        w.define_result("result", self.axes)
        w.store(stores)
