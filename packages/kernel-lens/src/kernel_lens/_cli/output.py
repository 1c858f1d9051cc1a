"""What the commands print: tables or JSON on stdout, and progress and errors on stderr."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kl_core import KernelLensError, logger

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A name in the cache, or a bundle's folder.")]

_UNWRAPPED = 10_000


def printable(value: object) -> str:
    """A value as text, with its control characters escaped. Names come from users, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(value))


def say(line: str = "") -> None:
    """Print a line, with its control characters made visible."""
    print(printable(line))


def print_json(data: Any) -> None:
    """Print data as JSON."""
    print(json.dumps(data, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table.

    A cell is plain text unless it is a `Text`. Only a terminal's width wraps it.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def verdict(word: str, good: bool | None) -> Text:
    """A word in green if it is good news, in red if bad, and in yellow if neither."""
    return Text(word, style={True: "green", False: "red", None: "yellow"}[good])


def format_bytes(size: int) -> str:
    """A size for people, such as "1.5 MiB"."""
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    if power == 0:
        return f"{size} B"
    unit = ("KiB", "MiB", "GiB")[power - 1]
    return f"{size / 1024**power:.1f} {unit}"


@contextlib.contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """On a `KernelLensError`, print its cause and its remedy, and end the command with the exit code 1."""
    try:
        yield
    except KernelLensError as error:
        if as_json:
            print_json({"error": {"type": type(error).__name__, "cause": error.cause, "remedy": error.remedy}})
        print(f"Error: {printable(error)}", file=sys.stderr)
        raise typer.Exit(1) from None


@contextlib.contextmanager
def progress(first: str, *, animate: bool = True) -> Iterator[None]:
    """Show each step: beside a spinner on a terminal, and otherwise as lines. The user's code prints to stderr."""
    console = Console(stderr=True)
    level = logger.level
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.callback(logger.setLevel, level)
        logger.setLevel(logging.INFO)
        if animate and console.is_terminal:
            spinner = stack.enter_context(console.status(""))

            def divert(record: logging.LogRecord) -> bool:
                spinner.update(Text(printable(record.getMessage())))
                return record.levelno > logging.INFO

            logger.addFilter(divert)
            stack.callback(logger.removeFilter, divert)
        logger.info("%s", first)
        yield
