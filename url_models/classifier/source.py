"""Examples and their labels, from the forms in which users have them. No model is needed yet."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from url_models.classifier.fit.examples import Examples
from url_models.classifier.fit.previews import Preview, Previews
from url_models.classifier.labels.corrections import Entry, KnownExample, decided, entries_of
from url_models.classifier.labels.csv import Table
from url_models.classifier.labels.spelling import Label, clean, written_labels
from url_models.classifier.labels.targets import Targets
from url_models.errors import UserError, some_of, warn
from url_models.methods.auto.unlabelled import evenly_thinned
from url_models.storage.reader import user_path

Content = TypeVar("Content")  # what an encoder takes: pixels, or a text
Item = Any  # one example as the user gave it, such as a path, an array or an open file


class Labelled(NamedTuple):
    """Examples with their labels, and what else a table says."""

    items: list[Item]
    labels: np.ndarray  # (items,). With several labels each, a tuple for each item
    is_review: bool = False  # they are a review's corrections
    dropped: Sequence[Entry] = ()  # the rows of a review's corrections that take an example out


class Source(ABC, Generic[Content]):
    """One kind of example, such as images: how they are listed, read, and known again."""

    noun: str
    column: str  # that holds the items, in the tables that we write. With "path", they are files

    @abstractmethod
    def each(self, inputs: Any) -> Iterator[Item]:
        """Yield the items that `inputs` stands for."""

    @abstractmethod
    def path_of(self, item: Item) -> str:
        """Return the file that the item names, or ""."""

    @abstractmethod
    def read(self, item: Item) -> Content: ...

    @abstractmethod
    def sample(self) -> Content:
        """Return any one item, as it is read."""

    @abstractmethod
    def preview(self, item: Item, content: Content, number: int) -> Preview:
        """Describe an item, given what `read` made of it."""

    @abstractmethod
    def sketches(self, previews: Previews) -> Tensor:
        """Return (n, 64) numbers that are nearly the same for near-duplicates."""

    @abstractmethod
    def table(self, path: Path) -> Table:
        """Read a table of items and labels."""

    @abstractmethod
    def item_of(self, entry: Entry, table: Path) -> Hashable:
        """Return the item that a table's row names."""

    @abstractmethod
    def in_folder(self, path: Path) -> list[tuple[Hashable, str]]:
        """Return the items of a folder of classes, each with its label."""

    def readable(self, items: list[Item]) -> list[bool]:
        """Say which items to use: all of them, unless unreadable ones are to be skipped."""
        return [True] * len(items)

    def keys(self, content: Content) -> list[int]:
        return self.preview(None, content, 0).keys

    def files_among(self, *inputs: Any) -> list[str]:
        """Return the files that these inputs, or lists of them, name outright."""
        items = (item for given in inputs for item in (given if isinstance(given, list | tuple) else [given]))
        return [os.path.abspath(path) for item in items if (path := self.path_of(item))]

    def unlabelled(self, inputs: Any) -> list[Item]:
        """Return at most 2,000 evenly spaced items. One item would be of no use, so a lone string is a path."""
        listed = [] if inputs is None else list(self.each(as_path(inputs)))
        listed = [listed[place] for place in evenly_thinned(len(listed))]
        return [item for item, is_used in zip(listed, self.readable(listed), strict=True) if is_used]

    def labelled(
        self,
        inputs: Any,
        labels: Any,
        targets: Targets,
        known: Sequence[Label],
        literal: bool,
        held: Container[int] = (),
    ) -> Labelled:
        """Return items and their labels: as given, or else from a folder or a CSV.

        `known` are a classifier's classes, and `held` its examples' keys.
        """
        if labels is None:
            if not isinstance(inputs, str | os.PathLike):
                folder = "a folder with one folder per class, " * (self.column == "path")
                raise UserError(f"Give {folder}a CSV, or {self.noun}s together with their labels.")
            return self._written(user_path(inputs), targets, known, literal, held)
        items, values = list(self.each(inputs)), targets.from_python(labels, known, literal)
        if values.shape != (len(items),):
            raise UserError(
                f"Give one label for each of the {len(items)} examples, but the labels have shape {values.shape}."
            )
        return Labelled(items, values)

    def _written(
        self, path: Path, targets: Targets, known: Sequence[Label], literal: bool, held: Container[int]
    ) -> Labelled:
        dropped, is_review = list[Entry](), False
        if path.is_file():
            entries = entries_of(self.table(path), path)
            dropped, entries = [entry for entry in entries if entry.is_dropped], decided(entries, path)
            if not (entries := targets.worth_reading(entries, path)) and not dropped:
                raise UserError(f"{path} has no row with an example and a label, or only unknown ones.")
            rows = self._items_of(entries, path, held)
            is_review = any(entry.key is not None for entry in (*entries, *dropped))
        else:
            rows = [(item, Entry(0, str(item), label)) for item, label in self.in_folder(path)]
        items = list(dict.fromkeys(item for item, _ in rows))
        is_used, everything = dict(zip(items, self.readable(items), strict=True)), {entry.label for _, entry in rows}
        rows = [(item, entry) for item, entry in rows if is_used[item]]
        texts = list(dict.fromkeys(entry.label for _, entry in rows if clean(entry.label)))
        if lost := set(map(clean, everything)) - {"", *map(clean, texts)}:
            raise UserError(f"No {self.noun} of {some_of(sorted(lost))} is readable. Add one, or remove the class.")
        labels = dict(zip(texts, written_labels(texts, known, literal, path), strict=True))
        unchecked = set(labels.values()) - set(known) if path.is_file() and not literal else set()
        written = [(item, entry, [labels[entry.label]] if entry.label in labels else []) for item, entry in rows]
        found = targets.gathered(written, path, unchecked)
        return Labelled(list(found), targets.from_lists(found.values()), is_review, dropped)

    def _items_of(self, entries: list[Entry], table: Path, held: Container[int]) -> list[tuple[Hashable, Entry]]:
        """Find each row's item. A review's row is passed over if its file is no longer the one that was seen."""
        rows, stale = list[tuple[Hashable, Entry]](), []
        for entry in entries:
            if entry.key is not None and entry.key in held:
                rows.append((KnownExample(entry.key), entry))
            elif entry.key is None or self.column != "path" or self._is_as_reviewed(entry, table):
                rows.append((self.item_of(entry, table), entry))
            else:
                stale.append(entry.name)
        if stale := list(dict.fromkeys(stale)):
            warn(
                f"Passing over the corrections of files that have moved or changed since the review: {some_of(stale)}."
            )
        return rows

    def _is_as_reviewed(self, entry: Entry, table: Path) -> bool:
        try:
            return entry.key in self.keys(self.read(self.item_of(entry, table)))
        except UserError:
            return False

    def rows_among(self, examples: Examples, inputs: Any) -> set[int]:
        """Find examples by their paths, so that the files may be gone, or else by their content."""
        by_path, rows, absent = defaultdict(list), set[int](), []
        for row, path in enumerate(examples.previews.paths):
            by_path[path and os.path.abspath(path)].append(row)
        for number, item in enumerate(self.each(inputs)):
            path = self.path_of(item)
            found = by_path[os.path.abspath(path)] if path else []
            if not found and (not path or os.path.exists(path)):
                found = examples.rows_with(self.keys(self.read(item)))
            rows.update(found)
            absent += [] if found else [path or f"{self.noun} {number}"]
        if absent:
            raise UserError(f"These are not among the classifier's examples, so nothing is removed: {some_of(absent)}.")
        return rows


def as_path(inputs: Any) -> Any:
    """Take a lone string for a path, even where other strings are texts."""
    return user_path(inputs) if isinstance(inputs, str | os.PathLike) else inputs
