import pytest

from scripted import FORCED, Says
from support import tiny_model
from thinking import SIZE, thinking_tokenizer
from tipguard import TipGuard
from tipguard.hf.loading import prompt_ids
from tipguard.hf.texts import exchange

TOKENIZER = thinking_tokenizer()
ASKED = "Where is it?"
WIDTH = len(prompt_ids(TOKENIZER, ASKED))
CALL = '<call>{"name": "find", "arguments": {"a": 1}}</call>'


@pytest.fixture(scope="module")
def guard():
    return TipGuard(tiny_model(vocab_size=SIZE), TOKENIZER, basins=["loop"])


def read(guard, text, **options):
    says = Says(TOKENIZER, WIDTH, text + "<end>", lift=FORCED)
    stream = guard.stream(ASKED, **{"logits_processor": [says], "max_new_tokens": 120} | options)
    assert "".join(stream) == stream.text
    return stream


@pytest.mark.parametrize("hold_back", ["auto", 0, None])
def test_reasoning_is_no_part_of_the_text(guard, hold_back):
    stream = read(guard, "A place, then.</think>\nIn the north.", hold_back=hold_back)
    assert (stream.text, stream.reasoning, stream.tool_calls) == ("In the north.", "A place, then.", [])


def test_a_call_is_parsed_and_a_broken_one_is_text(guard):
    stream = read(guard, f"</think>One moment.{CALL}")
    assert (stream.text, stream.tool_calls) == ("One moment.", [{"name": "find", "arguments": {"a": 1}}])
    stream = read(guard, "</think>One moment.<call>{oh</call> Done.")
    assert (stream.text, stream.tool_calls) == ("One moment.{oh Done.", [])


@pytest.mark.parametrize("hold_back", ["auto", 2, None])
def test_a_circling_thought_is_closed_and_the_answer_comes(guard, hold_back):
    answer, word = TOKENIZER.encode("In the north.<end>"), TOKENIZER.encode(" the")[0]

    def circle_then_answer(ids, scores):
        _, closed, said = TOKENIZER.decode(ids[0, WIDTH:]).partition("</think>\n")
        scores[0, answer[len(TOKENIZER.encode(said))] if closed else word] += FORCED
        return scores

    stream = read(guard, "", logits_processor=[circle_then_answer], hold_back=hold_back)
    assert (stream.text, stream.finish_reason) == ("In the north.", "stop")
    assert [(action.kind, action.basin) for action in stream.report.actions] == [("rewrite", "loop")]


def test_the_template_takes_arguments(guard):
    stream = guard.stream(ASKED, chat_template_kwargs={"enable_thinking": False}, max_new_tokens=3)
    assert "".join(stream) and not stream.reasoning


def test_a_given_reply_is_read_as_the_answer():
    prompt, reply = exchange(TOKENIZER, ASKED, "North.")
    assert TOKENIZER.decode(prompt + reply) == "user:\nWhere is it?<end>assistant:\n<think></think>\nNorth."
