"""A comparison as two columns in a terminal."""

import re

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from tipguard.monitor.report import ACTION_WORDS
from tipguard.monitor.views.comparison import MARKS, RISK_BANDS, Comparison, ShownReply, show_n_star

BAND_STYLES = ("", "yellow", "dark_orange", "red")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _plain(text: str) -> str:
    """Text that cannot command the terminal or reorder the line."""
    return _CONTROLS.sub("\ufffd", text)


def _text(reply: ShownReply) -> Text:
    text = Text(overflow="fold")
    for token in reply.tokens():
        word = _plain(token.text).lstrip()
        text.append(_plain(token.text).removesuffix(word))
        text.append(MARKS.get(token.action, ""), "bold cyan").append("✗" * token.tipped, "bold red")
        text.append(word, BAND_STYLES[token.band] + " underline" * token.unsupported)
    return text


def _notes(reply: ShownReply) -> Text:
    tokens = reply.tokens()
    summary = (
        f"n* {show_n_star(tokens[0].n_star)} at the start, {show_n_star(tokens[-1].n_star)} at the end; "
        + reply.risks()
    )
    return Text(_plain("\n".join([summary, *reply.notes()])), "dim")


def legend() -> Text:
    text = Text("Risk if left alone:")
    for start, style in zip(RISK_BANDS, BAND_STYLES[1:], strict=True):
        text.append(f"  over {start}", style)
    for kind, mark in MARKS.items():
        text.append(f"  {mark}", "bold cyan").append(f" {ACTION_WORDS[kind]}")
    return text.append("  ✗", "bold red").append(" tipped  n* tokens until a tip")


def render(comparison: Comparison) -> Group:
    table = Table(box=box.ROUNDED, expand=True, show_lines=True)
    for heading in comparison.sides():
        table.add_column(heading, ratio=1)
    for part in (_text, _notes):
        table.add_row(*(part(reply) if reply else "" for reply in comparison.sides().values()))
    if comparison.identical:
        table.caption = "The two replies are identical."
    title = Text.assemble(
        "\n", (_plain(comparison.title), "bold"), (f"  {_plain(comparison.settings)}", "dim")
    )
    return Group(title, Text(f"Prompt: {_plain(comparison.prompt)}"), table)
