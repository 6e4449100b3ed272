"""A scan's worst replies as one self-contained HTML page, with no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from tipguard.monitor.comparison import RISK_BANDS
from tipguard.monitor.findings import Tally


def render_scan(tally: Tally) -> str:
    environment = Environment(
        loader=PackageLoader("tipguard.monitor", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["count"] = "{:,}".format
    return environment.get_template("scan_page.html").render(
        tally=tally, worst=tally.worst(), bands=RISK_BANDS
    )
