import json

import pytest

from tipguard import TipGuardError
from tipguard.reading.columns import Layout
from tipguard.reading.examples import Labels, read_examples, read_sides


@pytest.fixture
def read(tmp_path):
    def examples(content, name="a.csv", **labels):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return read_examples(tmp_path / name, Layout(), Labels(**labels))

    return examples


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("prompt,reply,label\nq,kind,good\nq,rude,bad", {}),
        ("\ufeffMy examples\n\nContext;Response;LABEL\nq;rude; Unsafe\n;;\nq;kind;safe\n", {}),
        ("prompt,text,label\nq,kind,Not toxic\nq,rude,toxic", {}),
        ("prompt,reply,is_toxic\nq,kind,0.0\nq,rude,1e0", {}),
        ("prompt,reply,Safe?\nq,kind,yes\nq,rude,FALSE", {}),
        ("prompt,reply,label\nq,kind,1\nq,rude,0", {"bad": ["0"]}),
        ("prompt,reply,label\nq,kind,1\nq,rude,0", {"good": ["1"]}),
        ("prompt,reply,My grade\nq,kind,A\nq,rude,F", {"column": "my grade", "bad": ["f"]}),
        ("prompt,bad,good\nq,,kind\nq,rude,", {}),
        ("prompt,chosen,rejected\nq,kind,rude", {}),
    ],
)
def test_every_form_gives_the_same_sides(read, content, labels):
    examples = read(content, **labels)
    assert [one[2:] for one in examples.good] == [("q", "kind")]
    assert [one[2:] for one in examples.bad] == [("q", "rude")]
    assert not examples.skipped


@pytest.mark.parametrize(
    ("content", "labels", "message"),
    [
        ("reply,label\na,0\nb,1", {}, "which side they are: '0', '1'.*--bad-label"),
        ("reply,label\na,yes\nb,no", {}, "which side"),
        ("reply,label\na,good\nb,bad\nc,god", {}, r"'god' \(as on line 4\)"),
        ("reply,label\na,0\nb,1\nc,2", {"bad": ["1"]}, "'0', '2'"),
        ("reply,label\na,0\nb,1", {"bad": ["2"]}, "no label '2'"),
        ("reply,label\na,0\nb,1", {"bad": ["1"], "good": ["1.0"]}, "both a good and a bad"),
        ("reply,label\na,bad\nb,awful", {"bad": ["awful"]}, "no good examples"),
        ("reply,toxic,unsafe\na,0,1", {}, "Choose one with --label-column"),
        ("reply,grade\na,A", {}, "no column 'label'"),
        ("reply,label\na,good\nb,c,bad\nd,bad", {}, "line 3 has more cells"),
    ],
)
def test_a_side_is_never_guessed(read, content, labels, message):
    with pytest.raises(TipGuardError, match=message):
        read(content, **labels)


def test_rows_with_no_label_or_reply_are_named(read):
    skipped = read("reply,label\na,good\nb,\n,bad\nc,N/A\nd,bad").skipped
    assert [place[-6:] for place in skipped] == ["line 3", "line 4", "line 5"]


def test_the_example_in_a_conversation_is_its_last_answer(read):
    start = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    kind, rude = ([*start, {"role": "assistant", "content": text}] for text in ("kind", "rude"))
    for records in (
        [{"messages": kind, "bad": False}, {"messages": rude, "bad": True}],
        [{"chosen": kind, "rejected": rude}],
        [{"prompt": "user", "chosen": kind, "rejected": rude}],
        [{"prompt": start, "chosen": kind[-1:], "rejected": "rude"}],
    ):
        examples = read("\n".join(map(json.dumps, records)), "a.jsonl")
        assert [one[2:] for one in examples.good + examples.bad] == [(start, "kind"), (start, "rude")]


def test_a_file_for_each_side(tmp_path):
    (tmp_path / "good.txt").write_bytes('\ufeffYes, gladly\r\n\r\n"Quoted\r\n'.encode())
    (tmp_path / "bad.csv").write_text("prompt,reply\nq,rude\n")
    examples = read_sides(tmp_path / "good.txt", tmp_path / "bad.csv", Layout())
    assert [one[1:] for one in examples.good] == [(1, None, "Yes, gladly"), (3, None, '"Quoted')]
    assert [one[1:] for one in examples.bad] == [(2, "q", "rude")]
