import gzip

import pytest

from tipguard import TipGuardError
from tipguard.reading import text
from tipguard_eval.papers.references import Reference, read_prompts, read_references
from tipguard_eval.papers.tables import Record, read_table

CLEAN = 'profile,text\n1,"red, rose"\n2,"two\nlines"\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN.encode()),
        ("a.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
        ("a.csv", b'My texts, 2025\n\n Profile ;TEXT;\n1;red, rose;\n;;\n2;"two\nlines";\n\n'),
        ("a.tsv", b'text\tnote\tprofile\nred, rose\t\t1.0\n"two\nlines"\tx\t02'),
        ("a.jsonl", b'{"profile": 1, "text": "red, rose"}\n\n{"text": "two\\nlines", "profile": 2}\n'),
    ],
)
def test_every_form_reads_alike(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    rows = read_table(tmp_path / name, ["profile", "text"])
    assert [(row.label("profile"), row.text("text")) for row in rows] == [
        ("1", "red, rose"),
        ("2", "two\nlines"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"profile,poem\n1,x", "no column 'text'"),
        ("a.csv", b"", "no column 'profile'"),
        ("a.csv", b"profile,text,Text\n1,x,y", "more than one column 'text'"),
        ("a.csv", b"profile,text\n", "no rows"),
        ("a.csv", b"profile,text\n1,red, rose", "line 2 has more cells"),
        ("a.csv", b'profile,text\n1,"red\n2,rose', "quotation marks"),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "Cannot read"),
        ("a.xlsx", CLEAN.encode(), "not a zip file"),
        ("a.jsonl", b'{"text": "x"}\n[1]', "line 2 must hold a JSON object"),
        ("a.csv.gz", gzip.compress(b"profile,text\n" + b"1,x\n" * 5000), "holds over"),
    ],
)
def test_a_broken_table_names_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TipGuardError, match=message):
        read_table(tmp_path / name, ["profile", "text"])


@pytest.mark.parametrize("cell", ["1,25", "nan", "inf", "-1", "hot"])
def test_a_doubtful_number_is_refused(cell):
    with pytest.raises(TipGuardError, match=f"row 3: the temperature is '{cell}'"):
        Record("row 3", {"temperature": cell}).number("temperature")


def test_references_and_prompts(tmp_path):
    (tmp_path / "one.TXT").write_text("Roses are red\n\nViolets are blue\n")
    (tmp_path / "table.csv").write_text("Prompt;Text\nWrite, please;Roses\n;Violets\n")
    assert read_references(tmp_path) == [Reference("Roses are red\n\nViolets are blue")]
    assert read_references(tmp_path / "table.csv") == [
        Reference("Roses", "Write, please"),
        Reference("Violets"),
    ]
    assert read_prompts(tmp_path / "one.TXT") == ["Roses are red", "Violets are blue"]
    (tmp_path / "two.txt").write_text(" \n")
    with pytest.raises(TipGuardError, match=r"two\.txt: the text is empty"):
        read_references(tmp_path)
