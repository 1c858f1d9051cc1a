"""`serve`, driven by OpenAI's own client and through a router."""

import contextlib
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import kernel_lens as kl
from support import ON_GPU, device_of

openai = pytest.importorskip("openai")
httpx = pytest.importorskip("httpx")
pytest.importorskip("transformers")

from corpus import language_models as tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says that of /v1/completions.

DOCS = Path(__file__).parents[2] / "docs"
KEY = "a key"
TEMPLATE = (
    "{{ 'T' if tools }}{% for m in messages %}<{{ m.content }}{% for c in m.tool_calls or [] %}"
    "@{{ c.function | tojson }}{% endfor %}>{% endfor %}{{ '<' if add_generation_prompt }}{{ '!' if loud }}"
)
HELLO = [{"role": "user", "content": "Hi"}]
UNIT = {"type": "object", "properties": {"u": {"enum": [1]}}, "required": ["u"], "additionalProperties": False}


class Server:
    def __init__(self, *command, **variables):
        command = [sys.executable, "-m", *map(str, command), "--port", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables)
        self._url = None

    @property
    def url(self):
        self._url = self._url or re.search(r"(http://127\.0\.0\.1:\d+)/v1", self.process.stdout.readline())[1]
        return self._url

    def metric(self, name):
        text = httpx.get(f"{self.url}/metrics", headers={"Authorization": f"Bearer {KEY}"}).text
        found = re.search(rf"^kl_llm_{re.escape(name)} (.*)", text, re.MULTILINE)
        return float(found[1]) if found else 0


def client_of(url, key=KEY):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


@pytest.fixture(scope="module", params=["reference", ON_GPU])
def llm(request):
    backend = request.param
    module = tiny.llama(num_hidden_layers=1, vocab_size=256).to(device_of(backend)).eval()
    options = {"max_batch": 2, "max_length": 4096, "prefill_chunk": 16, "optimize": backend != "reference"}
    tokenizer = tiny.byte_tokenizer(chat_template=TEMPLATE)
    with kl.compile_causal_lm(module, tokenizer, "tiny", backends=backend, **options) as made:
        made.module = module
        yield made


@pytest.fixture(scope="module")
def servers(llm):
    """One with a key and low limits, and two with the defaults, which the router's test ends."""
    path, limits = llm.model.path, ("--max-requests", 4, "--max-body-bytes", 2000)
    started = [Server("kernel_lens", "serve", path, *limits, KERNEL_LENS_API_KEY=KEY)]
    started += [Server("kl_llm", "serve", path) for _ in range(2)]
    yield started
    for one in started:
        one.process.kill()
        one.process.communicate()


@pytest.fixture(scope="module")
def server(servers):
    return servers[0]


@pytest.fixture(scope="module")
def client(server):
    with client_of(server.url) as made:
        yield made


