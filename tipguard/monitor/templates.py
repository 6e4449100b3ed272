"""The templates of the HTML pages. Every value is escaped, so a user's text stays text."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from tipguard.monitor.comparison import RISK_BANDS


def fill(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("tipguard.monitor", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["count"] = "{:,}".format
    return environment.get_template(template).render(bands=RISK_BANDS, **values)
