"""The rows of a CSV or TSV as people save it. Its heading is looked for, and that says how to read all the rest."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from url_models.errors import UserError, some_of
from url_models.storage.writer import as_text

LABEL_HEADINGS = ("label", "class", "category", "labels", "intent")
TEXT_HEADINGS = ("text", "sentence", "message", "utterance")
_DELIMITERS = "\t;,"  # many countries' spreadsheets use ;
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas need no quotes
_MOST_TITLE_LINES = 20
# A spreadsheet's quoted cell, or else the quotation mark that opens a plain TSV's cell.
_OPENING_QUOTE = re.compile(r'(?<![^\t\n])(?:"(?:[^"\t]|"")*+"(?![^\t\n])|(?P<stray>"))')


class Row(NamedTuple):
    line: int
    cells: list[str]  # one for each column


class Table(NamedTuple):
    heading: list[str]  # in lower case, or empty strings if it has none
    rows: list[Row]
    item_column: int  # of the paths or the texts
    label_column: int | None


class _Start(NamedTuple):
    line: int  # from 0
    delimiter: str
    columns: list[int]  # of the items, and of any labels
    is_heading: bool


def decoded(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is neither a folder nor text in UTF-8. Save it as "CSV UTF-8".') from error
    if "\0" in text:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".')
    return text


def read_table(
    path: Path, headings: list[tuple[str, ...]], names_item: Callable[[str], bool] = lambda cell: False
) -> Table:
    """Read the table whose heading has one name from each of `headings`: the items' and then any labels'.

    Where `names_item` can tell an item from other text, a table of two columns needs no such heading.
    """
    lines = decoded(path).split("\n")
    if not any(line.strip() for line in lines):
        raise UserError(f"{path} is empty. It needs a row for each example.")
    if (start := _find_start(lines, headings, names_item)) is None:
        raise _no_heading(path, lines, headings)
    body = "\n".join(lines[start.line :])
    is_plain = start.delimiter == "\t" and any(found["stray"] for found in _OPENING_QUOTE.finditer(body))
    reader = csv.reader(
        io.StringIO(body),
        delimiter=start.delimiter,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
    )
    try:
        rows = [Row(start.line + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise _stray_quote(path, start.line + reader.line_num, str(error)) from error
    first, rows = rows[0].cells, [row for row in rows[start.is_heading :] if any(row.cells)]
    heading = [cell.lower() * start.is_heading for cell in first]
    if twice := [heading[at] for at in start.columns if start.is_heading and heading.count(heading[at]) > 1]:
        raise UserError(f"{path} has two columns headed {twice[0]}. Rename or delete one.")
    is_ours = any(re.fullmatch("confidence|review.key", name) for name in heading)
    for line, cells in rows:
        if any(cells[len(heading) :]):
            raise UserError(
                f"Line {line} of {path} has more cells than the first. Put quotes round a cell with a comma."
            )
        if is_plain and len(cells) <= max(start.columns):
            raise _stray_quote(path, line, "it has too few cells")
        if len(heading) == 1 and path.suffix.lower() == ".tsv" and "\n" in cells[0]:
            raise _stray_quote(path, line, "the quotation marks may or may not join several lines into one text")
        cells += [""] * (len(heading) - len(cells))
        if is_ours:  # in which an apostrophe keeps a spreadsheet from running a cell
            cells[:] = [cell[1:] if cell and as_text(cell[1:]) == cell else cell for cell in cells]
    return Table(heading, rows, start.columns[0], next(iter(start.columns[1:]), None))


def _cells(line: str, delimiter: str) -> list[str]:
    """Split one line, if no cell is far too long for a heading or a path."""
    return [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])]


def _find_start(lines: list[str], headings: list[tuple[str, ...]], names_item: Callable[[str], bool]) -> _Start | None:
    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in [found for found in _DELIMITERS if found in line] or [_NO_DELIMITER]:
            cells = _cells(line, delimiter)
            lowered = [cell.lower() for cell in cells]
            columns = [next((lowered.index(name) for name in names if name in lowered), -1) for names in headings]
            if -1 not in columns:
                is_sure = _is_title(lines[:number], delimiter, sum(map(bool, cells)), len(headings))
                return _Start(number, delimiter, columns, True) if is_sure else None
            if len(cells) > 1 and any(map(names_item, cells)):
                columns = [0, 1] if names_item(cells[0]) else [1, 0]
                return None if any(cells[2:]) else _Start(number, delimiter, columns, False)
    return None


def _is_title(lines: list[str], delimiter: str, width: int, names: int) -> bool:
    """Say whether these lines are a title. If they are rows, what was taken for a heading is only another row.

    A title has fewer cells than the heading, or a blank line below it. Two known names outweigh one full line.
    """
    counts = [sum(map(bool, _cells(line, delimiter))) for line in lines]
    full = sum(count >= width for count in counts)
    return full < names or (full == 1 and counts[-1] == 0)


def _no_heading(path: Path, lines: list[str], headings: list[tuple[str, ...]]) -> UserError:
    first = re.split(f"[{_DELIMITERS}]", next(line for line in lines if line.strip())[:200])
    if TEXT_HEADINGS not in headings and {cell.strip('" ').lower() for cell in first} & set(TEXT_HEADINGS):
        return UserError(f"{path} holds texts. Give it to fit --text, or to a TextClassifier.")
    wanted = " and ".join(names[0] for names in headings)
    remedy = f"Head two of them {wanted}" if len(headings) > 1 else f"It has no column headed {wanted}, so head one so"
    return UserError(f"Can't tell the columns of {path}, which starts {some_of(first)}. {remedy}.")


def _stray_quote(path: Path, line: int, cause: str) -> UserError:
    return UserError(
        f"Line {line} of {path} can't be read: {cause}. Look there or above for a stray quotation mark, or save it "
        'as "CSV UTF-8".'
    )
