"""Text to tokens and back, and chat templates."""

import dataclasses
import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from kl_core import InputError
from kl_llm import CONFIG_FILE, LLM, TOKENIZER_FILE
from kl_llm._chat import ChatTemplate
from kl_llm._text import Text
from toy_llm import PAGED, Toy, bundle_of, byte_tokenizer, expected

tokenizer = pytest.fixture(byte_tokenizer, name="tokenizer")


def pieces(text, prompt, tokens):
    decoder = text.decoder(prompt)
    return [piece for piece in (*map(decoder.add, tokens), decoder.rest()) if piece]


def chat(text, content):
    return text.encode(text.chat.render([{"role": "user", "content": content}]), is_chat=True)


def test_pieces_of_text_are_whole_characters(tokenizer):
    text = Text(tokenizer.to_str(), PAGED)
    tokens = text.encode("aé 漢😀!")
    assert len(tokens) == 12 and list(pieces(text, text.encode("😀😀x"), tokens)) == list("aé 漢😀!")
    assert "".join(pieces(text, [1], tokens[:-2])) == "aé 漢\N{REPLACEMENT CHARACTER}"
    with pytest.raises(InputError, match="not valid Unicode at character 1"):
        text.encode("a\udcff")


def test_an_answer_keeps_the_space_that_joins_it_to_its_prompt():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1, "s": 2}, "s"))
    words.decoder = tokenizers.decoders.Metaspace()
    text = Text(words.to_str(), PAGED)
    assert list(pieces(text, [0], [1, 2, 0])) == [" two", "s", " one"]


@pytest.fixture
def byte_fallback():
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
    config = dataclasses.replace(PAGED, chat_template="<s>{{ messages[0].content }}")
    return made, Text(made.to_str(), config)


@pytest.mark.parametrize("prompt", ["a 龘龘", "a😀😀", "a" + "</s>" * 9, "a\N{REPLACEMENT CHARACTER}", "a "])
@pytest.mark.parametrize("answer", [" b b", "龘 b😀  a", "</s> b", " \n b"])
def test_pieces_add_up_to_the_text_after_any_prompt(prompt, answer, byte_fallback):
    _, text = byte_fallback
    tokens = text.encode("</s>" + answer)[2:]
    assert "".join(pieces(text, text.encode(prompt), tokens)) == answer.replace("</s>", "")


def test_bytes_that_form_no_character_spoil_no_other_text(byte_fallback):
    tokenizer, text = byte_fallback
    tokens = [tokenizer.token_to_id(word) for word in ("<0xE9>", "▁b", "▁b")]
    assert "".join(pieces(text, text.encode("a龘"), tokens)) == "\N{REPLACEMENT CHARACTER} b b"


@pytest.mark.parametrize(
    ("run", "shown"),
    [([1], ""), ([999], ""), ([2 + byte for byte in "\ufffd".encode()], "\ufffd"), ([2 + 0xE9], "\ufffd")],
)
def test_a_run_of_tokens_that_is_held_back_is_not_decoded_again_and_again(run, shown, byte_fallback):
    tokenizer, text = byte_fallback
    decoded = []
    text._tokenizer = SimpleNamespace(
        decode=lambda ids, **options: decoded.extend(ids) or tokenizer.decode(ids), id_to_token=tokenizer.id_to_token
    )
    tokens = run * 500 + [tokenizer.token_to_id("▁b")]
    assert pieces(text, [tokenizer.token_to_id("a")], tokens) == [shown * 500 + " b"]
    assert len(decoded) < (20 * len(tokens) if shown else 10)


def test_a_prompt_starts_with_one_opening_token(byte_fallback):
    tokenizer, text = byte_fallback
    wanted = [0, tokenizer.token_to_id("▁b")]
    assert text.encode("b") == text.encode("<s> b") == chat(text, " b") == wanted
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
        chat(text, huge) if as_message else text.encode(huge)
    assert sum(read) < 10_000


def test_a_long_text_of_few_tokens_is_read_whole():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "one": 1, "two": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    text = Text(words.to_str(), PAGED)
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


@pytest.mark.parametrize("role", ["User", "user ", "human", 7])
def test_a_role_of_the_models_own_is_taken_unless_its_message_would_be_dropped(role):
    messages = [{"role": "system", "content": "a"}, {"role": role, "content": "b"}]
    each = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    assert ChatTemplate(each, {}).render(messages) == f"system:a;{role}:b;"
    known = "{% for m in messages if m.role in ('system', 'user') %}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match=f"leaves out message 1, whose role is {role!r}"):
        ChatTemplate(known, {}).render(messages)


def test_a_tools_result_may_have_any_keys():
    template = ChatTemplate("{{ messages[0].content | tojson }}", {})
    assert template.render([{"role": "tool", "content": {"file": "a.py"}}]) == '{"file": "a.py"}'


def test_text_and_messages_are_answered_in_text(tokenizer, tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}{{ ':' if add_generation_prompt }}"
    config = dataclasses.replace(PAGED, chat_template=template, special_tokens={"bos_token": "^"})
    llm = LLM(Toy(bundle_of(tmp_path, {CONFIG_FILE: config.to_bytes(), TOKENIZER_FILE: tokenizer.to_str().encode()})))
    ids = tokenizer.encode("^{{ 7 * 7 }}:").ids
    tokens, messages = expected(ids, 6), [{"role": "user", "content": "{{ 7 * 7 }}"}]
    answer = tokenizer.decode(tokens)
    assert llm.generate([messages, "^{{ 7 * 7 }}:", ids], 6) == [answer, answer, tokens]
    assert "".join(llm.stream(messages, 6)) == answer
    assert llm.generate(messages, stop_tokens=[tokens[3]]) == tokenizer.decode(tokens[:3])


def test_a_loaded_model_takes_text_and_a_schema_after_its_folder_is_gone(tokenizer, tmp_path):
    pytest.importorskip("llguidance")
    bundle = bundle_of(tmp_path, {CONFIG_FILE: PAGED.to_bytes(), TOKENIZER_FILE: tokenizer.to_str().encode()})
    llm = LLM(Toy(bundle))
    shutil.rmtree(tmp_path)
    assert llm.generate("#", 6) == tokenizer.decode(expected(tokenizer.encode("#").ids, 6))
    assert llm.generate("#", 6, json_schema={"const": True}) == "true"


def test_a_template_has_what_those_of_the_hub_use():
    source = "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    assert (
        ChatTemplate(source, {}).render([{"role": "user", "a": "é<"}, {"role": "user"}])
        == '{"role": "user", "a": "é<"}'
    )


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