def test_a_chat_is_answered_whole_and_streamed(client, llm):
    assert [model.id for model in client.models.list()] == ["tiny"]
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 4}
    whole = client.chat.completions.create(**options, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (llm.generate(HELLO, 4), "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (5, 4, 9)
    with torch.no_grad():
        ids = torch.tensor([tiny.byte_tokenizer().encode("<Hi><")], device=llm.module.device)
        wanted = llm.module(ids).logits[0, -1].log_softmax(0).topk(2).values.tolist()
    first = choice.logprobs.content[0]
    assert [first.logprob, first.top_logprobs[1].logprob] == pytest.approx(wanted, abs=1e-3)
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert last.usage.total_tokens == 9
    loud = client.chat.completions.create(
        **options | {"max_tokens": 1}, extra_body={"chat_template_kwargs": {"loud": 1}}
    )
    assert loud.usage.prompt_tokens == 6


def test_completions_take_several_prompts_answers_and_options(client, llm):
    options = {"temperature": 1.5, "seed": 3, "n": 2, "frequency_penalty": 0.5, "logprobs": 1}
    reply = client.completions.create(
        model="tiny", prompt=["a", "bc"], max_tokens=2, extra_body={"min_p": 0.1}, **options
    )
    wanted = llm.complete(["a", "bc"], 2, min_p=0.1, **options)
    assert [(choice.index, choice.text) for choice in reply.choices] == [(one.index, one.text) for one in wanted]
    assert reply.choices[3].logprobs.token_logprobs == pytest.approx(
        [one.logprob for one in wanted[3].logprobs], abs=1e-3
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 8)


def test_a_schema_a_stop_text_and_a_tool_are_applied(client):
    form = {"type": "json_schema", "json_schema": {"name": "unit", "schema": UNIT}}
    for stop, text in ((None, '{"u": 1}'), (":", '{"u"')):
        (choice,) = client.chat.completions.create(
            model="tiny", messages=HELLO, response_format=form, stop=stop
        ).choices
        assert (choice.message.content, choice.finish_reason) == (text, "stop")
    tools = [{"type": "function", "function": {"name": "f", "parameters": UNIT}}]
    with client.chat.completions.stream(model="tiny", messages=HELLO, tools=tools, tool_choice="required") as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments), choice.finish_reason) == (
        "f",
        {"u": 1},
        "tool_calls",
    )
    asked = {"role": "assistant", "content": None, "tool_calls": [call.model_dump(include={"id", "type", "function"})]}
    asked["tool_calls"][0]["function"].pop("parsed_arguments", None)
    messages = [*HELLO, asked, {"role": "tool", "tool_call_id": call.id, "content": "2"}]
    usage = client.chat.completions.create(model="tiny", messages=messages, tools=tools, max_tokens=1).usage
    assert usage.prompt_tokens == len('T<Hi><@{"arguments": {"u": 1}, "name": "f"}><2><')


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "other"}, 404, "Ask for 'tiny'"),
        ({"logit_bias": {"1": 5}}, 400, "does not apply 'logit_bias'"),
        ({"max_new_tokens": 5}, 400, "does not apply 'max_new_tokens'"),
        ({"top_logprobs": 2}, 400, "Set logprobs to true"),
        ({"temperature": "hot"}, 400, "temperature='hot'"),
        ({"max_tokens": 4096, "stream": True}, 400, "exceed max_length=4096"),
        ({"messages": [{"role": "user", "content": "\udc80"}]}, 400, "not valid Unicode"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "reads only text"),
        ({"messages": ["Hi"]}, 400, "Message 0 is not a JSON object"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, 400, "JSON schema"),
        ({"n": 5}, 400, "the limit is 4"),
        ({"user": "x" * 2000}, 413, "over 2,000 bytes"),
    ],
)
def test_a_bad_request_gets_its_cause(server, fields, status, cause):
    body = json.dumps({"model": "tiny", "messages": HELLO} | fields)
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    reply = httpx.post(f"{server.url}/v1/chat/completions", content=body, headers=headers)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]


def test_a_base_url_without_v1_is_explained(server):
    with pytest.raises(openai.NotFoundError, match="base URL that ends in /v1"):
        openai.OpenAI(base_url=server.url, api_key=KEY).completions.create(model="tiny", prompt="a")


def test_only_health_is_open_to_strangers(servers):
    guarded, plain, _ = servers
    assert httpx.get(f"{guarded.url}/health").status_code == 200
    assert httpx.get(f"{guarded.url}/metrics").status_code == 401
    with pytest.raises(openai.AuthenticationError):
        client_of(guarded.url, "another").completions.create(model="tiny", prompt="a")
    assert httpx.get(f"{plain.url}/v1/models", headers={"Host": "pages.example"}).status_code == 403
    assert httpx.post(f"{plain.url}/v1/completions", content='{"prompt": "a"}').status_code == 415


