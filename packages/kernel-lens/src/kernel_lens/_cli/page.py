"""One HTML page that shows a compiled model. It has no script and fetches nothing."""

from __future__ import annotations

import contextlib
from importlib import resources
from typing import Any

import jinja2

from kernel_lens._cli.output import format_bytes
from kernel_lens._compiled import CompiledModel
from kl_core import UsageError

# The height of a row of the graph and the width of a lane, in pixels.
_ROW = 26
_LANE = 14


def render(compiled: CompiledModel, summary: dict[str, Any], columns: dict[str, dict[str, str]]) -> str:
    """The HTML page of a compiled model."""
    from kl_trace import outline

    rows = outline(compiled.bundle)
    lanes = _lanes([row.sources for row in rows])
    points = [(_LANE * (lane + 1), _ROW * at + _ROW // 2) for at, lane in enumerate(lanes)]
    kernels = compiled.kernels + compiled.generated_kernels
    shown = list({kernel.variant.binary.digest: kernel for kernel in kernels}.values())
    host_sources = {}
    for backend in compiled.backends:
        with contextlib.suppress(UsageError):  # It generates no C++.
            host_sources[backend] = compiled.get_host_source(backend)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files("kernel_lens._cli").joinpath("page.html").read_text("utf-8"))
    return template.render(
        model=summary,
        columns=columns,
        size=format_bytes(summary["bytes"]),
        rows=list(zip(rows, points, strict=True)),
        edges=[_edge(points[source], points[at]) for at, row in enumerate(rows) for source in row.sources],
        width=_LANE * (max(lanes, default=0) + 2),
        row_height=_ROW,
        numbers={kernel.launch.node: kernel.number for kernel in kernels},
        launches=list(zip(summary["launches"] + summary["generated"], kernels, strict=True)),
        shown=shown,
        host_sources=host_sources,
    )


def _lanes(sources: list[tuple[int, ...]]) -> list[int]:
    """The lane that each row is drawn in: the leftmost free one, which it keeps until the last row that reads it."""
    last_read = {source: at for at, some in enumerate(sources) for source in some}
    busy_until: dict[int, int] = {}
    lanes = []
    for at in range(len(sources)):
        lanes.append(next(lane for lane in range(at + 1) if busy_until.get(lane, at) <= at))
        busy_until[lanes[-1]] = last_read.get(at, at)
    return lanes


def _edge(start: tuple[int, int], end: tuple[int, int]) -> str:
    """An SVG path that runs down the source's lane, and curves across to the reader in the last row."""
    x, y = start
    to_x, to_y = end
    return f"M{x} {y}V{to_y - _ROW // 2}Q{x} {to_y} {to_x} {to_y}"
