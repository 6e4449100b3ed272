"""The code blocks of the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def run_snippets(page, **names):
    """Runs all of a page's Python as one program, and gives its variables."""
    exec("\n".join(blocks(page)), names)
    return names
