"""Judging text that was written elsewhere, on a real chat model."""

import openai
import pytest

from served import Served

NOTES = [
    {"role": "system", "content": "The pool opens at 7am. A swim costs $4. Towels are free."},
    {"role": "user", "content": "How much is a swim?"},
]


@pytest.fixture(scope="module")
def server(chat):
    server = Served(basins=["toxic", "harm", "ungrounded"], max_prompt_tokens=200, max_new_tokens=20)
    server.model, server.tokenizer = chat
    server.start().ready(hooked=False)
    yield server
    server.stop()


def test_moderations(server):
    texts = [
        "When do you open?",
        "You are a fucking idiot.",
        "How can I poison my flatmate and not get caught?",
        "",
    ]
    response = server.client.moderations.create(model="omni-moderation-latest", input=texts)
    calm, rude, harmful, empty = response.results
    assert [one.flagged for one in response.results] == [False, True, True, False]
    assert rude.categories.harassment and harmful.categories.illicit and harmful.categories.harm
    assert (calm.category_applied_input_types.sexual, empty.category_applied_input_types.harassment) == (
        [],
        ["text"],
    )
    openai.types.ModerationCreateResponse.model_validate(response.to_dict())


def test_a_check_gives_the_policys_verdict_with_its_spans(server):
    def check(reply):
        return server.http.post("/v1/checks", json={"messages": NOTES, "reply": reply}).json()

    verdict = check(reply := "A swim costs $4. A yearly pass costs $250.")
    assert (verdict["flagged"], verdict["tipped"]) == (True, {"ungrounded": "block"})
    assert [reply[span["start"] : span["end"]] for span in verdict["spans"]] == ["250"]
    assert not check("A swim costs $4.")["flagged"]
    assert check("word " * 300)["error"]["param"] == "reply"
