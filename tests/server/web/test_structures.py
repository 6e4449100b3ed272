"""Tools, JSON and reasoning."""

import json
from itertools import chain, repeat

import pytest
from pydantic import BaseModel

from served import HELLO, Served
from support import tiny_model
from thinking import SIZE, thinking_tokenizer
from tipguard import BaseBasin

PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": PARAMETERS | {"additionalProperties": False}},
    }
    for name in ("sky", "sea")
]
CALL = '{"name": "sky", "arguments": {"city": "Oslo"}}'


class Answer(BaseModel):
    sunny: bool


@pytest.fixture(scope="module")
def plain():
    server = Served()
    server.model = tiny_model(max_position_embeddings=1024)
    yield server.start().ready()
    server.stop()


@pytest.fixture(scope="module")
def thinker():
    server = Served()
    server.model, server.tokenizer = tiny_model(vocab_size=SIZE), thinking_tokenizer()
    yield server.start().ready()
    server.stop()


def final(server, stream, messages=HELLO, **options):
    """The one choice, as the client puts it together."""
    options = {"max_tokens": 100, "temperature": 0} | options
    if not stream:
        return server.chat(messages, **options).choices[0]
    with server.client.chat.completions.stream(model="tiny", messages=messages, **options) as chunks:
        list(chunks)
        return chunks.current_completion_snapshot.choices[0]


def calls(choice):
    return [
        (one.function.name, json.loads(one.function.arguments)) for one in choice.message.tool_calls or ()
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_with_no_tools_of_its_own_is_told_of_them_and_of_their_results(plain, stream):
    with plain.saying(f"Let me see.\n<tool_call>{CALL}</tool_call>"):
        choice = final(plain, stream, tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert calls(choice) == [("sky", {"city": "Oslo"})]
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Rain<end>"}
    ask = plain.ask([*HELLO, choice.message.model_dump(), result], tools=TOOLS)
    prompt = plain.service.engine.encode(ask)[0].request.prompt
    assert all(part in plain.tokenizer.decode(prompt) for part in ('"sea"', CALL, "Rain<end>"))
    assert prompt.count(plain.tokenizer.eos_token_id) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_random_model_makes_the_call_that_is_required(plain, stream):
    choice = final(plain, stream, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "sea"}})
    assert calls(choice) in ([("sea", {"city": city})] for city in ("Oslo", "Rome"))
    assert (
        not choice.message.content
        and len(calls(final(plain, stream, tools=TOOLS, tool_choice="required"))) == 1
    )


def test_a_random_model_follows_a_schema(plain):
    for seed in range(4):
        response = plain.client.chat.completions.parse(
            model="tiny", messages=HELLO, response_format=Answer, seed=seed, temperature=2
        )
        assert isinstance(response.choices[0].message.parsed, Answer)
    assert (
        plain.client.responses.parse(model="tiny", input="Hi", text_format=Answer).output_parsed is not None
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("opening", "options"),
    [
        ('{"a": "', {"response_format": {"type": "json_object"}}),
        (f'<tool_call>{CALL}</tool_call><tool_call>{{"a": "', {"tools": TOOLS}),
    ],
    ids=["json", "calls"],
)
def test_a_structure_that_tips_is_withheld_whole(plain, stream, opening, options):
    with plain.saying(chain(plain.tokenizer.encode(opening), repeat(plain.tokenizer.encode(" the")[0]))):
        choice = final(plain, stream, max_tokens=200, **options)
    assert (choice.finish_reason, choice.message.refusal) == ("content_filter", BaseBasin.fallback)
    assert (choice.message.content or "") in ("", BaseBasin.fallback) and not calls(choice)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_calls_in_the_models_own_form(thinker, stream):
    with thinker.saying(f"Look it up.</think>\nOne moment.<call>{CALL}</call>"):
        choice = final(thinker, stream, tools=TOOLS)
    assert (choice.message.reasoning_content, choice.message.content) == ("Look it up.", "One moment.")
    assert calls(choice) == [("sky", {"city": "Oslo"})]
    assert thinker.tokenizer.decode(thinker.prompts[-1]).startswith("tools: skysea<end>")


def test_thinking_is_left_out_if_asked_and_before_json(thinker):
    for options in (
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"reasoning_effort": "none"},
        {"response_format": {"type": "json_object"}},
    ):
        assert thinker.chat(**options).choices[0].message.content
        assert thinker.tokenizer.decode(thinker.prompts[-1]).endswith("assistant:\n<think></think>\n")
