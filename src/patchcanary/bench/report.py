"""report.html: one page that needs no other file."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_report(results: dict[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader("patchcanary.bench", "."), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template("report.html.jinja").render(results)
