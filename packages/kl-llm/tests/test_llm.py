"""The token loop, text and errors, around a toy model. On the stand-in driver, work runs only when it is waited for."""

import collections
import ctypes
import dataclasses
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cuda.bindings
import numpy as np
import pytest

import stand_in_cuda
from kl_core import BundleError, CudaRunner, DeviceArray, InputError, RunError, UsageError, cuda_driver, get_gpu
from kl_core._arrays import device_array
from kl_llm import CONFIG_FILE, LLM, SHORTEST_CHUNK, TOKENIZER_FILE, Config
from kl_llm._chat import ChatTemplate
from kl_llm._loop import chunks
from kl_llm._request import make_request
from kl_llm._text import Text

CONFIG = Config(vocabulary=256, max_batch=3, max_length=40, prefill_chunk=4, needs_clearing=True)
PROMPTS = [[5], [7, 1], [9, 8, 7], list(range(1, 7)), list(range(20, 34))]
POISON, BAD_INDEX = 255, 254


def follow(tokens):
    """It depends on every token and its position."""
    return -1 if POISON in tokens else sum((place + 3) * token for place, token in enumerate(tokens)) % 127


def expected(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(follow(tokens))
    return tokens[len(prompt) :]


def bundle_of(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return SimpleNamespace(manifest=SimpleNamespace(name="toy", files=files), file=folder.joinpath)


class Toy:
    """A loaded model with the methods of a language model. With a `driver`, they are queued on its streams."""

    name = "toy"

    def __init__(self, bundle, driver=None):
        self.bundle, self._driver, self.queued, self.ran = bundle, driver, 0, 0
        self.reset_state()

    def reset_state(self):
        self.rows = [[] for _ in range(CONFIG.max_batch)]

    def close(self):
        pass

    def runner(self, backend, method):
        return object.__new__(CudaRunner) if self._driver else None

    def _queue(self, stream, work):
        self._driver.put(stream, work) if self._driver else work()

    def run(self, inputs, backend, *, method, stream):
        def prefill(tokens, row, start):
            assert SHORTEST_CHUNK <= len(tokens) <= CONFIG.prefill_chunk and start == len(self.rows[row[0]])
            self.rows[row[0]] += tokens.tolist()

        work = {"prefill": prefill, "clear": lambda row: self.rows[row[0]].clear()}[method]
        self._queue(stream, lambda: work(*inputs))

    def bind(self, inputs, backend, *, method, stream):
        count = inputs[0].shape[0]
        result = DeviceArray((count,), "int64", 0, stream) if self._driver else np.empty(count, np.int64)
        arrays = (*inputs[:3], result)
        tokens, positions, forced, chosen = (
            (stand_in_cuda.at(array.address, count, "i8") for array in arrays) if self._driver else arrays
        )

        faults = []

        def decode():
            self.ran += 1
            faults.extend(tokens[tokens == BAD_INDEX])
            for row in range(count):
                self.rows[row][positions[row] :] = [int(tokens[row])]
                chosen[row] = follow(self.rows[row]) if forced[row] < 0 else forced[row]
            tokens[:], forced[:] = chosen.clip(0), -1
            positions[:] = (positions + 1).clip(max=CONFIG.max_length - 1)

        def step():
            self.queued += 1
            self._queue(stream, decode)
            return result, None

        def check():
            if faults:
                faults.clear()
                raise RunError("An index is out of range.")

        step.check = check
        return step


class Driver(stand_in_cuda.Driver):
    def _cuEventSynchronize(self, event):
        self._run(*self._events[event])

    def _cuMemFreeHost(self, address):
        ctypes.memset(address, 0xFF, 8)
        self._freed.append(self.memory.pop(address))


@pytest.fixture
def driver(monkeypatch):
    made, arrays = Driver(), weakref.WeakSet()
    monkeypatch.setattr(cuda.bindings, "driver", made)
    monkeypatch.setattr(device_array, "_spare", collections.deque())
    monkeypatch.setattr(DeviceArray, "__setattr__", lambda *a: (arrays.add(a[0]), object.__setattr__(*a))[1])
    cuda_driver.cache_clear(), get_gpu.cache_clear()
    yield made
    for array in list(arrays):  # No later test may be handed its memory.
        vars(array)["address"] = 0
    cuda_driver.cache_clear(), get_gpu.cache_clear()


@pytest.fixture(params=["host", "cuda"])
def llm(request, tmp_path):
    driver = request.getfixturevalue("driver") if request.param == "cuda" else None
    with LLM(Toy(bundle_of(tmp_path, {CONFIG_FILE: CONFIG.to_bytes()}), driver)) as made:
        yield made


@pytest.fixture
def tokenizer():
    """Each byte is a token."""
    tokenizers = pytest.importorskip("tokenizers")
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    made = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(sorted(bytewise.alphabet()), itertools.count())), []))
    made.pre_tokenizer, made.decoder = bytewise(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    return made


def test_chunks_cover_a_prompt_in_lengths_that_prefill_takes():
    for length, longest in itertools.product(range(SHORTEST_CHUNK, 30), range(4, 9)):
        found = [range(*chunk) for chunk in chunks(length, longest)]
        assert [place for chunk in found for place in chunk] == list(range(length))
        assert all(SHORTEST_CHUNK <= len(chunk) <= longest for chunk in found) and len(found) == -(-length // longest)


def test_more_prompts_than_rows_each_get_their_own_tokens(llm):
    assert llm.generate(PROMPTS, 7) == [expected(prompt, 7) for prompt in PROMPTS]
    assert llm.generate(np.array(PROMPTS[3]), 2) == list(llm.stream(PROMPTS[3], 2)) == expected(PROMPTS[3], 2)
    assert llm.generate(PROMPTS, 0) == [[]] * len(PROMPTS)


def test_each_row_ends_at_its_stop_token_or_with_the_cache(llm):
    whole = [expected(prompt, CONFIG.max_length - len(prompt)) for prompt in PROMPTS]
    assert llm.generate(PROMPTS) == whole
    stop = whole[1][2]
    cut = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in whole]
    assert llm.generate(PROMPTS, stop_tokens=[stop]) == cut != whole


def test_the_generation_config_gives_the_defaults(tmp_path):
    tokens = expected([5], 6)
    config = dataclasses.replace(CONFIG, stop_tokens=[tokens[1]], max_new_tokens=4)
    llm = LLM(Toy(bundle_of(tmp_path, {CONFIG_FILE: config.to_bytes()})))
    assert (llm.generate([5]), llm.generate([5], stop_tokens=[])) == (tokens[:2], tokens[:4])


def test_a_model_stored_in_the_first_version_opens_and_stays_greedy(tmp_path):
    stored = b"""{"version": 1, "vocabulary": 256, "max_batch": 3, "max_length": 40, "prefill_chunk": 4,
        "needs_clearing": true, "stop_tokens": [], "max_new_tokens": 3, "top_k": 0, "top_p": 1.0, "chat_template": null,
        "special_tokens": {}}"""
    llm = LLM(Toy(bundle_of(tmp_path, {CONFIG_FILE: stored})))
    assert llm.generate([5]) == expected([5], 3) and llm.config.temperature == 0


@pytest.mark.parametrize(
    ("temperature", "options", "sampling"),
    [
        (0.0, {}, (0, 0, 1)),
        (0.0, {"temperature": 2}, (2, 50, 0.9)),
        (0.6, {}, (0.6, 50, 0.9)),
        (0.6, {"top_k": 0, "top_p": 0.5}, (0.6, 0, 0.5)),
        (0.6, {"temperature": 0}, (0, 0, 1)),
    ],
)
def test_a_call_overrides_each_default_of_sampling_alone(temperature, options, sampling):
    config = dataclasses.replace(CONFIG, temperature=temperature, top_k=50, top_p=0.9)
    assert make_request(config, [[1]], **options).sampling == sampling


def test_steps_stay_queued_while_a_token_is_read(driver, tmp_path):
    with LLM(toy := Toy(bundle_of(tmp_path, {CONFIG_FILE: CONFIG.to_bytes()}), driver)) as llm:
        progress = [(toy.ran, toy.queued, driver.counts["cuStreamSynchronize"]) for _ in llm.stream(PROMPTS[3], 6)]
    assert [counts[:2] for counts in progress] == [(1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (6, 6)]
    assert len({counts[2] for counts in progress}) == 1
    assert driver.counts["cuMemFreeHost"] == driver.counts["cuStreamDestroy"] == 1


def test_an_unfinished_stream_keeps_its_turn_and_leaves_nothing_behind(llm):
    stream = llm.stream(PROMPTS[4], 9)
    next(stream)
    with pytest.raises(UsageError, match="unfinished stream"):
        llm.generate(PROMPTS[0], 3)
    answers = []
    other = threading.Thread(target=lambda: answers.append(llm.generate(PROMPTS[2], 5)))
    other.start()
    other.join(0.1)
    assert next(stream) == expected(PROMPTS[4], 2)[1] and not answers
    stream.close()
    other.join()
    assert answers == [expected(PROMPTS[2], 5)]


def test_threads_take_turns(llm):
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda prompt: list(llm.stream(prompt, 20)), PROMPTS * 8))
    assert found == [expected(prompt, 20) for prompt in PROMPTS * 8]


