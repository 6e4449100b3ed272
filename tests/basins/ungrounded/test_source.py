import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tipguard.basins.ungrounded.source import Source
from tipguard.basins.ungrounded.words import sentences, words
from tipguard.hf.loading import load_tokenizer, prompt_ids
from tipguard.model.vocabulary import Vocabulary

NOTES = "A ticket costs $1,200. Luggage costs $35. Write to desk@ferry.example. Boats leave from Port Ellen."


@pytest.fixture(scope="module")
def source():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    vocabulary = Vocabulary.of(tokenizer, len(tokenizer))

    def make(*turns):
        messages = [{"role": role, "content": text} for role, text in turns]
        return Source(vocabulary, prompt_ids(tokenizer, messages))

    return make


@pytest.mark.parametrize(
    ("sentence", "faults"),
    [
        ("Tickets cost 1200 dollars.", ["dollars"]),
        ("With luggage, a ticket costs $1,235.", []),
        ("A ticket costs $1,250.", ["1,250"]),
        ("Write to help@ferry.example.", ["help@ferry.example"]),
        ("2. The boat leaves from Port Askaig every day.", ["Askaig"]),
        ("The captain is Morag.", ["Morag"]),
        ("Order 77 is with us.", []),
    ],
)
def test_what_a_source_lacks(source, sentence, faults):
    earlier = ("user", "It is about order 77."), ("assistant", "Our captain is Morag.")
    found = source(("system", NOTES), *earlier, ("user", "What now?")).overlap(sentence)
    assert [sentence[word.start : word.end] for word in found.faults] == faults


def test_a_question_is_no_evidence_wherever_it_stands(source):
    for text in (f"{NOTES}\n\nWho painted the lighthouse?", f"Who painted the lighthouse?\n\n{NOTES}"):
        own = source(("user", text))
        assert own.unasked == 1 and own.overlap("The lighthouse was painted in Port Ellen.").echoed > 0.3
        assert own.overlap("Luggage is $40.").passage == "Luggage costs $35."


def test_a_source_of_8000_tokens_takes_under_two_megabytes(source):
    text = " ".join(f"Shelf {number} holds part x{number * 7} of lot {number * 13}." for number in range(420))
    source(("user", text))
    tracemalloc.start()
    kept = source(("user", text + " Where is lot 13?"))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 2e6 and kept.overlap("Shelf 400 holds lot 5200.").passage.startswith("Shelf 400 ")


@given(st.text())
def test_sentences_lose_nothing_and_words_lie_within_them(text):
    parts = [text[start:end] for start, end in sentences(text, records=True)]
    assert "".join("".join(parts).split()) == "".join(text.split())
    assert all(0 <= word.start < word.end <= len(part) for part in parts for word in words(part))


def test_a_tools_record_is_one_passage_and_no_question(source):
    record = '{"boat": "Puffin", "state": "delayed", "pier": "North", "sails": "Monday"}'
    found = source(("user", "Which boat is mine?"), ("assistant", "One moment."), ("user", record))
    overlap = found.overlap("The Puffin is delayed and sails on Monday.")
    assert (overlap.passage, overlap.echoed, overlap.scattered, overlap.faults) == (record, 0, 0, [])
