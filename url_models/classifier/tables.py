"""The rows of a CSV as spreadsheets save it: with any delimiter, and with or without a title and a heading."""

import csv
import io
import os
from collections.abc import Callable, Iterator
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from url_models.data.images import IMAGE_SUFFIXES
from url_models.errors import UserError, some_of

_PATH_COLUMNS = ("path", "file", "filename", "image")
TEXT_COLUMNS = ("text", "sentence", "message", "utterance")
_LABEL_COLUMNS = ("label", "class", "category", "labels", "intent")
Row = tuple[int, list[str]]  # with its line's number


class Table(NamedTuple):
    """The rows below any heading. `heading` is in lower case, and has an empty name for each column that has none."""

    heading: list[str]
    rows: list[Row]
    item_column: int  # of the paths or the texts
    label_column: int


def image_table(path: Path) -> Table:
    def names_image(cell: str) -> bool:
        return Path(cell).suffix.lower() in IMAGE_SUFFIXES or os.path.isfile(path.parent / cell)

    def starts_table(cells: list[str]) -> bool:
        return len(cells) > 1 and bool(_named_columns(cells, _PATH_COLUMNS) or any(map(names_image, cells)))

    readings = _readings(path)
    rows = _from_start(readings, starts_table) or min(readings, key=_best_first)
    first = rows[0][1]
    if columns := _named_columns(first, _PATH_COLUMNS):
        return Table([cell.lower() for cell in first], rows[1:], *columns)
    if _named_columns(first, TEXT_COLUMNS) and not starts_table(first):
        raise UserError(f"{path} holds texts, and not images. Give it to fit --text, or to a TextClassifier.")
    if len(first) < 2 or any(first[2:]):
        raise UserError(
            f"Can't tell the columns of {path}, which starts {some_of(first)}. Head two of them path and label."
        )
    is_reversed = names_image(first[1]) and not names_image(first[0])
    return Table([""] * len(first), rows, *((1, 0) if is_reversed else (0, 1)))


def text_table(path: Path) -> Table:
    """Any text could be a heading. So with no known one, the first row's label must be among the later rows' too."""
    readings = _readings(path, strict=True)
    if rows := _from_start(readings, lambda cells: bool(_named_columns(cells, TEXT_COLUMNS))):
        return Table([cell.lower() for cell in rows[0][1]], rows[1:], *_named_columns(rows[0][1], TEXT_COLUMNS))
    for rows in readings:
        if all(len(cells) > 1 and not any(cells[2:]) for _, cells in rows):
            texts, labels = ([cells[column] for _, cells in rows] for column in (0, 1))
            if labels[0] in labels[1:] and len(set(labels)) < len(set(texts)):
                return Table([""] * len(rows[0][1]), rows, 0, 1)
    raise UserError(f"Can't tell the columns of {path}. Head two of them text and label.")


def text_column(path: Path) -> Table:
    """Read a table that has texts, and need have no labels."""
    rows = _from_start(_readings(path, strict=True), lambda cells: bool(_places(cells, TEXT_COLUMNS)))
    if not rows:
        raise UserError(f"{path} has no column headed text. Head one so, or give a .txt file with a text on each line.")
    return Table([cell.lower() for cell in rows[0][1]], rows[1:], _places(rows[0][1], TEXT_COLUMNS)[0], -1)


def filled_rows(table: Table, path: Path) -> Iterator[Row]:
    """Yield each row with a cell for every column."""
    for line, cells in table.rows:
        if any(cells[len(table.heading) :]):
            raise UserError(
                f"Line {line} of {path} has more cells than the first. Put quotes round a cell with a comma."
            )
        yield line, cells + [""] * (len(table.heading) - len(cells))


def decoded(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is neither a folder nor text in UTF-8. Save it as "CSV UTF-8".') from error
    if "\0" in text:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".')
    return text


def _readings(path: Path, strict: bool = False) -> list[list[Row]]:
    """Return the rows that are not empty, as each delimiter gives them. `strict` refuses a stray quotation mark."""
    text, readings, faults = decoded(path), [], []
    for delimiter in ",;\t":  # many countries' spreadsheets use ;
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            stripped = ([cell.strip() for cell in cells] for cells in reader)
            readings.append([(reader.line_num, cells) for cells in stripped if any(cells)])
        except csv.Error as error:
            faults.append((reader.line_num, delimiter in text.lstrip().partition("\n")[0], str(error)))
    if faults and (not readings or all(len(cells) == 1 for rows in readings for _, cells in rows[:1])):
        line, is_its_delimiter, cause = max(faults, key=lambda fault: (fault[1], fault[0]))
        if is_its_delimiter or not readings:
            raise UserError(
                f"Line {line} of {path} is not CSV: {cause}. Look there or above for a stray quotation mark."
            )
    if not all(readings):
        raise UserError(f"{path} is empty. It needs a row for each example.")
    return readings


def _from_start(readings: list[list[Row]], starts_table: Callable[[list[str]], bool]) -> list[Row]:
    """Return the best reading's rows, from the heading or the first example on, past any title above that."""
    bodies = [list(dropwhile(lambda row: not starts_table(row[1]), rows)) for rows in readings]
    return min(filter(None, bodies), key=_best_first, default=[])


def _best_first(rows: list[Row]) -> tuple[int, int]:
    return rows[0][0], -len(rows[0][1])


def _named_columns(cells: list[str], item_names: tuple[str, ...]) -> list[int]:
    """Return the items' column and the labels', if these cells are a heading that has both."""
    items, labels = _places(cells, item_names), _places(cells, _LABEL_COLUMNS)
    return [items[0], labels[0]] if items and labels else []


def _places(cells: list[str], names: tuple[str, ...]) -> list[int]:
    lowered = [cell.lower() for cell in cells]
    return [lowered.index(name) for name in names if name in lowered]