def test_logits_that_are_not_finite_are_an_error(llm):
    with pytest.raises(RunError, match="not finite"):
        llm.generate([[1, 2, 3], [POISON, 2, 3]], 1)
    assert llm.generate(PROMPTS, 2) == [expected(prompt, 2) for prompt in PROMPTS]


def test_a_bad_index_in_a_step_fails_that_answer_and_no_other(llm):
    for prompt in ([1, 2, BAD_INDEX], [POISON, 2, BAD_INDEX]):
        with pytest.raises(RunError, match="out of range"):
            llm.generate(prompt, 3)
    abandoned = llm.stream([1, 2, BAD_INDEX], 3)
    next(abandoned)
    abandoned.close()
    assert llm.generate([1, 2, 3], 3) == expected([1, 2, 3], 3)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "cause"),
    [
        ([], {}, InputError, "The prompt is empty"),
        ([[1], []], {}, InputError, "Prompt 1 is empty"),
        ([1, 256], {}, InputError, "has 256 at position 1"),
        ([[1], [-1]], {}, InputError, "Prompt 1 has -1 at position 0"),
        ([1.0], {}, InputError, "has 1.0 at position 0"),
        ([True], {}, InputError, "has True at position 0"),
        ([[1], 2], {}, InputError, "got a int"),
        (None, {}, InputError, "got a NoneType"),
        ("text", {}, InputError, "without a tokenizer"),
        ([1] * 40, {}, InputError, "its 40 tokens and 1 new exceed max_length=40"),
        ([1] * 30, {"max_new_tokens": 11}, InputError, "its 30 tokens and 11 new"),
        ([None] * 10**6, {}, InputError, "its 1000000 tokens"),
        ([1], {"max_new_tokens": -1}, UsageError, "max_new_tokens=-1"),
        ([1], {"temperature": float("nan")}, UsageError, "temperature=nan"),
        ([1], {"temperature": 1, "top_p": 0}, UsageError, "top_p=0"),
        ([1], {"temperature": 1, "top_k": 2.5}, UsageError, "top_k=2.5"),
        ([1], {"top_k": 5}, UsageError, "do nothing in greedy"),
        ([1], {"seed": -1}, UsageError, "seed=-1"),
        ([1], {"stop_tokens": "end"}, UsageError, "stop_tokens='end'"),
    ],
)
def test_a_mistake_is_found_before_anything_runs(prompts, options, error, cause, tmp_path):
    llm = LLM(toy := Toy(bundle_of(tmp_path, {CONFIG_FILE: CONFIG.to_bytes()})))
    with pytest.raises(error, match=cause):
        llm.generate(prompts, **options)
    assert toy.queued == 0 and not any(toy.rows)


