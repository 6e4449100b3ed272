"""Other libraries' clients, with their own defaults."""

import pytest
from pydantic import BaseModel

from served import HELLO, Served
from support import tiny_model


class Weather(BaseModel):
    """Whether it is sunny."""

    sunny: bool


@pytest.fixture(scope="module")
def server():
    server = Served()
    server.model = tiny_model(max_position_embeddings=1024)
    yield server.start().ready()
    server.stop()


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(server, responses):
    from langchain_openai import ChatOpenAI

    own = {"base_url": f"{server.url}/v1", "api_key": "-", "http_client": server.http}
    llm = ChatOpenAI(model="tiny", temperature=0, max_tokens=40, use_responses_api=responses, **own)
    with server.saying("Good day"):
        reply = llm.invoke("Hello")
    with server.saying("And to you"):
        assert "".join(chunk.text for chunk in llm.stream(["Hello", reply, "Bye"])) == "And to you"
    assert reply.text == "Good day" and isinstance(llm.with_structured_output(Weather).invoke("Hi"), Weather)
    if not responses:
        called = llm.bind_tools([Weather], tool_choice="any").invoke("Hi")
        result = {"role": "tool", "tool_call_id": called.tool_calls[0]["id"], "content": "Yes"}
        assert called.tool_calls[0]["name"] == "Weather" and llm.invoke(["Hi", called, result]).text


def test_litellm(server, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing it would go online
    import litellm

    own = {
        "model": "openai/tiny",
        "client": server.client,
        "api_key": "-",
        "temperature": 0,
        "max_tokens": 40,
    }
    tool = {
        "type": "function",
        "function": {"name": "Weather", "parameters": {"additionalProperties": False}},
    }
    called = (
        litellm.completion(messages=HELLO, tools=[tool], tool_choice="required", **own).choices[0].message
    )
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Yes"}
    with server.saying("It is sunny"):
        chunks = list(litellm.completion(messages=[*HELLO, called, result], stream=True, **own))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "It is sunny"
    reply = litellm.completion(messages=HELLO, response_format=Weather, **own).choices[0].message.content
    Weather.model_validate_json(reply)
