"""A language model in the Python backend of the real server."""

import contextlib
import http.client
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import kernel_lens as kl
from support import ON_GPU, device_of

pytest.importorskip("transformers")

from corpus import language_models as tiny

FORMAT, MAX_LENGTH = "triton-server-python", 256
TEMPLATE = "{% for message in messages %}<{{ message.content }}>{% endfor %}"


@pytest.fixture(scope="module")
def server(start_server):
    numpy1 = Path(os.environ["KL_TEST_SERVER"], "numpy1")
    if not numpy1.exists():
        pytest.skip("needs NumPy 1 for the server, and so Python 3.12 or older")
    return start_server("--log-verbose=1", first_path=str(numpy1))


@pytest.fixture(scope="module", params=["reference", ON_GPU])
def chat(request, server):
    """The served model's name, the same model in this process, and its module."""
    backend = request.param
    module = tiny.llama(num_hidden_layers=1, vocab_size=256).to(device_of(backend)).eval()
    options = {"max_batch": 2, "max_length": MAX_LENGTH, "backends": backend, "optimize": backend != "reference"}
    with kl.compile_causal_lm(
        module, tiny.byte_tokenizer(chat_template=TEMPLATE), name=f"chat-{backend}", **options
    ) as llm:
        llm.export(server.repository, FORMAT)
        server.load(name := f"chat-{backend}_python")
        yield name, llm, module


def test_tokens_are_streamed_one_by_one(server, chat):
    name, _, module = chat
    (prompt,) = tiny.prompts(5)
    responses = server.stream(name, {"input_ids": prompt, "max_new_tokens": 4, "stream": True})
    expected = module.generate(torch.tensor([prompt], device=module.device), max_length=9)
    assert [found["output_ids"].tolist() for found in responses] == [[token] for token in expected[0, 5:].tolist()]


def test_text_and_messages_are_answered_in_text(server, chat):
    name, llm, _ = chat
    messages, count = [{"role": "user", "content": 'é 漢 "{{ 7 * 7 }}"'}], {"max_new_tokens": 3}
    expected = llm.generate(messages, 3)
    (whole,) = server.stream(name, {"messages": json.dumps(messages)} | count)
    assert whole["text_output"].item().decode() == expected != ""
    body = json.dumps({"text_input": f"<{messages[0]['content']}>", "stream": True} | count)
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", f"/v2/models/{name}/generate_stream", body)
        events = connection.getresponse().read().split(b"\n\n")[:-1]
    assert "".join(json.loads(event.removeprefix(b"data: "))["text_output"] for event in events) == expected


def test_concurrent_requests_get_their_own_answers_and_errors(server, chat):
    name, llm, _ = chat
    prompts, sampling = tiny.prompts(3, 4, 6), {"temperature": np.float32(1.5), "top_k": 20, "seed": 3}
    requests = [{"input_ids": prompt} for prompt in prompts] + [{"input_ids": prompts[0]} | sampling]
    bad = {
        "256 at position 1, which is not a token": {"input_ids": [1, 256]},
        "has 2 prompts": {"input_ids": [1], "text_input": "a"},
        "messages cannot be read": {"messages": "["},
        "not a list of chat messages": {"messages": "[1]"},
        "presence_penalty=9.0 is not valid": {"input_ids": [1], "presence_penalty": np.float32(9)},
        "text_input cannot be read": {"text_input": np.array([b"\xff"], object)},
    }

    def call(request):
        try:
            (found,) = server.stream(name, request | {"max_new_tokens": 2})
        except server.Error as error:
            return error.message()
        return found["output_ids"].tolist()

    with ThreadPoolExecutor(9) as pool:
        errors, answers = pool.map(call, bad.values()), pool.map(call, requests)
        assert list(answers) == [*llm.generate(prompts, 2), llm.generate(prompts[0], 2, **sampling)]
        for expected, message in zip(bad, errors, strict=True):
            assert expected in message


def test_others_are_answered_beside_a_long_answer_whose_client_then_leaves(server, chat):
    name, llm, module = chat
    if module.device.type == "cuda":
        pytest.skip("needs a model that is too slow to finish first")
    prompts, logged = tiny.prompts(3, 4), len(server.log.read_bytes())
    endless = server.stream(name, {"input_ids": [1, 2], "max_new_tokens": MAX_LENGTH - 2, "stream": True})
    next(endless)
    requests = [{"input_ids": prompt, "max_new_tokens": 1} for prompt in prompts]
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda request: next(server.stream(name, request))["output_ids"].tolist(), requests)
        assert list(answers) == llm.generate(prompts, 1)
    endless.close()
    (later,) = server.stream(name, {"input_ids": [1], "max_new_tokens": 20})
    assert len(later["output_ids"]) == 20 and b"A request was cancelled after" in server.log.read_bytes()[logged:]


def test_a_stop_text_is_applied_and_an_unknown_option_is_refused(server, chat):
    name, _, _ = chat

    def generate(**fields):
        with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
            connection.request("POST", f"/v2/models/{name}/generate_stream", json.dumps({"text_input": "a"} | fields))
            return json.loads(connection.getresponse().read().removeprefix(b"data: "))

    schema = {"enum": ["xyz"]}
    assert generate(json_schema=json.dumps(schema), stop=["y"])["text_output"] == '"x'
    assert "does not apply the parameter 'max_tokens'" in generate(max_tokens=3)["error"]


@pytest.mark.slow
def test_a_checkpoint_that_samples_does_so_for_each_request_alone(server):
    module = tiny.llama(num_hidden_layers=1).eval()
    module.generation_config.update(do_sample=True, temperature=5.0)
    options = {"max_batch": 2, "max_length": 16, "backends": "reference", "optimize": False}
    with kl.compile_causal_lm(module, name="sampling", **options) as llm:
        llm.export(server.repository, FORMAT)
        drawn = llm.generate([1, 2], 2, seed=3)
    server.load("sampling_python")

    def call(options):
        (found,) = server.stream("sampling_python", {"input_ids": [1, 2], "max_new_tokens": 2} | options)
        return found["output_ids"].tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, [{"seed": 3}] * 3)) == [drawn] * 3
    assert call({"temperature": np.float32(0)}) == tiny.generated(module, [1, 2], 2)[0] != drawn


@pytest.mark.slow
@pytest.mark.skipif(np.__version__ < "2", reason="needs NumPy 2")
def test_a_backend_that_would_garble_text_is_refused(start_server, chat):
    name, llm, _ = chat
    server = start_server()
    llm.export(server.repository, FORMAT)
    with pytest.raises(server.Error, match="cannot pass text under NumPy 2"):
        server.load(name)