def test_another_kind_of_bundle_is_refused(tmp_path):
    with pytest.raises(BundleError, match="not a language model"):
        LLM(Toy(bundle_of(tmp_path, {})))
    with pytest.raises(BundleError, match="of version 3"):
        LLM(Toy(bundle_of(tmp_path, {CONFIG_FILE: b'{"version": 3}'})))


def test_an_export_is_the_models_own_unless_it_must_compile(tmp_path):
    llm = LLM(toy := Toy(bundle_of(tmp_path, {CONFIG_FILE: CONFIG.to_bytes()})))
    toy.export = lambda *arguments, **options: (arguments, options)
    assert llm.export("out", "triton-server", backend="onnx") == (("out", "triton-server"), {"backend": "onnx"})
    with pytest.raises(UsageError, match="what compile_causal_lm returns"):
        llm.export("out", "onnxruntime-genai")


def test_pieces_of_text_are_whole_characters(tokenizer, tmp_path):
    text = Text(bundle_of(tmp_path, {TOKENIZER_FILE: tokenizer.to_str().encode()}), CONFIG)
    tokens = text.encode("aé 漢😀!")
    assert len(tokens) == 12 and list(text.pieces(text.encode("😀😀x"), tokens)) == list("aé 漢😀!")
    assert "".join(text.pieces([1], tokens[:-2])) == "aé 漢\N{REPLACEMENT CHARACTER}"
    with pytest.raises(InputError, match="not valid Unicode at character 1"):
        text.encode("a\udcff")


