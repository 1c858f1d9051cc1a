"""The command `serve`. It needs only the standard library until it starts the server."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from kl_core import UsageError
from kl_llm._extras import missing_package
from kl_llm._llm import load

_KEY_VARIABLE = "KERNEL_LENS_API_KEY"


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description="Serve a compiled language model with OpenAI's API.")
    add = parser.add_argument
    add("model", help="A name in the cache, or an exported folder.")
    add("--host", default="127.0.0.1", help="The address to listen on. By default, only this machine can connect.")
    add("--port", type=int, default=8000, help="The port to listen on. With 0, a free one is chosen.")
    add("--name", help="What requests call the model. By default, the name that it was compiled under.")
    add("--api-key", help=f"The key that requests must send. Other users can see arguments, so prefer {_KEY_VARIABLE}.")
    add("--backend", "-b", help="The backend to run on.")
    add("--cache-tokens", type=_positive, help="How many tokens the cache holds, for all requests together.")
    add("--no-prefix-reuse", action="store_true", help="Read each prompt whole, even if its start is in the cache.")
    add("--max-requests", type=_positive, default=1024, help="Refuse requests while so many answers are unfinished.")
    add("--max-body-bytes", type=_positive, default=4 << 20, help="Refuse a request that is larger.")
    add("--weights", type=Path, help="A .safetensors file to load at the start, and again on each SIGHUP.")
    return parser


def serve_command(arguments: Sequence[str], program: str) -> None:
    """Serve the model that the command line's `arguments` name, until SIGTERM or Ctrl-C."""
    given = _parser(program).parse_args(arguments)
    api_key = os.environ.get(_KEY_VARIABLE) if given.api_key is None else given.api_key
    if api_key is not None and not api_key.strip():
        raise UsageError("The API key is empty.", f"Give a key, or leave out --api-key and unset {_KEY_VARIABLE}.")
    try:
        from kl_llm._server.process import listen, serve
        from kl_llm._server.settings import ServerSettings
    except ImportError as error:
        raise missing_package("Serving", error, extra="serve") from None
    options = {"cache_tokens": given.cache_tokens, "reuse_prefixes": not given.no_prefix_reuse}
    with load(given.model, given.backend, **options) as llm, listen(given.host, given.port) as socket:
        name = given.name or llm.model.name
        serve(
            llm,
            socket,
            ServerSettings(name, api_key and api_key.strip(), given.max_requests, given.max_body_bytes),
            given.weights,
        )
