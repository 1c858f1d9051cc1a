"""The progress of a long compile, and the folded list of launches."""

import io
import sys
import time

import pytest
import torch
from typer.testing import CliRunner

from kernel_lens import _progress
from kernel_lens._cli import app
from kernel_lens._cli.folding import repeats
from kernels import scaled
from kl_core import logger
from support import compile_function


@pytest.mark.parametrize(
    ("terminal", "delay", "verbose", "shown"),
    [(True, 0.01, None, True), (False, 0.01, None, False), (True, 600, None, False), (True, 0.01, False, False)],
)
def test_progress_shows_on_a_terminal_after_a_while(terminal, delay, verbose, shown, monkeypatch, caplog):
    stream, level = io.StringIO(), logger.level
    stream.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "DELAY_SECONDS", delay)
    monkeypatch.setattr(_progress, "_REFRESH_SECONDS", 0.01)
    compile_function(lambda x: time.sleep(0.1) or x + 1, [torch.ones(3)], verbose=verbose)
    assert (" s: Tracing the model" in stream.getvalue()) == shown
    assert stream.getvalue().endswith("\r\x1b[2K") == shown
    assert "Tracing the model" not in caplog.text
    assert (logger.level, logger.filters) == (level, [])


def test_the_repeat_that_saves_most_is_taken():
    assert list(repeats("e" + "aabc" * 3 + "ah")) == [(0, 1, 1), (1, 4, 3), (13, 1, 1), (14, 1, 1)]


def test_inspect_folds_layers():
    def layers(x):
        for _ in range(5):
            x = scaled(scaled(x).repeat(40))[:3]
        return x

    compile_function(layers, [torch.ones(3)], name="layers", optimize=False)
    rows = [line for line in CliRunner().invoke(app, ["inspect", "layers"]).stdout.splitlines() if " scale " in line]
    assert [row.partition(" scale ")[0].strip() for row in rows] == ["0, 2, ... 8 (5 times)", "1, 3, ... 9 (5 times)"]