def test_a_full_queue_refuses_and_clients_that_leave_free_it(server, client):
    left = server.metric('requests_total{status="499"}')
    options = {"model": "tiny", "prompt": "a", "max_tokens": 4000}
    with client.completions.create(**options, n=4, stream=True), pytest.raises(openai.RateLimitError):
        client.completions.create(**options)
    wait_until(lambda: server.metric('requests_total{status="499"}') == left + 1)
    with pytest.raises(openai.APITimeoutError):
        client.completions.create(**options, n=4, timeout=0.1)
    wait_until(lambda: server.metric('requests_total{status="499"}') == left + 2)
    wait_until(
        lambda: server.metric("running") == server.metric("waiting") == server.metric("cache_tokens_in_use") == 0
    )
    assert server.metric("generated_tokens_total") < 16000


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def router_for(urls):
    port = free_port()
    options = {"host": "127.0.0.1", "port": port, "prometheus-host": "127.0.0.1", "prometheus-port": free_port()}
    options |= {"policy": "round_robin", "worker-startup-check-interval": 1, "log-level": "error"}
    command = [sys.executable, "-m", "vllm_router.launch_router", "--worker-urls", *urls]
    with subprocess.Popen([*command, *(f"--{name}={value}" for name, value in options.items())]) as process:
        try:

            def is_up():
                assert process.poll() is None
                with contextlib.suppress(httpx.TransportError):
                    return httpx.get(f"http://127.0.0.1:{port}/health").is_success

            wait_until(is_up)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def test_a_server_finishes_its_requests_on_sigterm_and_a_router_goes_on_with_the_other(servers, llm):
    pytest.importorskip("vllm_router")
    _, first, second = servers
    wanted = llm.generate(HELLO, 2)
    with router_for([first.url, second.url]) as url, client_of(url) as client:

        def ask(stream):
            reply = client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=2, stream=stream)
            if stream:
                return "".join(chunk.choices[0].delta.content for chunk in reply)
            return reply.choices[0].message.content

        with ThreadPoolExecutor(2) as threads:
            assert list(threads.map(ask, [False, True] * 2)) == [wanted] * 4
        assert first.metric("generated_tokens_total") and second.metric("generated_tokens_total")
        with client_of(first.url).completions.create(
            model="tiny", prompt="a", max_tokens=12, stream=True
        ) as unfinished:
            first.process.send_signal(signal.SIGTERM)
            assert "".join(chunk.choices[0].text for chunk in unfinished) == llm.generate("a", 12)
        assert first.process.wait() == 0
        assert list(map(ask, [False, True] * 2)) == [wanted] * 4


def test_the_manuals_examples_run(servers, llm, tmp_path, monkeypatch, capsys):
    def code(page):
        return re.findall("^```python\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)

    exec(code("serving.md")[0].replace("http://127.0.0.1:8000", servers[2].url).replace('"smol"', '"tiny"'), {})
    assert capsys.readouterr().out == llm.generate([{"role": "user", "content": "Name three rivers."}], 8)
    monkeypatch.chdir(tmp_path)
    llm.export("chat")
    exec(code("language-models.md")[1].replace("450, 7483", "45, 74"), {})  # This model has 256 tokens.
    assert re.search(r"(true|false) stop\n$", capsys.readouterr().out)


def test_a_server_takes_new_weights_on_sighup(llm, tmp_path):
    from safetensors.torch import save_file

    def best_logprob():
        options = {"model": "tiny", "prompt": [1, 2], "max_tokens": 1, "logprobs": 1}
        return client.completions.create(**options).choices[0].logprobs.token_logprobs[0]

    file, norm = tmp_path / "norm.safetensors", llm.module.model.norm.weight.detach()
    save_file({"model.norm.weight": norm * 0}, file)
    server = Server("kl_llm", "serve", llm.model.path, "--weights", file)
    with server.process, contextlib.ExitStack() as ending:
        ending.callback(server.process.kill)
        client = ending.enter_context(client_of(server.url))
        assert best_logprob() == pytest.approx(-math.log(256), abs=1e-4)
        save_file({"model.norm.weight": norm}, file)
        server.process.send_signal(signal.SIGHUP)
        assert server.process.stdout.readline() == f"Loaded {file}\n"
        with torch.no_grad():
            wanted = llm.module(torch.tensor([[1, 2]], device=norm.device)).logits[0, -1].log_softmax(0).max()
        assert best_logprob() == pytest.approx(float(wanted), abs=1e-3)


def test_an_address_that_is_taken_is_reported(server, llm):
    port = server.url.rpartition(":")[2]
    command = [sys.executable, "-m", "kl_llm", "serve", llm.model.path, "--port", port]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "Cannot listen on 127.0.0.1" in done.stderr
