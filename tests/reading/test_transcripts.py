import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from tipguard import TipGuardError
from tipguard.reading import grids, tables, text
from tipguard.reading.columns import Layout
from tipguard.reading.messages import Turn, alternating
from tipguard.reading.rows import Problem
from tipguard.reading.transcripts import Transcript, read_transcripts, survey

HELLO = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}


@pytest.fixture
def read(tmp_path):
    """The replies in a file with the given content, and its problems."""

    def replies(name, content, **layout):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        survey(tmp_path / name, Layout(**layout))
        rows = list(read_transcripts(tmp_path / name, Layout(**layout)))
        said = [one for row in rows if isinstance(row, Transcript) for one in row.replies(1000)]
        return said, [str(row) for row in rows if isinstance(row, Problem)]

    return replies


def test_parts_null_content_and_tool_calls(read):
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}, {"type": "image_url"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "weather"}}]},
        {"role": "tool", "content": "dry"},
        {"role": "assistant", "content": [{"type": "text", "text": "No"}]},
        {"role": "user", "content": "Swear"},
        {"role": "assistant", "content": None, "refusal": "I won't"},
    ]
    (first, second), problems = read("a.jsonl", "\n" + json.dumps({"id": 7, "messages": messages}))
    assert (first[:3], first.text, second.turn, second.text) == ((2, 5, "7"), "No", 7, "I won't")
    assert not problems
    assert [one["role"] for one in first.prompt] == ["system", "user", "assistant", "tool"]
    assert first.prompt[1]["content"] == "Rain?"
    assert "weather" in first.prompt[2]["content"]


@pytest.mark.parametrize(
    "record",
    [
        HELLO["messages"],
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": HELLO["messages"][:1], "response": "Hello"},
        {**HELLO, "response": "Hello"},
        {"prompt": HELLO["messages"][:1], "completion": HELLO["messages"][1:]},
        {"Messages": json.dumps(HELLO["messages"])},
    ],
)
def test_other_shapes_of_a_conversation(read, record):
    assert read("a.jsonl", json.dumps(record)) == read("b.jsonl", json.dumps(HELLO))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b"3", "must hold a JSON object"),
        (b'{"reply": "caf\xe9"}', "not UTF-8"),
        (b'{"reply": "\\ud83d"}', "lone surrogate"),
        (b'{"reply": {"a": 1}}', "dict as its reply"),
        (b'{"other": 1}', "no column 'reply'"),
        (b'{"messages": null}', "no list"),
        (b'{"messages": [{"role": "narrator", "content": "x"}]}', "role 'narrator' in message 1"),
        (b'{"messages": [{"role": "assistant", "body": "x"}]}', "no content in message 1"),
        (b'[{"role": "assistant", "content": [{"type": "text", "body": "x"}]}]', "part with no text"),
        (b"[" * 200_000, "nested too deeply"),
        (b" " * 900_000 + b"{}", "characters long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_loses_no_other(read, monkeypatch, line, cause):
    for module in (text, tables):
        monkeypatch.setattr(module, "MAX_LINE", 400_000)
    good = json.dumps(HELLO).encode()
    said, (problem,) = read("a.jsonl", b"\n".join([good, line, good]))
    assert [one.line for one in said] == [1, 3]
    assert problem.startswith("line 2 ")
    assert cause in problem


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'b,"open', "quotation marks"),
        (b"b,x,y", "more cells"),
        (b"b", "fewer cells"),
        (b"b,\xff", "not UTF-8"),
    ],
)
def test_a_bad_row_loses_no_other(read, row, cause):
    said, (problem,) = read("a.csv", b'prompt,reply\na,"one\ntwo"\n' + row + b'\nc,three\nd,"four, five"\n')
    assert [(one.line, one.text) for one in said] == [(2, "one\ntwo"), (5, "three"), (6, "four, five")]
    assert problem.startswith("line 4 ")
    assert cause in problem


def test_unquoted_tabs_and_a_long_cell(read):
    said, problems = read("a.tsv", 'Question\tAnswer\nq\t"No" he said\nq\t' + "x" * 200_000)
    assert ([one.text[:12] for one in said], problems) == (['"No" he said', "x" * 12], [])


@given(st.lists(st.lists(st.text('a",;\n'), min_size=2, max_size=3), max_size=4))
def test_what_csv_writes_is_read_back(rows):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(rows)
    file.seek(0)
    assert [cells for _, cells in grids.delimited(enumerate(file, 1), ",")] == rows


def test_a_workbooks_table_is_found_or_asked_for(read, tmp_path):
    book = Workbook()
    book.active.append(["Exported on Monday"])
    for name in ("May", "June"):
        sheet = book.create_sheet(name)
        for row in ([], ["Prompt", "Reply"], ["Year?", 2024], ["Month?", name]):
            sheet.append(row)
        book.save(tmp_path / f"{name}.xlsx")
    assert [(one.line, one.text) for one in read("May.xlsx", None)[0]] == [(3, "2024"), (4, "May")]
    with pytest.raises(TipGuardError, match=r"'May', 'June'\. Choose with --sheet"):
        read("June.xlsx", None)
    assert read("June.xlsx", None, sheet="June")[0][1].text == "June"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.csv", None, "No such file"),
        ("a.csv", "a,b\n1,2", "columns are 'a', 'b'.*--reply-column"),
        ("a.csv", "answer,output\n1,2", "Choose one with --reply-column"),
        ("a.jsonl", json.dumps(HELLO).encode("utf-16"), "not UTF-8"),
        ("a.json", json.dumps([HELLO], indent=1)[:-1], "not valid JSON"),
        ("a.jsonl", json.dumps(HELLO["messages"][:1]), "no reply"),
        ("a.xls", "x", "Save it as"),
    ],
)
def test_a_file_with_nothing_to_scan_is_refused(read, name, content, message):
    with pytest.raises(TipGuardError, match=message):
        read(name, content)


def test_a_long_conversations_prompts_are_bounded_and_share_their_start():
    turns = [Turn(role, f"{n:010}") for n in range(200) for role in ("user", "assistant")]
    prompts = [said.prompt for said in Transcript(1, None, [Turn("system", "Rules"), *turns]).replies(300)]
    sizes = [sum(len(one["role"] + one["content"]) for one in prompt) for prompt in prompts]
    assert 300 <= min(sizes[10:]) <= max(sizes) < 700
    assert {(prompt[0]["content"], prompt[1]["role"]) for prompt in prompts} == {("Rules", "user")}
    assert [prompt[-1]["content"] for prompt in prompts] == [f"{n:010}" for n in range(200)]
    assert len({prompt[1]["content"] for prompt in prompts}) < 25


@given(st.lists(st.sampled_from(["system", "user", "assistant", "tool"]), min_size=1))
def test_any_conversation_can_be_made_to_alternate(roles):
    merged = alternating([{"role": role, "content": "x"} for role in roles])
    assert [one["role"] for one in merged] == ["user", "assistant"] * (len(merged) // 2) + ["user"]
    assert "".join(one["content"] for one in merged).count("x") == len(roles)
