import io
import json
import math
import shutil
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from openpyxl import Workbook
from sklearn.feature_extraction.text import TfidfVectorizer

from tipguard import TipGuardError
from tipguard_eval.outputs import plain
from tipguard_eval.papers.flitz.analysis import analyse_study
from tipguard_eval.papers.flitz.download import COMMIT, fetch_study
from tipguard_eval.papers.flitz.study import AI_ITEMS, Flitz, read_study
from tipguard_eval.papers.flitz.survey import logistic_fit
from tipguard_eval.papers.flitz.transition import analyse_transition, critical_temperature
from tipguard_eval.papers.flitz.weighting import fit_cosines

STUDY = Path(__file__).parents[4] / "shared" / "flitz"
needs_study = pytest.mark.skipif(not STUDY.is_dir(), reason="needs the Flitz study's word counts")

HUMAN = ["red rose garden", "blue sea wave"]
AI = {
    (0.0, 1): ["red rose garden", "blue sea boat"],
    (0.0, 2): ["red rose petal", "blue sea wave"],
    (1.0, 1): ["red rose thorn", "blue sea wave"],
    (2.0, 1): ["zxq vvk", "qqp wave kkz jjw"],
}


def write_tidy(folder):
    (folder / "human_flitzes.csv").write_text(f"profile,text\n1,{HUMAN[0]}\n2,{HUMAN[1]}\n")
    rows = [f"{p},{t},{s},{text}\n" for (t, s), texts in AI.items() for p, text in enumerate(texts, 1)]
    (folder / "ai_flitzes.csv").write_text("profile,temperature,sample,text\n" + "".join(rows))


def workbook(rows):
    book, content = Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(content)
    return content.getvalue()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A loopback server with an archive in the authors' layout."""
    monkeypatch.setenv("TIPGUARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    questions = [(f"Human or AI? \n\nFlitz {k}:\n2 roses", f"Rate Flitz {k}") for k in range(1, 19)]
    questions[0] = (questions[0][0], "Rate Flitz 1 (1 = very poor, 10 = excellent)")
    files = {
        "human_written_flitzes.xlsx": [[text] for text in HUMAN],
        "04_12_ Distinguishing (Responses).xlsx": [
            ["Timestamp", "Score", *(heading for pair in questions for heading in pair)],
            ["noon", 9, *(cell for k in range(1, 19) for cell in ("AI", k % 10 + 1))],
            ["one", 1, "Human"],
        ],
    }
    for (temperature, sample), texts in AI.items():
        name = f"ai_flitz_samples/temp_{temperature:.2f}_sample_{sample:02}.xlsx"
        files[name] = [["Prompt Index", "Flitz Output"], *enumerate(texts, 1)]
    (tmp_path / "archive").mkdir()
    with zipfile.ZipFile(tmp_path / "archive" / f"{COMMIT}.zip", "w") as archive:
        archive.writestr("top/Data for Figures/ai_flitz_samples/.DS_Store", b"\0")
        for name, rows in files.items():
            archive.writestr(f"top/Data for Figures/{name}", workbook(rows))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetched_workbooks_read_like_the_tidy_tables(tmp_path, repository):
    write_tidy(tmp_path)
    folder = fetch_study(repository)
    study, tidy = read_study(folder), read_study(tmp_path)
    assert (study.references, study.replies) == (tidy.references, tidy.replies)
    assert {int(g.item): g.temperature for g in study.guesses[:18] if g.correct} == AI_ITEMS
    assert [g.rating for g in study.guesses] == [*(k % 10 + 1 for k in range(1, 19)), None]
    shutil.rmtree(tmp_path / "archive")
    assert fetch_study(repository) == folder


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("<html>Sign in</html>")])
def test_a_failed_download_names_the_way_out_and_leaves_nothing(tmp_path, repository, spoil):
    spoil(tmp_path / "archive" / f"{COMMIT}.zip")
    with pytest.raises(TipGuardError, match="--data"):
        fetch_study(repository)
    assert not list((tmp_path / "cache" / "flitz").iterdir())


