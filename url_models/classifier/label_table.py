"""What a table's rows say: each example's label, and the corrections that a review page saved."""

import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, NamedTuple

from url_models.classifier.labels import clean
from url_models.classifier.tables import Table, filled_rows
from url_models.errors import UserError, some_of, warn
from url_models.progress import note
from url_models.storage.writer import as_text

UNKNOWN_COLUMN = "unknown_label"  # in `predict`'s CSV: the label that stood for none of the classes
ACTION_COLUMN, KEY_COLUMN = "review_action", "review_key"  # in a review page's CSV


class Held(NamedTuple):
    """An example that the classifier has already, so that its file isn't needed."""

    key: int


class Entry(NamedTuple):
    line: int
    name: str  # a path, or a text
    label: str
    key: int | None
    is_dropped: bool
    is_unknown: bool


def key_cell(key: int) -> str:
    """Spell a key with a letter first, so that no spreadsheet takes it for a number."""
    return "k" + key.to_bytes(8, signed=True).hex()


def entries_of(table: Table, path: Path) -> list[Entry]:
    rows = [(line, list(map(as_written, cells))) for line, cells in filled_rows(table, path)]
    heading = [re.sub("[ -]", "_", name) for name in table.heading]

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


def labelled_items(
    entries: list[Entry], path: Path, find: Callable[[Entry], Any], multi_label: bool, held: Container[int]
) -> list[tuple[Any, str]]:
    """Return each item with a label, in the table's order. With `multi_label`, items repeat, and "" is no label."""
    pairs, first_labels = dict[tuple[Any, str], str](), dict[Any, str]()
    blank, undecided = list[int](), list[int]()
    for entry in entries:
        if entry.is_dropped:
            continue
        if entry.is_unknown or (not (label := clean(entry.label)) and not multi_label):
            (undecided if entry.is_unknown else blank).append(entry.line)
            continue
        item = Held(entry.key) if entry.key is not None and entry.key in held else find(entry)
        if first_labels.setdefault(item, label) != label and not multi_label:
            raise UserError(
                f"Line {entry.line} of {path} calls {entry.name!r} {label!r}, after {first_labels[item]!r}. "
                "Keep one of them, or fit with --multi-label."
            )
        pairs.setdefault((item, label), entry.label if label else "")
    if not pairs and not any(entry.is_dropped for entry in entries):
        raise UserError(f"{path} has no row with an example and a label{', but for unknown' * bool(undecided)}.")
    if blank:
        warn(f"Ignoring the lines of {path} that have no label: {some_of(blank)}.")
    if undecided:
        note(f"Passing over {len(undecided)} row(s) of {path} that are still unknown.")
    return [(item, written) for (item, _), written in pairs.items()]


def as_written(cell: str) -> str:
    """Return a cell without the apostrophe that `predict` puts before a name that looks like a formula."""
    return cell[1:] if cell and as_text(cell[1:]) == cell else cell
