"""A classifier's method, as its file names it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from url_models.adaptation.method import Method
from url_models.adaptation.methods import METHODS, MethodLike, as_method
from url_models.errors import UserError, first_line, printable
from url_models.files import Format

SCHEMA = {"name": str, "options": dict, "teachers": str, "own?": bool}


def described(method: Method) -> dict[str, Any]:
    return {"name": method.name, "options": method.options, "teachers": method.teachers, "own": not method.is_built_in}


def restored(stored: dict[str, Any], own: MethodLike | None, kind: Format, path: Path) -> Method:
    """The file's name for a method is never imported, so loading runs no code that the caller has not named."""
    name = stored["name"]
    if own is None and stored.get("own"):
        raise UserError(
            f"{path} was fitted with your own method, {name}. Give it again, as --method module:name or "
            "load(path, method=...)."
        )
    if own is None and name not in METHODS:
        raise kind.damaged(path, f"its method, {name}, is not known to this release")
    method = as_method(name if own is None else own)
    if method.name != name:
        raise UserError(f"{path} was fitted with {name}, but got {method.name}. Give the same method.")
    try:
        return method.with_options(**stored["options"], teachers=stored["teachers"])
    except (UserError, TypeError) as error:
        raise kind.damaged(path, first_line(error)) from error


@contextmanager
def as_damage(method: Method, kind: Format, path: Path) -> Iterator[None]:
    """An error in rebuilding one of our heads is the file's fault. One in the caller's own is passed on."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        if method.is_built_in:
            raise kind.damaged(path, first_line(error)) from error
        error.add_note(printable(f"This was in loading {path}, which may come from another version of the method."))
        raise
