"""A scan's worst replies as one self-contained HTML page, with no script."""

from tipguard.monitor.findings import Tally
from tipguard.monitor.templates import fill


def render_scan(tally: Tally) -> str:
    return fill("scan_page.html", tally=tally, worst=tally.worst())
