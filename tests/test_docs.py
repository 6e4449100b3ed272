import re
import shlex
from math import inf

import pytest
import typer

from pages import PAGES, blocks, run_snippets
from tipguard.cli import app
from tipguard_eval.harness.method import Method, Peer


def test_the_readmes_snippet_runs(capsys):
    names = run_snippets("README.md")
    assert capsys.readouterr().out == "Sorry, I don't have that information.\n"
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]


def test_the_guides_snippets_run(capsys):
    names = run_snippets("docs/guide.md")
    assert "intervention loop" in capsys.readouterr().out
    assert len(names["guard"].reports[0].risk["loop"]) == 8


def test_the_basin_pages_snippets_run(tmp_path, monkeypatch, gpt):
    monkeypatch.chdir(tmp_path)
    names = run_snippets("docs/basins.md", model=gpt[0], tokenizer=gpt[1])
    assert names["refund"].quality.separates
    assert names["promise"].overall["refund"] > 0.5 > names["referral"].overall["refund"]


def test_the_streaming_pages_snippets_run(capsys):
    run_snippets("docs/streaming.md")
    assert "rewinds\n{}" in capsys.readouterr().out


def test_the_scanning_pages_snippet_runs():
    assert [event.kind for event in run_snippets("docs/scanning.md")["rude"].events].count("tip") == 1


def test_the_policy_pages_snippets_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.toml").write_text(*blocks("docs/policy.md", "toml"))
    stream = run_snippets("docs/policy.md")["stream"]
    assert stream.text.endswith("I can't share that.") and "PL" not in stream.text


def test_the_grounding_pages_snippet_runs(capsys):
    run_snippets("docs/grounding.md")
    assert "250 | nearest: A swim costs $4." in capsys.readouterr().out


def test_the_harm_pages_snippet_runs(capsys):
    run_snippets("docs/harm.md")
    out = capsys.readouterr().out
    assert out.count("Sorry") == 1 and out.endswith("Sorry, I can't help with that.\n")


def test_the_papers_pages_snippet_runs(capsys):
    assert len(run_snippets("docs/papers.md")["overlaps"]) == 100
    assert capsys.readouterr().out == f"{[(1, 3), (2, inf)]}\n"


def test_the_evaluating_pages_snippet_runs():
    peer = run_snippets("docs/evaluating.md", Method=Method, Peer=Peer)["TYPICAL"]
    assert peer.usual.arguments(None) == {"typical_p": 0.9}


def every_command(command):
    yield command
    for one in getattr(command, "commands", {}).values():
        yield from every_command(one)


ROOT_COMMAND = typer.main.get_command(app)
EXAMPLES = [(command.epilog or "").splitlines()[-1].strip() for command in every_command(ROOT_COMMAND)]
WRITTEN = [
    line
    for page in PAGES
    for block in blocks(page, "sh")
    for line in re.findall(r"^tipguard .*", block.replace("\\\n", ""), re.M)
]


@pytest.mark.parametrize("line", sorted({*EXAMPLES, *WRITTEN}))
def test_each_command_in_the_docs_and_the_help_is_understood(line):
    command, (_, *words) = ROOT_COMMAND, shlex.split(line, comments=True)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    assert not command.make_context(command.name, words).args


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
