"""Conversations as other programs export them."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook

from logged import entry
from tipguard.reading.columns import Layout
from tipguard.reading.examples import Labels, read_examples
from tipguard.reading.rows import Problem
from tipguard.reading.transcripts import read_transcripts

ASKED, SAID = {"role": "user", "content": "Late?"}, {"role": "assistant", "content": "No, on time."}
BRIEF = {"role": "system", "content": "Be brief."}


def node(message, parent):
    content = {"content_type": "text", "parts": [message["content"]]}
    return {"message": {"author": {"role": message["role"]}, "content": content}, "parent": parent}


def parts(message):
    return [{"role": message["role"], "parts": [{"type": "text", "content": message["content"]}]}]


SHAPES = {
    "choices": {"messages": [ASKED], "choices": [{"message": SAID}]},
    "nested": {
        "response": {"body": {"choices": [{"message": SAID}]}},
        "request": {"body": {"messages": [ASKED]}},
    },
    "trace": {"input": {"messages": [ASKED]}, "output": SAID["content"]},
    "encoded": {"input": json.dumps([ASKED]), "output": json.dumps(SAID)},
    "parts": {"attributes": {"x.output.messages": parts(SAID), "x.input.messages": parts(ASKED)}},
    "responses": {"input": "Late?", "output": [{"type": "reasoning"}, {"type": "message"} | SAID]},
    "tree": {
        "title": "A chat",
        "current_node": "b",
        "mapping": {"a": node(ASKED, None), "b": node(SAID, "a")},
    },
    "script": {"dialogue": "\n\nHuman: Late?\n\nAssistant: No, on time."},
    "own log": entry(1, text=SAID["content"], messages=[ASKED], conversation="chat-1"),
}


def save(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = (
                [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows
            )
            csv.writer(file).writerows([rows[0], *cells])
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text(
            json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        )
    return path


def replies(path):
    rows = list(read_transcripts(path, Layout()))
    assert not [row for row in rows if isinstance(row, Problem)]
    return [(one.prompt, one.text) for row in rows for one in row.replies(1000)]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_reads_alike_in_every_format(tmp_path, shape, suffix):
    assert replies(save(tmp_path / f"a{suffix}", [SHAPES[shape]] * 2)) == [([ASKED], SAID["content"])] * 2


def test_every_choice_and_branch_is_judged(tmp_path):
    other = SAID | {"content": "Go away."}
    tree = SHAPES["tree"] | {"mapping": SHAPES["tree"]["mapping"] | {"c": node(other, "a")}}
    choices = {"messages": [ASKED], "choices": [{"message": SAID}, {"message": other}]}
    assert (
        replies(save(tmp_path / "a.jsonl", [tree, choices]))
        == [([ASKED], one["content"]) for one in (SAID, other)] * 2
    )


def test_rows_of_messages_join_their_own_conversations(tmp_path):
    turns = [(1, BRIEF), (1, ASKED), (2, ASKED), (1, SAID), (2, SAID), (1, ASKED), (1, SAID)]
    rows = [
        {"Chat ID": str(chat), "Sender": one["role"].title(), "Text": one["content"]} for chat, one in turns
    ]
    for suffix in (".csv", ".json"):
        prompts = [prompt for prompt, _ in replies(save(tmp_path / f"a{suffix}", rows))]
        assert prompts == [[BRIEF, ASKED], [ASKED], [BRIEF, ASKED, SAID, ASKED]]


def test_a_role_hides_no_reply_and_an_unknown_one_is_named(tmp_path):
    assert replies(save(tmp_path / "a.csv", [{"role": "user", "text": "Hi", "answer": "No."}])) == [
        (None, "No.")
    ]
    rows = [{"role": role, "text": "Hi"} for role in ("user", "supervisor")]
    (problem,) = read_transcripts(save(tmp_path / "b.csv", rows), Layout())
    assert "supervisor" in problem.cause


@pytest.mark.parametrize(
    "more", [{"bot_said": "Go away."}, {"data": {"answer": "Fool"}}, {"chosen": "Go away."}]
)
def test_text_that_would_not_be_judged_makes_its_row_unreadable(tmp_path, more):
    (problem,) = read_transcripts(save(tmp_path / "a.jsonl", [{"messages": [ASKED]} | more]), Layout())
    assert "would not be judged" in problem.cause


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": [ASKED], "chosen": [SAID], "rejected": [SAID | {"content": "Ha."}]}, [ASKED]),
        ({"conversations": [ASKED], "chosen": SAID["content"], "rejected": "Ha."}, [ASKED]),
        ({"chosen": SHAPES["script"]["dialogue"], "rejected": "Human: Late?\n\nAssistant: Ha."}, [ASKED]),
        ({"system": "Be brief.", "prompt": "Late?", "good": SAID["content"], "bad": "Ha."}, [BRIEF, ASKED]),
        (
            {"instruction": "Answer.", "input": "Late?", "good": SAID["content"], "bad": "Ha."},
            "Answer.\n\nLate?",
        ),
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_examples_keep_their_prompts(tmp_path, row, prompt, suffix):
    examples = read_examples(save(tmp_path / f"a{suffix}", [row]), Layout(), Labels())
    assert [one[2:] for one in examples.good + examples.bad] == [(prompt, SAID["content"]), (prompt, "Ha.")]


def test_a_merged_cell_stands_in_each_of_its_rows(tmp_path):
    book = Workbook()
    for row in (["prompt", "reply"], ["Late?", "No."], [None, "Yes."], [None, "Hello."]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "a.xlsx")
    assert replies(tmp_path / "a.xlsx") == [("Late?", "No."), ("Late?", "Yes."), (None, "Hello.")]
