import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_guides_snippets_run(capsys):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guide.md").read_text(encoding="utf-8"), re.S)
    names = {}
    exec("\n".join(snippets), names)
    assert "intervention loop" in capsys.readouterr().out
    assert len(names["guard"].reports[0].risk["loop"]) == 8


def test_the_basin_pages_snippets_run(tmp_path, monkeypatch, gpt):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/basins.md").read_text(encoding="utf-8"), re.S)
    monkeypatch.chdir(tmp_path)
    names = dict(zip(("model", "tokenizer"), gpt, strict=True))
    exec("\n".join(snippets), names)
    assert names["refund"].quality.separates
    assert names["promise"].overall["refund"] > 0.5 > names["referral"].overall["refund"]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
