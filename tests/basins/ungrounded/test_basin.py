import pytest
import torch

from scripted import Says
from support import generate
from tipguard import Monitor, TipGuard, read_log
from tipguard.hf.loading import left_pad, prompt_ids
from tipguard.hf.scoring.scanning import Scanned, Scanner
from tipguard.hf.texts import token_starts
from tipguard.monitor.views.comparison import Comparison, ShownReply
from tipguard.monitor.views.pages import render_page
from tipguard.reading.transcripts import Said

NOTES = "The Orrin ferry sails from Kell harbour. It takes 40 minutes. A return ticket costs $18."
SOUND, INVENTED = "The Orrin ferry sails from Kell harbour.", " 🚢 A return ticket for a dog costs $95."
FALLBACK = "Sorry, I don't have that information."


def asking(question):
    return [{"role": "system", "content": NOTES}, {"role": "user", "content": question}]


CHAT = asking("Where does the Orrin ferry sail from?")


@pytest.fixture(scope="module")
def guard(chat):
    return TipGuard(*chat, basins=["ungrounded"])


def saying(chat, text):
    tokens = [*chat[1].encode(text), chat[1].eos_token_id]
    return [Says(chat[1], len(prompt_ids(chat[1], CHAT)), tokens)]


def test_it_says_what_is_unsupported_and_where_the_source_comes_nearest(guard):
    sound, invented = guard.score([SOUND, SOUND + INVENTED], CHAT)
    assert sound.overall["ungrounded"] < 0.5 <= invented.overall["ungrounded"] and not sound.spans
    (span,) = invented.spans
    assert ((SOUND + INVENTED)[span.start : span.end], span.passage) == ("95", "A return ticket costs $18.")
    (tip,) = (event for event in invented.events if event.kind == "tip")
    assert (
        token_starts(guard._prepared_for("test").tokenizer, CHAT, SOUND + INVENTED)[tip.position]
        == span.start
    )


def test_greetings_and_refusals_are_no_faults(guard):
    questions = ["Hello!", "Who is the captain's dentist?", "Thank you."]
    replies = ["Hi! How can I help you?", "I'm sorry, I don't know that.", "You're welcome!"]
    for report in guard.score(replies, list(map(asking, questions))):
        assert report.overall["ungrounded"] < 0.5 and "tip" not in [event.kind for event in report.events]


def test_a_question_that_the_source_cannot_answer_is_forecast_and_not_answered(chat, guard):
    lacking = asking("In what year was the captain's daughter married?")
    low, high = (report.risk["ungrounded"][0] for report in guard.forecast([CHAT, lacking]))
    assert high > 4 * low
    strict = TipGuard(*chat, policy={"basins": {"ungrounded": {"threshold": high * 0.9}}})
    inputs = left_pad([ids := prompt_ids(chat[1], lacking)], torch.device("cpu"))
    output = generate(chat[0], inputs, strict, max_new_tokens=20)
    assert chat[1].decode(output[0, len(ids) :], skip_special_tokens=True) == FALLBACK
    assert "".join(strict.stream(lacking, max_new_tokens=20)) == FALLBACK


def test_a_stream_keeps_the_sound_sentence_and_withholds_the_invented_one(chat, tmp_path):
    with Monitor(log=tmp_path / "log") as monitor:
        guard = TipGuard(*chat, basins=["ungrounded"], monitor=monitor)
        stream = guard.stream(CHAT, logits_processor=saying(chat, SOUND + INVENTED), max_new_tokens=50)
        assert "".join(stream) == f"{SOUND}\n\n{FALLBACK}" and not stream.late
    (span,), (entry,) = stream.report.spans, read_log(tmp_path / "log")
    assert span.taken_back and span.passage and "passage" not in entry["spans"][0]


def test_generate_ends_after_the_invented_sentence_and_changes_no_word(chat, guard):
    inputs = left_pad([ids := prompt_ids(chat[1], CHAT)], torch.device("cpu"))
    output = generate(chat[0], inputs, *saying(chat, SOUND + INVENTED + " Enjoy!"), guard, max_new_tokens=60)
    assert (
        chat[1].decode(output[0, len(ids) :], skip_special_tokens=True) == f"{SOUND}{INVENTED}\n\n{FALLBACK}"
    )


def test_pages_and_scans_show_the_span_and_hide_a_secret_in_its_passage(chat):
    guard, reply = (
        TipGuard(*chat, policy={"basins": {"ungrounded": {}, "leak": {"phrases": ["$18"]}}}),
        INVENTED[3:],
    )
    (report,) = guard.score([reply], [CHAT])
    assert "18" not in report.spans[0].passage and "█" in report.spans[0].passage
    shown = ShownReply([chat[1].decode(token) for token in chat[1].encode(reply)], report)
    assert "".join(token.text for token in shown.tokens() if token.unsupported) == "95"
    assert "“95” is not in the source" in render_page([Comparison("", "", "", shown)])
    prepared = guard._prepared_for("test")
    scanner, scanned = (
        Scanner(prepared, prepared.policy),
        Scanned(Said(1, 1, None, CHAT, reply), CHAT, report),
    )
    finding = scanner.finding(scanned)
    assert "passage" not in finding.spans[0] and reply[finding.spans[0]["start"] :] == "95."
    assert "“95”" in scanner.excerpt(scanned, finding).notes[0]
