"""The parts of the server that need no process of their own."""

import asyncio
import json
import threading

import pytest

from kl_core import InputError, UsageError
from kl_llm._server.bodies import read_body
from toy_llm import byte_tokenizer, toy_llm

EOS = 2


def chat(**fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], **fields}
    return read_body(json.dumps(body).encode(), [EOS], is_chat=True)


@pytest.mark.parametrize(
    ("fields", "stop_tokens"),
    [
        ({}, {EOS}),
        ({"stop_token_ids": []}, {EOS}),
        ({"stop_token_ids": [7]}, {7, EOS}),
        ({"stop_token_ids": [7], "ignore_eos": True}, {7}),
        ({"ignore_eos": True}, set()),
    ],
)
def test_a_requests_stop_tokens_add_to_the_models_own(fields, stop_tokens):
    assert set(chat(**fields).options["stop_tokens"]) == stop_tokens


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "stop_token_ids"])
def test_an_error_names_the_field_as_the_client_does(name):
    with pytest.raises(InputError, match=f"^{name}=-1 is not valid"):
        chat(**{name: -1})


def test_asking_for_no_log_probabilities_is_no_error():
    assert "logprobs" not in chat(logprobs=False, top_logprobs=0).options


def test_a_port_that_another_server_takes_during_the_load_is_reported(tmp_path):
    pytest.importorskip("uvicorn")
    from kl_llm._server.process import listen, serve
    from kl_llm._server.settings import ServerSettings

    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    with listen("127.0.0.1", port) as ours, listen("127.0.0.1", port) as theirs:
        theirs.listen()
        with toy_llm(tmp_path, tokenizer=byte_tokenizer()) as llm, pytest.raises(UsageError, match="Cannot listen"):
            serve(llm, ours, ServerSettings("toy", None, 1, 1), None)


def test_a_whole_reply_is_written_outside_the_event_loop(tmp_path):
    httpx = pytest.importorskip("httpx")
    pytest.importorskip("fastapi")
    from kl_llm._server.app import make_app
    from kl_llm._server.settings import ServerSettings

    async def ask(app):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            return await client.post("/v1/completions", json={"prompt": "a", "max_tokens": 2, "logprobs": 0})

    threads = []
    with toy_llm(tmp_path, tokenizer=byte_tokenizer()) as llm:
        llm.token_text = lambda token: threads.append(threading.current_thread()) or "t"
        reply = asyncio.run(ask(make_app(llm, ServerSettings("toy", None, 1, 100), None)))
    assert reply.json()["choices"][0]["logprobs"]["tokens"] == ["t", "t"]
    assert threading.current_thread() not in threads
