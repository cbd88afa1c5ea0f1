"""HTML pages, in which users' text stays text."""

from importlib import resources
from typing import Any

import jinja2

from url_models.errors import printable


def rendered(template: str, **values: Any) -> str:
    """Fill in a template, which is named by its path within the package."""
    text = resources.files("url_models").joinpath(template).read_text(encoding="utf-8")
    return str(jinja2.Template(text, autoescape=True, trim_blocks=True, finalize=_shown).render(**values))


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value  # a macro's own markup is a subclass
