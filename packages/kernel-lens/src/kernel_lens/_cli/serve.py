"""The command `serve`, which `kl_llm` defines so that a host without PyTorch has it too."""

from __future__ import annotations

import typer

from kernel_lens._cli.output import reporting
from kernel_lens._llm.extra import serve_llm


def serve(context: typer.Context) -> None:
    """Serve a compiled language model with OpenAI's API."""
    with reporting(False):
        serve_llm(context.args)
