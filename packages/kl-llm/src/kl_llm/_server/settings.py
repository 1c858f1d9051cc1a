"""What the server is told, and the errors with which it refuses a request."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fastapi.responses import JSONResponse

from kl_core import InputError, KernelLensError, UsageError


@dataclass(frozen=True)
class ServerSettings:
    """The options of the HTTP server.

    `name` is the model's name in requests. `max_requests` limits the unfinished answers, so `n=4` counts as 4.
    """

    name: str
    api_key: str | None
    max_requests: int
    max_body_bytes: int


class Refusal(KernelLensError):
    """A request that is answered with this HTTP status."""

    def __init__(self, status: int, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.status = status


def status_of(error: KernelLensError) -> int:
    """The HTTP status of the reply to a request that has raised this."""
    if isinstance(error, Refusal):
        return error.status
    return 400 if isinstance(error, (InputError, UsageError)) else 500


def error_body(error: KernelLensError) -> dict[str, Any]:
    """The error as OpenAI's clients expect it."""
    status = status_of(error)
    message = f"{error.cause} {error.remedy}".strip().encode(errors="backslashreplace").decode()
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def error_response(error: KernelLensError) -> JSONResponse:
    """The HTTP response to a request that has raised `error`."""
    status = status_of(error)
    return JSONResponse(error_body(error), status, {"Retry-After": "1"} if status == 429 else None)
