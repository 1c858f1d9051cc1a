"""The server's routes."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from kl_core import KernelLensError, RunError
from kl_llm._answers import Answer, whole_answers
from kl_llm._llm import LLM
from kl_llm._server.bodies import Body, read_body
from kl_llm._server.metrics import Metrics
from kl_llm._server.replies import Reply
from kl_llm._server.settings import Refusal, ServerSettings, error_body, error_response, status_of
from kl_llm._stream import Stream

# After some tokens, an answer's next ones gather for this long. An event for each would cost more than a step does.
_SECONDS_BETWEEN_EVENTS = 0.02
_CLIENT_LEFT = 499
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class _Service:
    """Answers the requests of one server. All of it runs on the event loop."""

    def __init__(self, llm: LLM, settings: ServerSettings, own_address: str | None) -> None:
        self._llm = llm
        self._settings = settings
        self._own_address = own_address
        self._unfinished = 0
        self.metrics = Metrics(llm)

    async def authorise(self, request: Request) -> None:
        key = self._settings.api_key
        if key is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), key.encode()):
                raise Refusal(401, "The API key is missing or wrong.", "Send it as: Authorization: Bearer KEY")
        elif self._own_address and request.url.hostname not in (*_LOOPBACK_NAMES, self._own_address):
            # A web page could otherwise reach this server, by pointing a name of its own at the loopback address.
            raise Refusal(
                403,
                "This server has no API key, so it answers only requests to localhost.",
                "To put it behind a proxy, start it with --api-key, or with KERNEL_LENS_API_KEY set.",
            )

    async def answer(self, request: Request, *, is_chat: bool) -> Response:
        begun = time.monotonic()
        try:
            body = read_body(await self._receive(request), self._llm.config.stop_tokens, is_chat=is_chat)
            self._require_room(body)
        except ClientDisconnect:
            self.metrics.requests.labels(_CLIENT_LEFT).inc()
            return Response(status_code=_CLIENT_LEFT)
        except KernelLensError as error:
            self.metrics.requests.labels(status_of(error)).inc()
            raise
        parts = self._parts(body, begun)
        await anext(parts)  # This raises what is wrong with the request, before any of the reply is sent.
        reply = Reply(body, self._settings.name, self._llm.token_text, is_chat=is_chat)
        if body.streams:
            return StreamingResponse(_events(parts, reply, body), media_type="text/event-stream")
        collecting = asyncio.ensure_future(_collect(parts))
        leaving = asyncio.ensure_future(request.receive())  # The body has been read, so only a disconnect is left.
        try:
            done, _ = await asyncio.wait([collecting, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            collecting.cancel()
            leaving.cancel()
        if collecting not in done:
            return Response(status_code=_CLIENT_LEFT)
        # Spelling the log probabilities of long answers takes seconds, and must not hold up the other replies.
        return await run_in_threadpool(lambda: JSONResponse(reply.whole(collecting.result())))

    async def _receive(self, request: Request) -> bytes:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "The body is not declared as JSON.", "Send the header Content-Type: application/json")
        limit = self._settings.max_body_bytes
        too_large = Refusal(413, f"The body has over {limit:,} bytes.", "Shorten it, or raise --max-body-bytes.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        data = bytearray()
        async for piece in request.stream():
            data += piece
            if len(data) > limit:
                raise too_large
        return bytes(data)

    def _require_room(self, body: Body) -> None:
        name, most = self._settings.name, self._settings.max_requests
        if body.model not in (None, name):
            raise Refusal(404, f"This server has no model {body.model!r:.60}.", f"Ask for {name!r}.")
        if body.count > most:
            raise Refusal(
                400,
                f"The request is for {body.count} answers, and the limit is {most}.",
                "Split it, or raise --max-requests.",
            )
        if self._unfinished + body.count > most:
            raise Refusal(429, f"The server has {self._unfinished} unfinished answers.", "Try again in a moment.")

    async def _parts(self, body: Body, begun: float) -> AsyncGenerator[list[Answer], None]:
        """Submit the request, and yield the new parts of its answers in batches.

        The first batch is empty, and only shows that the request was accepted. The request counts as unfinished until
        this generator ends or is dropped.
        """
        status = _CLIENT_LEFT
        self._unfinished += body.count
        try:
            # Tokenising a long prompt or compiling a schema must not hold up the other replies.
            stream: Stream[Answer] = await run_in_threadpool(
                self._llm.updates, body.prompts, body.max_new_tokens, **body.options
            )
            with stream:
                yield []
                left = body.count
                is_first = True
                while left:
                    parts = [await anext(stream)]
                    while stream.is_ready:
                        parts.append(await anext(stream))
                    if is_first:
                        self.metrics.first_token.observe(time.monotonic() - begun)
                        is_first = False
                    left -= sum(part.finish_reason is not None for part in parts)
                    yield parts
                    if left:
                        await stream.until_finished(_SECONDS_BETWEEN_EVENTS)
            status = 200
            self.metrics.duration.observe(time.monotonic() - begun)
        except KernelLensError as error:
            status = status_of(error)
            raise
        except Exception as error:
            status = 500
            raise RunError(f"The server failed with {type(error).__name__}: {error}", "Please report this.") from error
        finally:
            self._unfinished -= body.count
            self.metrics.requests.labels(status).inc()


async def _collect(parts: AsyncGenerator[list[Answer], None]) -> list[Answer]:
    async with contextlib.aclosing(parts):
        return whole_answers([part async for some in parts for part in some])


def _event(data: Any) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


async def _events(parts: AsyncGenerator[list[Answer], None], reply: Reply, body: Body) -> AsyncIterator[str]:
    async with contextlib.aclosing(parts):
        try:
            async for some in parts:
                yield "".join(_event(reply.chunk(part)) for part in some)
        except KernelLensError as error:
            yield _event(error_body(error))
            return
    yield (_event(reply.usage_chunk()) if body.includes_usage else "") + "data: [DONE]\n\n"


def make_app(llm: LLM, settings: ServerSettings, own_address: str | None) -> FastAPI:
    """The application. `own_address` is the loopback address that it listens on, or None if it listens on another."""
    service = _Service(llm, settings, own_address)
    app = FastAPI(openapi_url=None)
    guarded = [Depends(service.authorise)]
    started = int(time.time())

    @app.exception_handler(KernelLensError)
    async def refuse(request: Request, error: KernelLensError) -> Response:
        return error_response(error)

    @app.exception_handler(404)
    async def refuse_path(request: Request, error: Exception) -> Response:
        remedy = "Give your client a base URL that ends in /v1. It serves chat/completions, completions and models."
        return error_response(Refusal(404, "This server has no such path.", remedy))

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat(request: Request) -> Response:
        return await service.answer(request, is_chat=True)

    @app.post("/v1/completions", dependencies=guarded)
    async def complete(request: Request) -> Response:
        return await service.answer(request, is_chat=False)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        model = {"id": settings.name, "object": "model", "created": started, "owned_by": "kernel-lens"}
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": llm.config.max_length}]})

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        if not llm.is_healthy:
            raise Refusal(503, "The GPU has had a fault.", "Restart the server. Its log has the first error.")
        return JSONResponse({"status": "ok"})

    return app
