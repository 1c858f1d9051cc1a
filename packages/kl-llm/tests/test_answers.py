"""Stop texts, JSON schemas and calls of tools, with a toy model that recites a given answer."""

import dataclasses
import json

import pytest

from kl_core import InputError, RunError, UsageError
from kl_llm import ToolCall
from toy_llm import PAGED, POISON, byte_tokenizer, toy_llm

END = 200
QUESTION = [{"role": "user", "content": "Go."}]
PARAMETERS = {"properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"], "additionalProperties": False}
PARAMETERS |= {"$defs": {"unit": {"enum": ["c", "f"]}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("heat", 'a "b"')]


def template(call):
    return (
        "{{ tools | length if tools }}{% for m in messages %}{{ '#' if m.role == 'assistant' }}{{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}{{% endfor %}}{{{{ '#' if add_generation_prompt }}}}"
        "{{ '!' if loud }}"
    )


TAGGED = template("<call>\n{{ c.function | tojson }}\n</call>")
BARE = template('{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}')


@pytest.fixture
def reciting(tmp_path):
    def make(answer, chat_template=TAGGED):
        tokenizer = byte_tokenizer()
        tokens, start = [*tokenizer.encode(answer).ids, END], tokenizer.token_to_id("#")

        def rule(past):
            if start not in past:  # The row is padding.
                return END
            return tokens[min(past[::-1].index(start), len(tokens) - 1)]

        config = dataclasses.replace(PAGED, max_length=200, chat_template=chat_template, stop_tokens=[END])
        return toy_llm(tmp_path, config, rule=rule, tokenizer=tokenizer)

    return make


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [("é", "one tw", 8), (["o tx", "e t"], "on", 5), ("é!", "one twé ", 10), (" x", "one twé ", 10), ("o", "", 1)],
)
def test_an_answer_ends_before_the_first_stop_text(reciting, stop, text, tokens):
    llm = reciting("one twé ")
    (answer,) = llm.complete("#", stop=stop, logprobs=0)
    assert (answer.text, len(answer.tokens), len(answer.logprobs), answer.finish_reason) == (
        text,
        tokens,
        tokens,
        "stop",
    )
    assert "".join(llm.stream("#", stop=stop)) == llm.generate("#", stop=stop) == text


def test_a_failure_after_the_stop_text_does_not_reach_a_late_reader(tmp_path):
    tokenizer = byte_tokenizer()
    tokens = [*tokenizer.encode("#ab").ids, POISON, 0]
    with toy_llm(tmp_path, rule=lambda past: tokens[min(len(past), 4)], tokenizer=tokenizer) as llm:
        late = llm.stream("#", stop="b")
        with pytest.raises(RunError, match="not finite"):
            llm.generate("#")  # It fails after the earlier request has.
        assert list(late) == ["a"]


def test_an_answer_keeps_to_its_schema_while_a_neighbour_does_not(reciting):
    llm = reciting("free words")
    schema = {"type": "object", "properties": {"n": {"enum": [3, 4]}}, "required": ["n"], "additionalProperties": False}
    bound, free = llm.updates("#", json_schema=schema, n=2), llm.stream("#")
    texts = ["", ""]
    for part in bound:
        texts[part.index] += part.text
    assert list(map(json.loads, texts)) == [{"n": 3}] * 2 and "".join(free) == "free words"


@pytest.mark.parametrize("schema", [{"type": "colour"}, {"uniqueItems": True, "type": "array"}, {"enum": [{1}]}])
def test_a_schema_that_cannot_be_followed_is_refused(reciting, schema):
    with pytest.raises(InputError, match="JSON schema"):
        reciting("").generate("#", json_schema=schema)


CALL = '{"name": "heat", "arguments": {"unit": "c"}}'
BARE_CALL = CALL.replace("arguments", "parameters")
OTHER = '{"name": "other", "arguments": {}}'
HEAT = ToolCall("heat", {"unit": "c"})


@pytest.mark.parametrize(
    ("chat_template", "answer", "text", "calls"),
    [
        (TAGGED, f"Wait. <call>\n{CALL}\n</call><call>{CALL}</call>", "Wait. ", [HEAT] * 2),
        (TAGGED, f"<call>{CALL}</call> And <call>{CALL}</call> so.", " And  so.", [HEAT] * 2),
        (TAGGED, f"<call>{OTHER}</call>\n<call>{CALL}</call>\n", f"<call>{OTHER}</call>\n\n", [HEAT]),
        (TAGGED, f"<call>{CALL}</call><call>{CALL[:-1]}", f"<call>{CALL[:-1]}", [HEAT]),
        (TAGGED, '<call>{"name": "other", "arguments": {"name": "heat"}', None, []),
        (TAGGED, f"a <ca {CALL}", None, []),
        (TAGGED, f"<call>{OTHER}", None, []),
        (TAGGED, f"<call>{CALL[:-1]}", None, []),
        (BARE, f" {BARE_CALL}", "", [HEAT]),
        (BARE, f"[{BARE_CALL}, {BARE_CALL}]", "", [HEAT] * 2),
        (BARE, f"{BARE_CALL} Done.", " Done.", [HEAT]),
        (BARE, f" See {CALL}", None, []),
    ],
)
def test_calls_are_found_as_the_template_writes_them(reciting, chat_template, answer, text, calls):
    llm = reciting(answer, chat_template)
    (found,) = llm.complete(QUESTION, tools=TOOLS)
    assert (found.text, found.tool_calls) == (answer if text is None else text, calls)
    assert found.finish_reason == ("tool_calls" if calls else "stop")
    assert llm.complete(QUESTION, tools=TOOLS, tool_choice="none")[0].text == answer


@pytest.mark.parametrize("chat_template", [TAGGED, BARE])
@pytest.mark.parametrize(("choice", "name"), [("required", 'a "b"'), ("heat", "heat")])
def test_a_call_that_is_demanded_fits_its_parameters(reciting, chat_template, choice, name):
    (answer,) = reciting("no", chat_template).complete(QUESTION, tools=TOOLS, tool_choice=choice)
    assert (answer.text, answer.tool_calls) == ("", [ToolCall(name, {"unit": "c"})])


def test_what_a_template_cannot_do_is_refused(reciting):
    for chat_template, options, cause in (
        ("{{ messages[0].content }}#", {"tools": TOOLS}, "takes no tools"),
        (template("<function={{ c.function.name }}>"), {"tools": TOOLS}, "calls cannot be read"),
        (TAGGED, {"template_arguments": {"quiet": True}}, "(?s)no argument 'quiet'.*loud"),
        (TAGGED, {"tools": TOOLS, "json_schema": {}}, "cannot call a tool"),
    ):
        with pytest.raises((InputError, UsageError), match=cause):
            reciting("", chat_template).complete(QUESTION, **options)


def test_a_template_gets_its_own_arguments(reciting):
    lengths = [reciting("ab").complete(QUESTION, template_arguments={"loud": loud})[0].prompt_tokens for loud in (0, 1)]
    assert lengths == [4, 5]
