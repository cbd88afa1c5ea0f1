"""What a table's rows say: each example's label, and the corrections that a review page saved."""

import re
from pathlib import Path
from typing import NamedTuple

from url_models.classifier.labels.csv import Table
from url_models.classifier.labels.spelling import clean
from url_models.errors import UserError
from url_models.progress import note

UNKNOWN_COLUMN = "unknown_label"  # in `predict`'s CSV: the label that stood for none of the classes
ACTION_COLUMN, KEY_COLUMN = "review_action", "review_key"  # in a review page's CSV
_FURTHER_LABELS = re.compile(r"(labels?|class|category|intent|tag)[_.]?\d+|(second|secondary|other|extra)_labels?")


class KnownExample(NamedTuple):
    """An example that the classifier has already, so that its file isn't needed."""

    key: int


class Entry(NamedTuple):
    line: int
    name: str  # a path, or a text
    label: str
    key: int | None = None
    is_dropped: bool = False
    is_unknown: bool = False


def key_cell(key: int) -> str:
    """Spell a key with a letter first, so that no spreadsheet takes it for a number."""
    return "k" + key.to_bytes(8, signed=True).hex()


def entries_of(table: Table, path: Path) -> list[Entry]:
    rows = table.rows
    assert table.label_column is not None
    heading = [re.sub("[ -]", "_", name) for name in table.heading]

    for at, name in enumerate(heading):
        if at != table.label_column and _FURTHER_LABELS.fullmatch(name) and any(cells[at] for _, cells in rows):
            raise UserError(
                f"{path} has a second column of labels, {table.heading[at]}. Give each label its own row, with "
                "--multi-label, or delete that column."
            )

    def cell(cells: list[str], column: str) -> str:
        return cells[heading.index(column)] if column in heading else ""

    unknown, entries = {clean(cell(cells, UNKNOWN_COLUMN)) for _, cells in rows} - {""}, []
    for line, cells in rows:
        action, key, label = cell(cells, ACTION_COLUMN).lower(), cell(cells, KEY_COLUMN), cells[table.label_column]
        if action not in ("", "label", "drop"):
            raise UserError(f"Line {line} of {path} has the {ACTION_COLUMN} {action!r}. Write label or drop.")
        if (key or action == "drop") and not re.fullmatch("[kK][0-9a-fA-F]{16}", key):
            raise UserError(f"Line {line} of {path} has no valid {KEY_COLUMN}. Save it from the review page again.")
        number = int.from_bytes(bytes.fromhex(key[1:]), signed=True) if key else None
        entries.append(Entry(line, cells[table.item_column], label, number, action == "drop", clean(label) in unknown))
    return entries


def decided(entries: list[Entry], path: Path) -> list[Entry]:
    """Return the rows that are neither dropped nor still unknown."""
    if undecided := sum(entry.is_unknown and not entry.is_dropped for entry in entries):
        note(f"Passing over {undecided} row(s) of {path} that are still unknown.")
    return [entry for entry in entries if not (entry.is_dropped or entry.is_unknown)]
