"""Examples and their labels, from the forms in which users have them."""

import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from url_models.classifier.label_table import Entry, entries_of, labelled_items
from url_models.classifier.labels import (
    given_label_sets,
    given_labels,
    has_several,
    label_sets,
    require_one_in_a_cell,
    written_labels,
)
from url_models.classifier.previews import Preview
from url_models.classifier.tables import Table
from url_models.errors import UserError
from url_models.storage.reader import user_path


class Source:
    """One kind of example, images or texts: how they are listed, read, and known again."""

    noun: str
    column: str  # that holds the items, in the tables that we write

    def each(self, inputs: Any) -> Iterator[Any]:
        """Yield the items that `inputs` stands for."""
        raise NotImplementedError

    def unlabelled(self, inputs: Any) -> list[Any]:
        """Return at most 2,000 evenly spaced items."""
        raise NotImplementedError

    def path_of(self, item: Any) -> str:
        """Return the file that the item names, or ""."""
        raise NotImplementedError

    def files_among(self, items: Iterable[Any]) -> list[str]:
        return [os.path.abspath(path) for item in items if (path := self.path_of(item))]

    def read(self, item: Any) -> Any:
        """Return what an embedder takes."""
        raise NotImplementedError

    def sample(self) -> Any:
        """Return any one item."""
        raise NotImplementedError

    def preview(self, item: Any, content: Any, number: int) -> Preview:
        """Describe an item, given what `read` made of it."""
        raise NotImplementedError

    def keys(self, content: Any) -> list[int]:
        return self.preview(None, content, 0).keys

    def table(self, path: Path) -> Table:
        raise NotImplementedError

    def item_of(self, entry: Entry, table: Path) -> Any:
        """Return the item that a table's row names."""
        raise NotImplementedError

    def in_folder(self, path: Path) -> list[tuple[Any, str]]:
        """Return the items of a folder of classes, each with its label."""
        raise NotImplementedError

    def usable(self, pairs: list[tuple[Any, str]]) -> list[tuple[Any, str]]:
        return pairs


class Labelled(NamedTuple):
    items: list[Any]
    labels: np.ndarray  # (items,). With `multi_label`, each is a tuple
    multi_label: bool
    dropped: Sequence[Entry] = ()  # the rows of a review's corrections that take an example out


def labelled(
    source: Source,
    inputs: Any,
    labels: Any,
    known: Sequence[Any] = (),
    literal: bool = False,
    multi_label: bool = False,
    held: Container[int] = (),
) -> Labelled:
    """Return items and their labels: as given, or else from a folder or a CSV.

    `known` are a classifier's classes, and `held` its examples' keys.
    """
    if labels is None:
        if not isinstance(inputs, str | os.PathLike):
            folder = "a folder with one folder per class, " * (source.noun == "image")
            raise UserError(f"Give {folder}a CSV, or {source.noun}s together with their labels.")
        return _written(source, user_path(inputs), known, literal, multi_label, held)
    items, multi_label = list(source.each(inputs)), multi_label or has_several(labels)
    values = (given_label_sets if multi_label else given_labels)(labels, known, literal)
    if values.shape != (len(items),):
        raise UserError(
            f"Give one label for each of the {len(items)} examples, but the labels have shape {values.shape}."
        )
    return Labelled(items, values, multi_label)


def _written(
    source: Source, path: Path, known: Sequence[Any], literal: bool, multi_label: bool, held: Container[int]
) -> Labelled:
    entries = entries_of(source.table(path), path) if path.is_file() else []
    if path.is_file():
        pairs = labelled_items(entries, path, lambda entry: source.item_of(entry, path), multi_label, held)
    else:
        pairs = source.in_folder(path)
    pairs, dropped = source.usable(pairs), [entry for entry in entries if entry.is_dropped]
    values = written_labels([text for _, text in pairs if text], known, literal, path)
    if not multi_label:
        return Labelled([item for item, _ in pairs], np.array(values), False, dropped)
    if entries and not literal:
        require_one_in_a_cell(set(values) - set(known), path)
    found, remaining = defaultdict[Any, list[Any]](list), iter(values)
    for item, text in pairs:
        found[item] += [next(remaining)] if text else []
    return Labelled(list(found), label_sets(found.values()), True, dropped)