def test_an_answer_keeps_the_space_that_joins_it_to_its_prompt(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1, "s": 2}, "s"))
    words.decoder = tokenizers.decoders.Metaspace()
    text = Text(bundle_of(tmp_path, {TOKENIZER_FILE: words.to_str().encode()}), CONFIG)
    assert list(text.pieces([0], [1, 2, 0])) == [" two", "s", " one"]


@pytest.fixture
def byte_fallback(tmp_path):
    """A tokenizer like Llama 2's, and the `Text` that has it."""
    tokenizers = pytest.importorskip("tokenizers")
    decoders, words = tokenizers.decoders, ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁b"]
    model = tokenizers.models.BPE(dict(zip(words, itertools.count())), [("▁", "b")], byte_fallback=True)
    made = tokenizers.Tokenizer(model)
    made.add_special_tokens(["<s>", "</s>"])
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    config = dataclasses.replace(CONFIG, chat_template="<s>{{ messages[0].content }}")
    return made, Text(bundle_of(tmp_path, {TOKENIZER_FILE: made.to_str().encode()}), config)


@pytest.mark.parametrize("prompt", ["a 龘龘", "a😀😀", "a" + "</s>" * 9, "a\N{REPLACEMENT CHARACTER}", "a "])
@pytest.mark.parametrize("answer", [" b b", "龘 b😀  a", "</s> b", " \n b"])
def test_pieces_add_up_to_the_text_after_any_prompt(prompt, answer, byte_fallback):
    _, text = byte_fallback
    tokens = text.encode("</s>" + answer)[2:]
    assert "".join(text.pieces(text.encode(prompt), tokens)) == answer.replace("</s>", "")


def test_bytes_that_form_no_character_spoil_no_other_text(byte_fallback):
    tokenizer, text = byte_fallback
    tokens = [tokenizer.token_to_id(word) for word in ("<0xE9>", "▁b", "▁b")]
    assert "".join(text.pieces(text.encode("a龘"), tokens)) == "\N{REPLACEMENT CHARACTER} b b"


def test_a_prompt_starts_with_one_opening_token(byte_fallback):
    tokenizer, text = byte_fallback
    wanted = [0, tokenizer.token_to_id("▁b")]
    assert text.encode("b") == text.encode("<s> b") == text.encode([{"role": "user", "content": " b"}]) == wanted
    assert text.encode("") == [0] and text.encode("b</s><s> b") == [*wanted, 1, *wanted]


