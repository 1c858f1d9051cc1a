"""Runs the server: its socket, its signals and its end."""

from __future__ import annotations

import gc
import ipaddress
import signal
import socket
import sys
import threading
from pathlib import Path

import uvicorn

from kl_core import KernelLensError, UsageError, logger
from kl_llm._llm import LLM
from kl_llm._server.app import make_app
from kl_llm._server.settings import ServerSettings

_SECONDS_TO_FINISH = 300  # After SIGTERM, a client that has stopped reading keeps the server for this long at most.
# The scheduler's thread must get the interpreter within a step, and Python's default is 5 ms.
_SWITCH_SECONDS = 0.0002


def listen(host: str, port: int) -> socket.socket:
    """A socket that is bound to the address. It comes before the model is loaded, so that a mistake shows at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if address[1] != port:
            raise OverflowError("a port is a number up to 65535")
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, OverflowError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    return bound


def _cannot_listen(host: str, port: int, error: Exception) -> UsageError:
    return UsageError(f"Cannot listen on {host}, port {port}: {error}.", "Give another --host or --port.")


def serve(llm: LLM, bound: socket.socket, settings: ServerSettings, weights: Path | None) -> None:
    """Start the model, and answer requests until SIGTERM or Ctrl-C. Those that are under way are finished first."""
    address, port = bound.getsockname()[:2]
    is_loopback = ipaddress.ip_address(address).is_loopback
    if not is_loopback and settings.api_key is None:
        logger.warning("Anyone who can reach %s can use this server, since it has no API key.", address)
    llm.token_text(0)  # This loads the tokenizer, or says that there is none.
    if weights is not None:
        llm.load_weights(weights)
        signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=_reload, args=(llm, weights)).start())
    llm.start()
    config = uvicorn.Config(
        make_app(llm, settings, address if is_loopback else None),
        log_level="warning",
        limit_concurrency=2 * settings.max_requests + 256,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    try:
        bound.listen(config.backlog)
    except OSError as error:  # Another server was bound to it while both were loading.
        raise _cannot_listen(address, port, error) from None
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A full collection of all that has been loaded would stall every answer.
    for number in (signal.SIGTERM, signal.SIGINT):  # When uvicorn is done, it sends itself the signal again.
        signal.signal(number, lambda *_: sys.exit(0))
    print(f"Serving {settings.name} at http://{f'[{address}]' if ':' in address else address}:{port}/v1", flush=True)
    try:
        uvicorn.Server(config).run([bound])
    finally:
        gc.unfreeze()  # At exit, native libraries would report frozen objects as leaks.


def _reload(llm: LLM, weights: Path) -> None:
    try:
        llm.load_weights(weights)
    except KernelLensError as error:
        logger.error("The weights stay as they were. %s", error)
    else:
        print(f"Loaded {weights}", flush=True)
