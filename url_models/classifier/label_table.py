"""A CSV of paths and labels, as spreadsheets save it."""

import csv
import io
import os
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

from url_models.classifier.labels import clean
from url_models.data.images import IMAGE_SUFFIXES
from url_models.errors import UserError, some_of, warn
from url_models.progress import note
from url_models.storage.writer import as_text

_PATH_COLUMNS = ("path", "file", "filename", "image")
_LABEL_COLUMNS = ("label", "class", "category")
UNKNOWN_COLUMN = "unknown_label"  # in `predict`'s CSV: the label that stood for none of the classes
Row = tuple[int, list[str]]  # with its line's number


def read_label_table(table: Path) -> list[tuple[Path, str]]:
    """Return each image and its label, in the table's order."""
    rows = _rows(table)
    first = [cell.lower() for cell in rows[0][1]]
    path_column, label_column = _named_columns(first) or _plain_columns(table, rows[0][1])
    rows = [(line, cells + [""] * (len(first) - len(cells))) for line, cells in rows[bool(_named_columns(first)) :]]
    unknown = (
        {_as_written(cells[first.index(UNKNOWN_COLUMN)]) for _, cells in rows} if UNKNOWN_COLUMN in first else set()
    )
    labels: dict[Path, str] = {}
    blank, undecided = list[int](), list[int]()
    for line, cells in rows:
        if any(cells[len(first) :]):
            raise UserError(
                f"Line {line} of {table} has more cells than the first. Put quotes round a name with a comma."
            )
        name, label = _as_written(cells[path_column]), _as_written(cells[label_column])
        if not clean(label) or clean(label) in map(clean, unknown):
            (undecided if clean(label) else blank).append(line)
        elif clean(labels.setdefault(path := _found(name, table, line), label)) != clean(label):
            raise UserError(f"Line {line} of {table} calls {name} {label!r}, after {labels[path]!r}. Keep one of them.")
    if not labels:
        raise UserError(f"{table} has no row with a path and a label{', but for unknown' * bool(undecided)}.")
    if blank:
        warn(f"Ignoring the lines of {table} that have no label: {some_of(blank)}.")
    if undecided:
        note(f"Passing over {len(undecided)} row(s) of {table} that are still unknown.")
    return list(labels.items())


def _rows(table: Path) -> list[Row]:
    """Return the rows that are not empty, from the heading or the first image on, past any title above that."""
    try:
        text = table.read_text(encoding="utf-8-sig")
        readings = [list(_split(text, delimiter)) for delimiter in ",;\t"]  # many countries' spreadsheets use ;
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f'{table} is neither a folder nor a CSV in UTF-8. Save it as "CSV UTF-8".') from error
    if "\0" in text:
        raise UserError(f'{table} is not UTF-8 text. Save it as "CSV UTF-8".')
    if not all(readings):
        raise UserError(f"{table} is empty. It needs a row with a path and a label for each image.")
    bodies = [list(dropwhile(lambda row: not _starts_table(row[1], table), rows)) for rows in readings]
    return min(list(filter(None, bodies)) or readings, key=lambda rows: (rows[0][0], -len(rows[0][1])))


def _split(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in ([cell.strip() for cell in cells] for cells in reader):
        if any(cells):
            yield reader.line_num, cells


def _starts_table(cells: list[str], table: Path) -> bool:
    is_heading = bool(_named_columns([cell.lower() for cell in cells]))
    return len(cells) > 1 and (is_heading or any(_names_image(cell, table) for cell in cells))


def _names_image(cell: str, table: Path) -> bool:
    return Path(cell).suffix.lower() in IMAGE_SUFFIXES or os.path.isfile(table.parent / cell)


def _named_columns(names: list[str]) -> tuple[int, int] | None:
    paths, labels = (
        [names.index(name) for name in known if name in names] for known in (_PATH_COLUMNS, _LABEL_COLUMNS)
    )
    return (paths[0], labels[0]) if paths and labels else None


def _plain_columns(table: Path, first_row: list[str]) -> tuple[int, int]:
    if len(first_row) < 2 or any(first_row[2:]):
        raise UserError(
            f"Can't tell the columns of {table}, which starts {some_of(first_row)}. Head two of them path and label."
        )
    return (1, 0) if _names_image(first_row[1], table) and not _names_image(first_row[0], table) else (0, 1)


def _as_written(cell: str) -> str:
    """Return a cell without the apostrophe that `predict` puts before a name that looks like a formula."""
    return cell[1:] if cell and as_text(cell[1:]) == cell else cell


def _found(name: str, table: Path, line: int) -> Path:
    """Find a named file from the table's folder or else, as `predict` writes names, from the current one."""
    spellings = (name, name.replace("\\", "/"))
    for path in (folder / spelling for folder in (table.parent, Path()) for spelling in spellings):
        if os.path.isfile(path):
            return path
    raise UserError(f"Line {line} of {table} names {name!r}, which is not a file. Paths start at the table's folder.")