@pytest.mark.parametrize("unit", ["a", " ", "one two ", "漢"])
@pytest.mark.parametrize("as_message", [False, True])
def test_a_huge_prompt_is_refused_from_its_start(unit, as_message, byte_fallback):
    tokenizer, text = byte_fallback
    huge, read = unit * (10**7 // len(unit)), []

    def encode(part, **options):
        read.append(len(part))
        return tokenizer.encode(part, **options)

    text._tokenizer = SimpleNamespace(encode=encode)
    with pytest.raises(InputError, match=r"its 10,000,00\d characters exceed max_length=40"):
        text.encode([{"role": "user", "content": huge}] if as_message else huge)
    assert sum(read) < 10_000


def test_a_long_text_of_few_tokens_is_read_whole(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "one": 1, "two": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    text = Text(bundle_of(tmp_path, {TOKENIZER_FILE: words.to_str().encode()}), CONFIG)
    assert text.encode("one" + " " * 50_000 + "two") == [1, 2]


@pytest.mark.parametrize(
    ("fields", "medium"),
    [
        ({"content": [{"type": "text", "text": "What is it?"}, {"type": "image", "url": "cat.png"}]}, "image"),
        ({"content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}, "image_url"),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "input_audio"),
        ({"content": [{"video": "cat.mp4"}]}, "video"),
        ({"content": "What is it?", "images": ["cat.png"]}, "images"),
        ({"content": ["What is it?", np.zeros((2, 2, 3))]}, "ndarray"),
        ({"content": b"\x89PNG"}, "bytes"),
    ],
)
def test_a_message_that_is_not_all_text_is_refused(fields, medium):
    with pytest.raises(InputError, match=f"Message 1 has content of the type '{medium}'"):
        ChatTemplate("{{ messages[0].content }}", {}).render(
            [{"role": "system", "content": "a"}, {"role": "user"} | fields]
        )


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("<{{ messages[0].content }}>", "<ab>"),
        ("{{ '<' + messages[0].content + '>' }}", "<ab>"),
        ("<{{ messages[0].content if messages[0].content is string }}>", "<ab>"),
        ("{% for part in messages[0].content %}<{{ part.text }}>{% endfor %}", "<a><b>"),
    ],
)
def test_text_in_parts_reaches_any_template(source, wanted):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert ChatTemplate(source, {}).render([{"role": "user", "content": parts, "images": [], "audio": None}]) == wanted


def test_a_tools_result_may_have_any_keys():
    template = ChatTemplate("{{ messages[0].content | tojson }}", {})
    assert template.render([{"role": "tool", "content": {"file": "a.py"}}]) == '{"file": "a.py"}'


def test_text_and_messages_are_answered_in_text(tokenizer, tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}{{ ':' if add_generation_prompt }}"
    config = dataclasses.replace(CONFIG, chat_template=template, special_tokens={"bos_token": "^"})
    llm = LLM(Toy(bundle_of(tmp_path, {CONFIG_FILE: config.to_bytes(), TOKENIZER_FILE: tokenizer.to_str().encode()})))
    ids = tokenizer.encode("^{{ 7 * 7 }}:").ids
    tokens, messages = expected(ids, 6), [{"role": "user", "content": "{{ 7 * 7 }}"}]
    answer = tokenizer.decode(tokens)
    assert llm.generate([messages, "^{{ 7 * 7 }}:", ids], 6) == [answer, answer, tokens]
    assert "".join(llm.stream(messages, 6)) == answer
    assert llm.generate(messages, stop_tokens=[tokens[3]]) == tokenizer.decode(tokens[:3])


def test_a_template_has_what_those_of_the_hub_use():
    source = "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    assert ChatTemplate(source, {}).render([{"role": "é<"}, {"role": "b"}]) == '{"role": "é<"}'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if", "TemplateSyntaxError"),
        (None, "no chat template"),
        ("", "gave no text"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_an_error(source, cause):
    with pytest.raises(InputError, match=cause):
        ChatTemplate(source, {}).render([{"role": "user", "content": "Hello"}])
