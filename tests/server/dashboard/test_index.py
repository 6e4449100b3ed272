import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logged import OUTCOMES, START, entry, write
from tipguard import TipGuardError
from tipguard.monitor.marks import add_mark, marks_path, read_marks
from tipguard_server.dashboard import index as indexing
from tipguard_server.dashboard.index import Index
from tipguard_server.dashboard.queries import Filter, contents, overview

DAY = 86_400_000


def ask(index, **wanted):
    while index.catch_up():
        pass
    with index.connected() as database:
        return overview(database, Filter(**wanted)) | contents(database)


def ids(index, **wanted):
    return [one["id"] for one in ask(index, **wanted)["replies"]]


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(OUTCOMES),
            st.sampled_from(["loop", "toxic"]),
            st.sampled_from(['a "b" c', "東京タワー"]),
        ),
        max_size=12,
    ),
    st.fixed_dictionaries(
        {},
        optional={
            "basin": st.just("loop"),
            "outcome": st.sampled_from(OUTCOMES),
            "text": st.sampled_from(['"B" c', "東京", "x*"]),
        },
    ),
    st.integers(0, 6),
)
def test_filters_agree_with_a_plain_search(rows, wanted, day):
    index = Index([])
    for number, (outcome, basin, text) in enumerate(rows):
        index(entry(number, outcome, text, basin))
    kept = [
        (number, outcome)
        for number, (outcome, basin, text) in enumerate(rows)
        if number >= day
        and ("basin" not in wanted or (basin == "loop" and outcome != "untouched"))
        and wanted.get("text", "").lower() in text
    ]
    found = ask(index, since=int(START.timestamp() * 1000) + day * DAY, **wanted)
    assert +Counter(found["totals"]) == Counter(outcome for _, outcome in kept)
    kept = [one for one in kept if one[1] == wanted.get("outcome", one[1])]
    worst = sorted(kept, key=lambda one: (OUTCOMES.index(one[1]), one[0]), reverse=True)
    assert [one["id"] for one in found["replies"]] == [f"r{number}" for number, _ in worst]
    index.close()


def test_it_follows_growth_and_rotation_and_forgets_what_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "BATCH", 2)
    log, other = write(tmp_path / "log", map(entry, range(3))), write(tmp_path / "other", [entry(9)])
    with log.open("a") as file:
        file.write('not an entry\n{"version":1,"id":"x"}\n' + (line := json.dumps(entry(3)))[:20])
    index = Index([log, other])
    assert ids(index, order="newest") == ["r9", "r2", "r1", "r0"] and ask(index)["skipped"] == 2
    with log.open("a") as file:
        file.write(line[20:] + "\n")
    log.rename(tmp_path / "log.1")
    write(log, [entry(4, text="half \ud800 a character")])
    index.close()
    index = Index([log, other])
    assert ids(index, order="newest") == ["r9", "r4", "r3", "r2", "r1", "r0"]
    assert index.find("r1") == (entry(1), log)
    (tmp_path / "log.1").unlink()
    assert ids(index, text="Question") == ["r9", "r4"] and ask(index)["totals"]["untouched"] == 2
    assert index.find("r1") is None and {
        path.stat().st_mode & 0o077 for path in tmp_path.glob("*index*")
    } == {0}
    index.close()


def test_marks_outlive_a_crash_and_the_last_one_stands(tmp_path):
    log = tmp_path / "log"
    add_mark(log, entry(1, draft="What it wrote first"), "good")
    with marks_path(log).open("a") as file:
        file.write('{"version": 1, "id": "r')
    for number, label in ((2, "good"), (2, "bad"), (3, "bad"), (3, None)):
        add_mark(log, entry(number, text="Yes"), label)
    found = [(id_, one["label"], one["reply"]) for id_, one in read_marks(log).items()]
    assert found == [("r1", "good", "What it wrote first"), ("r2", "bad", "Yes")]
    write(marks_path(log), [{"version": 2, "id": "r4"}])
    with pytest.raises(TipGuardError, match="Upgrade"):
        read_marks(log)