def test_the_command_prints_and_draws(tmp_path, repository, command):
    output = command("eval", "flitz", "--data", fetch_study(repository), "--out", tmp_path / "out", "--speed")
    assert "Transition: T = 1 to 2" in output
    assert len(list((tmp_path / "out").glob("flitz-*.png"))) == 3
    assert json.loads((tmp_path / "out" / "flitz.json").read_text())["speed"]["largest_difference"] < 1e-12


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,0,1,red\n2,0,1,blue", "single temperature"),
        ("1,0,1,red\n1,1,1, ", "row 3: the text is empty"),
        ("1,0,1,red\n3,1,1,blue", "profile '3' has no human text"),
        ("1,0,1,red\n1,0.0,01,blue", "row 3 repeats"),
    ],
)
def test_bad_studies(tmp_path, command, rows, message):
    write_tidy(tmp_path)
    (tmp_path / "ai_flitzes.csv").write_text("profile,temperature,sample,text\n" + rows)
    with pytest.raises(TipGuardError, match=message):
        command("eval", "flitz", "--data", tmp_path)


@pytest.mark.parametrize(("weighting", "sublinear"), [("corpus", False), ("sublinear", True)])
def test_corpus_weightings_equal_scikit_learns(weighting, sublinear):
    texts = ["red red rose", "red sea", "sea sea sea rose", "?"]
    vectors = TfidfVectorizer(sublinear_tf=sublinear).fit_transform(texts).toarray()
    assert np.allclose(fit_cosines(texts, weighting)([0] * 4, range(4)), vectors @ vectors[0])


def test_a_planted_transition_is_found_and_noise_gives_a_wide_interval():
    replies = [Flitz(str(p), t / 4, str(s), "") for t in range(6) for s in range(4) for p in range(6)]
    noise = np.random.default_rng(0).uniform(0.1, 0.2, len(replies))
    planted = plain(analyse_transition(replies, noise * [1 if r.temperature < 0.7 else 0.1 for r in replies]))
    assert planted["transition"] == planted["bootstrap"]["transition"] == [0.5, 0.75]
    assert planted["critical_temperature"] == pytest.approx(0.64, abs=0.02)
    flat = analyse_transition(replies, noise)
    assert flat["critical_temperature"] == math.inf
    assert planted["bootstrap"]["settled"]
    assert not flat["bootstrap"]["settled"]
    assert np.ptp(flat["bootstrap"]["transition"]) > 0.5


def test_a_dip_that_recovers_is_not_the_critical_temperature():
    assert critical_temperature(np.arange(4.0), np.array([1, 0.1, 1, 0])) == 2.5
    assert critical_temperature(np.arange(3.0), np.zeros(3)) == math.inf


def test_a_logistic_fit_does_not_exist_when_the_rating_splits_the_outcomes():
    assert np.isnan(logistic_fit(np.array([1.0, 2, 2, 3]), np.array([0, 0, 1, 1]))).all()


def assert_matches(ours, expected):
    if isinstance(expected, dict | list):
        assert isinstance(expected, dict) or len(ours) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_matches(ours[key], expected[key])
    else:
        assert float(ours) == pytest.approx(expected, abs=1e-9, rel=0)


@pytest.fixture(scope="module")
def study():
    return read_study(STUDY)


@needs_study
@pytest.mark.parametrize(("weighting", "name"), [("pair", "pair_fit"), ("eq2", "corpus_eq2_as_printed")])
def test_the_studys_reference_values(study, weighting, name):
    expected, ours = json.loads((STUDY / "expected.json").read_text()), plain(analyse_study(study, weighting))
    assert_matches(ours | {"sample_means": ours}, expected["similarity"][name])
    assert_matches(ours["temperatures"], expected["temperatures"])
    del expected["survey"]["single_answer_respondent"], expected["human_human"]["method"]
    assert_matches(ours["survey"], expected["survey"])
    if weighting == "pair":
        assert_matches(ours["human_human"], expected["human_human"])
        assert_matches(ours["pairing_control"], expected["pairing_control_T0"])


@needs_study
def test_the_studys_own_workbook_layout(study):
    example = read_study(STUDY / "layout_example")
    assert example.references == study.references
    assert len(example.replies) == 66
    assert set(example.replies) <= set(study.replies)
