"""A classifier's embedded examples, and the changes to them that take no embedding."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.classifier.label_table import Entry, Held
from url_models.classifier.labels import as_in_a_csv, label_sets
from url_models.classifier.previews import Previews
from url_models.classifier.sources import Labelled, Source
from url_models.errors import UserError, some_of
from url_models.progress import note


@dataclass(frozen=True)
class Examples:
    rows: Tensor  # (n, d), as the method takes them
    labels: np.ndarray  # (n,): the caller's own values. Where there are several labels each, tuples of them
    keys: Tensor  # (n,), on the CPU: only true copies share one
    sketches: Tensor  # (n, 64), on the CPU, for finding near-duplicates. Texts have (n, 0)
    previews: Previews
    crops: Tensor | None = None  # as in `Task`

    def __len__(self) -> int:
        return len(self.keys)

    def chosen(self, rows: list[int]) -> "Examples":
        parts = self.rows[rows], self.labels[rows], self.keys[rows], self.sketches[rows], self.previews.chosen(rows)
        return Examples(*parts, None if self.crops is None else self.crops[rows])

    def without(self, rows: Iterable[int]) -> "Examples":
        return self.chosen(sorted(set(range(len(self))) - set(rows)))

    def followed_by(self, other: "Examples") -> "Examples":
        if not len(self):  # an empty array's type would spread to the labels
            return other
        return Examples(
            torch.cat([self.rows, other.rows]),
            np.concatenate([self.labels, other.labels]),
            torch.cat([self.keys, other.keys]),
            torch.cat([self.sketches, other.sketches]),
            self.previews.followed_by(other.previews),
            None if self.crops is None or other.crops is None else torch.cat([self.crops, other.crops]),
        )

    def rows_with(self, keys: Iterable[int]) -> list[int]:
        return torch.isin(self.keys, torch.tensor(list(keys), dtype=torch.int64)).nonzero()[:, 0].tolist()

    def with_copies_merged(self) -> "Examples":
        """Return one of each set of true copies, with the labels of all. So an image may be in several folders."""
        firsts, labels = dict[int, int](), defaultdict[int, list[Any]](list)
        for row, (key, own) in enumerate(zip(self.keys.tolist(), self.labels, strict=True)):
            firsts.setdefault(key, row)
            labels[key] += own
        return replace(self.chosen(list(firsts.values())), labels=label_sets(labels.values()))

    def corrected(self, given: Labelled) -> "Examples":
        """Apply a review's new labels for the examples that are here already, and take out those that it dropped."""
        new = {
            item.key: label
            for item, label in zip(given.items, given.labels.tolist(), strict=True)
            if isinstance(item, Held)
        }
        labels = [new.get(key, old) for key, old in zip(self.keys.tolist(), self.labels.tolist(), strict=True)]
        changed = replace(self, labels=label_sets(labels) if given.multi_label else np.array(labels)) if new else self
        return changed.without(self._dropped(given.dropped))

    def _dropped(self, entries: Sequence[Entry]) -> set[int]:
        """True copies share a key, and their names tell which of them is to go."""
        rows, names, paths = set[int](), self.previews.names, self.previews.paths
        for entry in entries:
            same = [row for row in self.rows_with([entry.key or 0]) if row not in rows]
            named = [row for row in same if entry.name in (as_in_a_csv(own[row]).strip() for own in (names, paths))]
            nameless = [row for row in same if not (names[row] and paths[row])]
            rows.update((named or nameless)[:1])
        if len(rows) < len(entries):
            note(f"{len(entries) - len(rows)} of the examples to drop are not in the classifier.")
        return rows

    def rows_of(self, source: Source, inputs: Any) -> set[int]:
        """Find examples by their paths, so that the files may be gone, or else by their content."""
        by_path, rows, absent = defaultdict(list), set[int](), []
        for row, path in enumerate(self.previews.paths):
            by_path[path and os.path.abspath(path)].append(row)
        for number, item in enumerate(source.each(inputs)):
            path = source.path_of(item)
            found = by_path[os.path.abspath(path)] if path else []
            if not found and (not path or os.path.exists(path)):
                found = self.rows_with(source.keys(source.read(item)))
            rows.update(found)
            absent += [] if found else [path or f"{source.noun} {number}"]
        if absent:
            raise UserError(f"These are not among the classifier's examples, so nothing is removed: {some_of(absent)}.")
        return rows

    def without_classes(self, classes: set[Any], multi_label: bool) -> "Examples":
        """With several labels each, the examples stay, as they still teach the other labels."""
        if multi_label:
            return replace(
                self, labels=label_sets([label for label in own if label not in classes] for own in self.labels)
            )
        return self.without(row for row, label in enumerate(self.labels.tolist()) if label in classes)
