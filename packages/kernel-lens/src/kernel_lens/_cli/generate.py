"""The command `generate`."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated, Any

import typer

from kernel_lens._cli.models import OneBackend
from kernel_lens._cli.output import Json, Model, print_json, printable, reporting
from kernel_lens._llm.extra import load_llm
from kl_core import InputError, UsageError

_PROMPT = "The user's message, or with --raw the text so far. If it is - or left out, it is read from stdin."


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help=_PROMPT)] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, and use no chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message, for the chat template.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option("--max-new-tokens", "-n", help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. By default, the checkpoint's.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this share of the probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="Make the sampling repeatable.")] = None,
    backend: OneBackend = None,
    as_json: Json = False,
) -> None:
    """Stream a compiled language model's answer."""
    with reporting(as_json), load_llm(model, backend) as llm:
        is_chat = llm.config.chat_template is not None and not raw
        if system is not None and not is_chat:
            raise UsageError("--system needs a chat template, and none is in use.", "Put that text in the prompt.")
        if prompt is None and sys.stdin.isatty():
            raise UsageError("There is no prompt.", "Give it after the model's name, or on stdin.")
        if prompt is None or prompt == "-":
            prompt = _read_stdin()
        messages = []
        if system is not None:
            messages.append({"role": "system", "content": system})
        messages.append({"role": "user", "content": prompt})
        options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        pieces = llm.stream(messages if is_chat else prompt, max_new_tokens, **options)
        with contextlib.closing(pieces):
            if as_json:
                print_json({"text": "".join(pieces)})
                return
            for piece in pieces:
                shown = "\t".join(map(printable, piece.split("\t"))) if sys.stdout.isatty() else piece
                print(shown, end="", flush=True)
            print()


def _read_stdin() -> str:
    """Read the prompt. Line breaks at its end are dropped, as the shell drops them from "$(cat FILE)"."""
    try:
        text = typer.get_text_stream("stdin", encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"The prompt on stdin is not UTF-8: {error}.", "Save it as UTF-8.") from None
    if not (prompt := text.rstrip("\n")):
        raise InputError("The prompt on stdin is empty.", "Give it after the model's name, or on stdin.")
    return prompt
