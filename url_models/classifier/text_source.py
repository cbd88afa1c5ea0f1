"""Short texts as a classifier's examples. A string is a text, and a `Path` a file of them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from url_models.classifier.duplicates import key_of
from url_models.classifier.label_table import Entry, as_written
from url_models.classifier.labels import clean, on_one_line
from url_models.classifier.previews import Preview
from url_models.classifier.sources import Source
from url_models.classifier.tables import Table, decoded, filled_rows, text_column, text_table
from url_models.errors import UserError
from url_models.limits import MOST_CHARACTERS
from url_models.methods.auto.unlabelled import evenly_thinned
from url_models.storage.reader import user_path

TextsLike = str | os.PathLike[str] | Iterable[str]


class TextSource(Source):
    noun = column = "text"

    def each(self, inputs: TextsLike) -> Iterator[str]:
        if isinstance(inputs, os.PathLike):
            yield from self._in_file(user_path(inputs))
            return
        if getattr(inputs, "ndim", 1) > 1 or hasattr(inputs, "columns"):  # a frame would yield its columns' names
            raise UserError("Give one column of texts, and not a whole table.")
        texts = [inputs] if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable) else inputs
        for place, text in enumerate(texts):
            yield from self.each(text) if isinstance(text, os.PathLike) else [_checked(text, f"Text {place}")]

    def unlabelled(self, inputs: TextsLike) -> list[str]:
        """One text would be of no use here, so a lone string names a file."""
        listed = list(self.each(Path(inputs) if isinstance(inputs, str) else inputs))
        return [listed[place] for place in evenly_thinned(len(listed))]

    def path_of(self, item: Any) -> str:
        return os.fspath(item) if isinstance(item, os.PathLike) else ""

    def read(self, item: str) -> str:
        return on_one_line(item)

    def sample(self) -> str:
        return "a"

    def preview(self, item: str, content: str, number: int) -> Preview:
        key = key_of(np.frombuffer(content.encode(), np.uint8))
        return Preview(content, "", np.empty((0, 0, 3), np.uint8), 1.0, [key])

    def table(self, path: Path) -> Table:
        return text_table(path)

    def item_of(self, entry: Entry, table: Path) -> str:
        return self.read(_checked(entry.name, f"The text on line {entry.line} of {table}"))

    def in_folder(self, path: Path) -> list[tuple[Any, str]]:
        raise UserError(f"{path} is not a file. Give a CSV with the columns text and label.")

    def _in_file(self, path: Path) -> list[str]:
        if not path.is_file():
            raise UserError(f"{path} is not a file. Give a CSV with a column headed text, or a text on each line.")
        if path.suffix.lower() in (".csv", ".tsv"):
            table = text_column(path)
            lines = [(line, as_written(cells[table.item_column])) for line, cells in filled_rows(table, path)]
        else:
            lines = [(line, text) for line, text in enumerate(decoded(path).split("\n"), 1) if clean(text)]
        if not lines:
            raise UserError(f"{path} holds no texts.")
        return [_checked(text, f"The text on line {line} of {path}") for line, text in lines]


def _checked(text: Any, owner: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"{owner} is not a string, but {type(text).__name__}. Leave out any that are missing.")
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{owner} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. Split it.")
    if not clean(text):
        raise UserError(f"{owner} is empty, so there is nothing to classify. Leave it out.")
    return str(text)
