"""A classifier's method and fit, to and from the content of its file. storage/formats.py describes that content."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor

from url_models.classifier.fitted import Fitted
from url_models.errors import UserError, printable
from url_models.methods.base import Method
from url_models.methods.external import External, Refitted
from url_models.methods.parsing import MethodLike, as_method
from url_models.methods.registry import METHODS, is_built_in
from url_models.storage.formats import ClassifierFile, FeatureClassifierFile, File, StoredMethod, TextClassifierFile
from url_models.storage.reader import PathLike


def described(method: Method, fitted: Fitted | None) -> dict[str, Any]:
    """Return the entries that all kinds of classifier file have."""
    entry = StoredMethod(
        name=method.name, options=method.options, teachers=method.teachers, own=not is_built_in(method)
    )
    return {"method": dict(entry), "fitted": fitted.model_dump() if fitted else {}}


def require_storable(fitted: Fitted) -> None:
    """Refuse a fit that would not load again without pickled code."""
    if not all(type(label) in (str, int, float, bool) for label in fitted.classes.tolist()):
        raise UserError("Only labels that are strings or numbers can be saved.")
    if odd := [name for name, value in fitted.scorer.state().items() if not _is_plain(value)]:
        raise UserError(
            f"Can't save the field {odd[0]} of {fitted.method.name}'s scorer. Make it a tensor or a plain value."
        )


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) or type(value) in (type(None), bool, int, float, str)


def for_pickle(content: dict[str, Any], method: Method, fitted: Fitted | None) -> dict[str, Any]:
    """Return a file's content, with what only a pickle can hold: the caller's own method, and what that fitted."""
    if fitted and isinstance(fitted.scorer, Refitted):
        content["fitted"]["scorer"]["model"] = fitted.scorer.model
    source, options = (method._source, method._given()) if isinstance(method, External) else (method, {})
    return {"file": content, "method": None if is_built_in(method) else source, "options": options}


def pickled_method(state: dict[str, Any]) -> Method | None:
    return None if state["method"] is None else as_method(state["method"], **state["options"])


def restored_method(
    file: ClassifierFile | FeatureClassifierFile | TextClassifierFile, own: MethodLike | None, path: PathLike
) -> Method:
    """Rebuild a file's method. Its name is never imported, so loading runs no code that the caller has not named."""
    name = file.method.name
    if own is None and file.method.own:
        raise UserError(
            f"{path} was fitted with your own method, {name}. Give it again, as --method module:name or "
            "load(path, method=...)."
        )
    if own is None and name not in METHODS:
        raise file.damaged(path, f"its method, {name}, is not known to this release")
    method = as_method(name if own is None else own)
    if method.name != name:
        raise UserError(f"{path} was fitted with {name}, but got {method.name}. Give the same method.")
    with file.as_damage(path):
        return method.with_options(**file.method.options, teachers=file.method.teachers)


def rebuilding(file: File, method: Method, path: PathLike) -> AbstractContextManager[None]:
    """An error in rebuilding one of our heads is the file's fault. One in the caller's own method is passed on."""
    return file.as_damage(path) if is_built_in(method) else _noting(path)


@contextmanager
def _noting(path: PathLike) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(printable(f"This was in loading {path}, which may come from another version of the method."))
        raise
