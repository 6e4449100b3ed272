import math

from rich.console import Console

from tipguard import Event, Report
from tipguard.monitor.report import Action
from tipguard.monitor.views.comparison import Comparison, ShownReply
from tipguard.monitor.views.pages import render_page
from tipguard.monitor.views.terminal import render

MARKUP = "<script>alert(1)</script>[bold]\x1b[2J"
REPORT = Report(
    risk={"loop": [0.1, 0.9]},
    n_star={"loop": [math.inf, 3.0]},
    gap={"loop": [math.inf, 0.0]},
    steered={"loop": [False, True]},
    overall={"loop": 0.2},
    events=[Event("intervention", "loop", 1, "cooled", 0.9, 0)],
    actions=[Action("steer", "loop", 1), Action("block", "loop", 2)],
)
COMPARISON = Comparison("Title", MARKUP, "greedy", None, ShownReply([MARKUP, " end"], REPORT))


def test_the_page_keeps_text_as_text_and_needs_nothing_else():
    page = render_page([COMPARISON])
    assert "<script" not in page
    assert page.count("&lt;script&gt;") == 2
    assert 'class="band3" data-mark="▲"' in page
    assert "■ loop: blocked at token 2" in page
    assert page.count("<polyline") == 3
    assert not any(outside in page for outside in ("src=", "href=", "url(", "nan", "inf"))


def test_the_terminal_keeps_text_as_text():
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(render(COMPARISON))
    assert "\x1b" not in capture.get()
    assert capture.get().count("[bold]") == 2
    assert "▲end" in capture.get()
    assert "■ loop: blocked at token 2" in capture.get()
    assert "steered at token 1 (n* 3)" in capture.get()
