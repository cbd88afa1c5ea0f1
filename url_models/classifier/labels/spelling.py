"""The one way to read labels, from folders, tables and Python, so that another spelling never makes a new class."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from torch import Tensor

from url_models.errors import UserError, some_of
from url_models.storage.writer import as_text

Label = str | int | float
# What pandas, R, spreadsheets and databases write for a missing value.
MISSING_MARKS = frozenset({"nan", "NaN", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None"})
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")
SEPARATORS = "[,;|]"
# As Python, NumPy, JSON and SQL write one. The review page's script reads these two patterns too.
LIST_IN_A_CELL = r"""^[\[({]\s*(['"].*['"],?|[\d\s,.]*)\s*[\])}]$|^[\[{].*,.*[\]}]$"""
# What some file system forbids, a leading dot, which hides a folder or climbs out, Windows' devices, and our escape.
_UNSAFE_IN_A_FOLDER = re.compile(
    r'[\x00-\x1f\x7f/\\:*?"<>|]|^\.|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).|%(?=[0-9a-f]{2})', re.IGNORECASE
)
_COLLECTIONS = (list, tuple, Set, np.ndarray)
_REMEDY = "give --literal-labels (literal_labels=True in Python)"


def clean(text: str) -> str:
    """Return a label with its accents composed, and with no stray or invisible spaces."""
    text = unicodedata.normalize("NFC", re.sub("[\u200b\u2060\ufeff]", "", text))
    return re.sub(r"[^\S\n\r]+", " ", text).strip()


def on_one_line(text: str) -> str:
    """Return a text as a model is given it: cleaned, with no line breaks, and valid as UTF-8."""
    return " ".join(clean(text).split()).encode(errors="replace").decode()


def as_in_a_csv(value: Any) -> str:
    """Return a name or label as our files spell it, with any bytes that are not UTF-8 escaped."""
    return str(value).encode(errors="backslashreplace").decode()


def folder_name(label: Label) -> str:
    """Return the label, with what can't be in a folder's name percent-encoded."""
    return _UNSAFE_IN_A_FOLDER.sub(lambda found: f"%{ord(found[0]):02X}", str(label))


def label_of_folder(name: str) -> str:
    """Undo `folder_name`, if that could have made this name."""
    return unquote(name) if folder_name(unquote(name)) == name else name


def require_present(labels: Any) -> None:
    """Refuse labels of which any is None, NaN, pandas' NA or blank."""
    if places := [place for place, label in enumerate(np.asarray(labels, object).flat) if _is_missing(label)]:
        raise UserError(f"Some labels are NaN or missing, at {some_of(places)}. Leave those examples out.")


def _is_missing(label: Any) -> bool:
    if isinstance(label, str):
        return not clean(label)
    return label is None or type(label).__name__ == "NAType" or bool(label != label)


def with_one_spelling(labels: np.ndarray) -> np.ndarray:
    """Clean those labels that are spelled in several ways. Others stay as they are, to equal the caller's own."""
    spellings = defaultdict(set)
    for label in labels.tolist():
        if isinstance(label, str):
            spellings[clean(label)].add(label)
    cleaned = {label: key for key, found in spellings.items() if len(found) > 1 for label in found}
    return np.array([cleaned.get(label, label) for label in labels.tolist()], labels.dtype) if cleaned else labels


def given_labels(labels: Any, known: Sequence[Label], literal: bool) -> np.ndarray:
    """Return a caller's own labels, with any text cleaned, and spelled as the `known` classes are."""
    require_present(labels := _on_host(labels))
    values = np.asarray(labels)
    if values.ndim != 1 or not len(values):
        return values
    is_text = all(isinstance(label, str) for label in values.tolist())
    if known and isinstance(known[0], str) != is_text:
        raise UserError(
            f"The classes are such as {known[0]!r}, but these labels such as {values.tolist()[0]!r}. "
            "Give text for text, and numbers for numbers."
        )
    if not is_text:
        return values
    if not literal:
        _refuse_marks({"nan"} & set(values.tolist()), known, "The labels")  # as NumPy turns a NaN among texts
    return np.array(_as_known(values.tolist(), known))


def has_several(labels: Any) -> bool:
    """Say whether the labels are a list of labels for each example. A matrix is not."""
    is_list = isinstance(labels, list | tuple) or (getattr(labels, "ndim", 0) == 1 and not isinstance(labels, Tensor))
    return is_list and any(isinstance(own, _COLLECTIONS) and getattr(own, "ndim", 1) for own in labels)


def given_label_sets(labels: Any, known: Sequence[Label], literal: bool) -> np.ndarray:
    """Do as `given_labels` does, for several labels each. A bare label stands for a list of one."""
    lists = [list(own) if isinstance(own, _COLLECTIONS) else [own] for own in _on_host(labels)]
    if getattr(labels, "ndim", 1) > 1 or any(len(own) > len(set(own)) and set(own) <= {0, 1} for own in lists):
        raise UserError("Give a list of each example's labels, such as [['a', 'b'], []], and not a matrix of 0 and 1.")
    values = iter(given_labels([label for own in lists for label in own], known, literal).tolist())
    return label_sets([next(values) for _ in own] for own in lists)


def label_sets(lists: Iterable[Iterable[Label]]) -> np.ndarray:
    """Return an array with one tuple of distinct labels for each example."""
    return np.fromiter((tuple(dict.fromkeys(own)) for own in lists), object)


def require_one_in_a_cell(labels: set[Label], source: Path) -> None:
    if lists := sorted(label for label in labels if isinstance(label, str) and re.search(SEPARATORS, label)):
        raise UserError(
            f"{source} has the label {lists[0]!r}, which may be several. Give each label its own row or, "
            f"if it is one, {_REMEDY}."
        )


def _on_host(labels: Any) -> Any:
    return labels.numpy(force=True) if isinstance(labels, Tensor) else labels


def written_labels(texts: list[str], known: Sequence[Label], literal: bool, source: Path) -> list[Label]:
    """Return the labels in a table's cells or in folders' names, as `known` classes wherever they name one.

    Spreadsheets change the case of words and the form of numbers, so a table's labels that differ only so are refused.
    Folders are named on purpose, and are held only against the known classes.
    """
    labels = _as_known(texts, known)
    new, is_table = set(labels) - set(known), source.is_file()
    if not literal:
        _refuse_marks(new & MISSING_MARKS if is_table else set(), known, f"The labels in {source}")
        if is_table and (lists := sorted(label for label in new if re.search(LIST_IN_A_CELL, label))):
            raise UserError(
                f"{source} has the label {lists[0]!r}, which looks like a list. Give each label its own row, with "
                f"--multi-label, or if it is one label, {_REMEDY}."
            )
        alike = defaultdict(list)
        for label in [*known, *sorted(new)]:
            alike[_loosely(str(label))].append(label)
        for found in alike.values():
            if len(found) > 1 and found[-1] in new and (is_table or found[0] not in new):
                where = source if found[0] in new else f"the classifier and {source}"
                raise UserError(
                    f"The labels {' and '.join(map(repr, found))} in {where} differ only in case or in how a number "
                    f"is written. Spell them alike or, if both are meant, {_REMEDY}."
                )
    if not known or isinstance(known[0], str):
        return labels
    try:
        return [json.loads(label) + 0 if label in new else label for label in labels]
    except (ValueError, TypeError) as error:
        raise UserError(
            f"The classes are numbers, such as {known[0]!r}, but {source} has {some_of(sorted(new))}."
        ) from error


def _as_known(texts: list[str], known: Sequence[Label]) -> list[Any]:
    spellings = {clean(as_in_a_csv(own)): label for label in known for own in (as_text(label), label)}
    spellings |= {clean(str(label)): label for label in known} | {str(label): label for label in known}
    return [spellings.get(text, spellings.get(clean(text), clean(text))) for text in texts]


def _loosely(text: str) -> str | Decimal:
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text.casefold()


def _refuse_marks(marks: set[str], known: Sequence[Label], owner: str) -> None:
    if marks := marks - set(known):
        raise UserError(
            f"{owner} include {some_of(map(repr, sorted(marks)))}, which usually stands for a missing one. "
            f"Leave those examples out or, if it is a class, {_REMEDY}."
        )
