"""The page, with its style, scripts and data inside it."""

import json
from functools import cache
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from corecli.output import format_bytes, strict_json
from corecli.report.content import Content

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("elements.js", "curves.js", "pipelines.js", "sweeps.js", "details.js", "page.js")


@cache
def _inlined() -> dict[str, Markup]:
    own = "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    texts = {
        "style": (_ASSETS / "report.css").read_text(encoding="utf-8"),
        "plotly": (files("plotly") / "package_data/plotly.min.js").read_text(encoding="utf-8"),
        "script": own,
    }
    return {name: Markup(text) for name, text in texts.items()}


def render(content: Content, version: str | None = None) -> str:
    """With a `version`, the page asks its server for newer ones."""
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["bytes"] = format_bytes
    data = json.dumps(
        strict_json({"runs": content.runs, "version": version}), separators=(",", ":")
    )
    # Without a "<", no text can close the script element or open a comment in it.
    safe = Markup(data.replace("<", "\\u003c"))
    template = environment.get_template("report.html")
    return template.render(content=content, data=safe, served=version is not None, **_inlined())
