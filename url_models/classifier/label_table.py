"""A CSV of paths and labels, as spreadsheets save it."""

import csv
import io
import os
import unicodedata
from pathlib import Path

from url_models.data.images import IMAGE_SUFFIXES
from url_models.errors import UserError, some_of, warn
from url_models.storage.writer import as_text

_PATH_COLUMNS = ("path", "file", "filename", "image")
_LABEL_COLUMNS = ("label", "class", "category")


def read_label_table(table: Path) -> list[tuple[Path, str]]:
    """Return each image and its label, in the table's order."""
    rows = _rows(table)
    path_column, label_column = _columns(table, rows[0][1])
    has_header = Path(rows[0][1][path_column]).suffix.lower() not in IMAGE_SUFFIXES
    width = len(rows[0][1])
    labels: dict[Path, str] = {}
    blank = []
    for line, cells in rows[has_header:]:
        if any(cells[width:]):
            raise UserError(
                f"Line {line} of {table} has more cells than the first. Put quotes round a name with a comma."
            )
        name, label = (_as_written((cells + [""] * width)[column]) for column in (path_column, label_column))
        if not label:
            blank.append(line)
            continue
        path, label = _found(name, table, line), unicodedata.normalize("NFC", label.replace("\xa0", " "))
        if labels.setdefault(path, label) != label:
            raise UserError(f"Line {line} of {table} calls {name} {label!r}, after {labels[path]!r}. Keep one of them.")
    if not labels:
        raise UserError(f"{table} has no row with a path and a label.")
    if blank:
        warn(f"Ignoring the lines of {table} that have no label: {some_of(blank)}.")
    return list(labels.items())


def _rows(table: Path) -> list[tuple[int, list[str]]]:
    """Return the table's rows that are not empty, each with its line's number."""
    try:
        text = table.read_text(encoding="utf-8-sig")
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)  # many countries' spreadsheets use ;
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f'{table} is neither a folder nor a CSV in UTF-8. Save it as "CSV UTF-8".') from error
    if "\0" in text:
        raise UserError(f'{table} is not UTF-8 text. Save it as "CSV UTF-8".')
    if not (rows := [(line, cells) for line, cells in rows if any(cells) and cells[0] != "sep="]):
        raise UserError(f"{table} is empty. It needs a row with a path and a label for each image.")
    return rows


def _columns(table: Path, first_row: list[str]) -> tuple[int, int]:
    names = [cell.lower() for cell in first_row]
    paths, labels = (
        [names.index(name) for name in headings if name in names] for headings in (_PATH_COLUMNS, _LABEL_COLUMNS)
    )
    if paths and labels:
        return paths[0], labels[0]
    if len(names) < 2 or any(names[2:]):
        raise UserError(
            f"Can't tell the columns of {table}, which starts {some_of(first_row)}. Head two of them path and label."
        )
    return 0, 1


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
