import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from served import a_reply
from tipguard import TipGuardError
from tipguard.monitor.eventlog import EventLog, read_log

SAMPLE = Path(__file__).with_name("data") / "events-v1.jsonl"


def write(path, numbers, max_bytes=10**6, backups=3):
    log = EventLog(path, max_bytes, backups, private=False)
    for number in numbers:
        log({"version": 1, "id": number})


def numbers(path):
    return [entry["id"] for entry in read_log(path)]


def test_the_version_1_sample_opens_and_todays_entries_have_its_fields():
    plain, stopped = read_log(SAMPLE)
    assert (plain["stopped_by"], stopped["stopped_by"]) == (None, "loop")
    assert stopped["events"][-1]["kind"] == "tip"
    assert len(stopped["risk"]["loop"]) == len(stopped["tokens"]) == stopped["length"]
    assert plain.keys() <= a_reply().entry(with_text=False).keys()
    assert stopped.keys() <= a_reply().entry(with_text=True).keys()


@settings(max_examples=15)
@given(st.integers(1, 30), st.integers(1, 120), st.integers(1, 12))
def test_rotation_keeps_the_newest_entries_in_order(count, max_bytes, backups):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.jsonl")
        write(path, range(10, 10 + count), max_bytes, backups)
        per_file = max(max_bytes // len('{"version":1,"id":10}\n'), 1)
        kept = min(count, backups * per_file + (count - 1) % per_file + 1)
        assert numbers(path) == list(range(10, 10 + count))[-kept:]


@pytest.mark.parametrize("lost", [2, 8, 15, 19])
def test_a_torn_line_costs_only_itself(tmp_path, lost):
    path = tmp_path / "events.jsonl"
    write(path, [1, 2])
    path.write_bytes(path.read_bytes()[:-lost])
    assert numbers(path) == [1]
    write(path, [3])
    assert numbers(path) == [1, 3]


def test_a_log_that_was_moved_away_is_begun_again(tmp_path):
    log = EventLog(path := tmp_path / "events.jsonl", 1000, 1, private=False)
    log({"version": 1, "id": 1})
    path.rename(f"{path}.1")
    assert numbers(path) == [1]
    log({"version": 1, "id": 2})
    assert numbers(path) == [1, 2]


def test_a_log_saved_by_an_editor_reads_the_same(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert list(read_log(path)) == list(read_log(SAMPLE))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (json.dumps({"version": 2}), "Line 2 .* version 2 .* Upgrade"),
        ("name,risk", "Line 2 .* not an event log"),
        ("[" * 10**5, "Line 2 .* not an event log"),
        ('{"risk": 1}', "Line 2 .* not an event log"),
        ('{"version":1,"id":1},', "Line 2 .* not an event log"),
    ],
    ids=["newer", "csv", "nested", "other json", "more than an entry"],
)
def test_other_lines_are_refused(tmp_path, line, complaint):
    (path := tmp_path / "events.jsonl").write_text(f'{{"version":1}}\n{line}\n')
    with pytest.raises(TipGuardError, match=complaint):
        list(read_log(path))


def test_bad_paths_are_refused_at_once(tmp_path):
    with pytest.raises(TipGuardError, match="Cannot read"):
        list(read_log(tmp_path / "missing.jsonl"))
    with pytest.raises(TipGuardError, match="Cannot write"):
        write(tmp_path, [])
    for content in ("my notes", "\n" * 20 + "my notes", '{"version":3,"mine":true}'):
        (notes := tmp_path / "notes.txt").write_text(content)
        with pytest.raises(TipGuardError, match="not an event log"):
            write(notes, [1])
        assert notes.read_text() == content
