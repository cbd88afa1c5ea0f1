"""HTML pages, in which users' text stays text."""

from typing import Any

import jinja2

from url_models.errors import printable


def rendered(template: str, **values: Any) -> str:
    """Fill in a template, which is named by its path within the package, as those that it includes are."""
    loader = jinja2.PackageLoader("url_models", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, finalize=_shown)
    return environment.get_template(template).render(**values)


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value  # a macro's own markup is a subclass
