"""The support set: a classifier's embedded examples, and the changes to them that take no embedding."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from url_models.classifier.fit.previews import Previews
from url_models.classifier.labels.corrections import Entry
from url_models.classifier.labels.spelling import Label, as_in_a_csv
from url_models.classifier.labels.targets import Targets
from url_models.methods.task import Task
from url_models.progress import note

MOST_CROPPED = 128  # examples. Crops treble the embedding, and gain least where there are many


@dataclass(frozen=True)
class Examples:
    targets: Targets
    labels: np.ndarray  # (n,): the caller's own values
    rows: Tensor  # (n, d), as the method takes them
    keys: Tensor  # (n,), on the CPU: only true copies share one
    sketches: Tensor  # (n, 64), on the CPU, for finding near-duplicates. Or (n, 0), where there are none
    previews: Previews
    # These four are as in `Task`.
    widths: tuple[int, ...]
    views: tuple[int, ...] = ()
    unlabelled: Tensor | None = None
    crops: Tensor | None = None
    # By key, the labels that examples had before they were corrected or dropped. Their folders may still say so.
    overruled: Mapping[int, list[Label]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.keys)

    def task(self, declared: Iterable[Label] = ()) -> tuple[np.ndarray, Task]:
        """Return the classes, with any `declared` ones that have no example, and what a method takes."""
        classes, numbers = self.targets.numbered(self.labels, declared, self.rows.device)
        return classes, Task(
            self.rows, numbers, len(classes), self.widths, self.views, self.unlabelled, None, self.crops
        )

    def rows_with(self, keys: Iterable[int]) -> list[int]:
        return torch.isin(self.keys, torch.tensor(list(keys), dtype=torch.int64, device="cpu")).nonzero()[:, 0].tolist()

    def chosen(self, rows: list[int]) -> "Examples":
        return replace(
            self,
            labels=self.labels[rows],
            rows=self.rows[rows],
            keys=self.keys[rows],
            sketches=self.sketches[rows],
            previews=self.previews.chosen(rows),
            crops=None if self.crops is None else self.crops[rows],
        )

    def without(self, rows: Iterable[int]) -> "Examples":
        return self.chosen(sorted(set(range(len(self))) - set(rows)))

    def followed_by(self, other: "Examples") -> "Examples":
        if not len(self):  # an empty array's type would spread to the labels
            return replace(other, unlabelled=self.unlabelled, overruled=self.overruled)
        return replace(
            self,
            labels=np.concatenate([self.labels, other.labels]),
            rows=torch.cat([self.rows, other.rows]),
            keys=torch.cat([self.keys, other.keys]),
            sketches=torch.cat([self.sketches, other.sketches[:, : self.sketches.shape[1]]]),
            previews=self.previews.followed_by(other.previews),
            crops=None if self.crops is None or other.crops is None else torch.cat([self.crops, other.crops]),
        )

    def tidied(self) -> "Examples":
        """Return them as a fit takes them: with copies merged if the targets say so, and crops only of a few."""
        found = self._with_labels(lists := self.targets.to_lists(self.labels))
        found = self if len(found) == len(lists) else found
        return found if len(found) <= MOST_CROPPED else replace(found, crops=None)

    def relabelled(self, by_key: Mapping[int, list[Label]]) -> "Examples":
        pairs = zip(self.keys.tolist(), self.targets.to_lists(self.labels), strict=True)
        return self._with_labels([by_key.get(key, own) for key, own in pairs]) if by_key else self

    def without_classes(self, classes: set[Label]) -> "Examples":
        """With several labels each, the examples stay, as they still teach the other labels."""
        lists = self.targets.to_lists(self.labels)
        return self._with_labels([[label for label in own if label not in classes] for own in lists])

    def without_dropped(self, entries: Sequence[Entry]) -> "Examples":
        """Take out what a review dropped. True copies share a key, and their names tell which of them is to go."""
        rows, names, paths = set[int](), self.previews.names, self.previews.paths
        for entry in entries:
            same = [row for row in self.rows_with([entry.key or 0]) if row not in rows]
            named = [row for row in same if entry.name in (as_in_a_csv(own[row]).strip() for own in (names, paths))]
            nameless = [row for row in same if not (names[row] and paths[row])]
            rows.update((named or nameless)[:1])
        if len(rows) < len(entries):
            note(f"{len(entries) - len(rows)} of the examples to drop are not in the classifier.")
        return self.without(rows)

    def by_key(self) -> dict[int, list[Label]]:
        """Return the labels of each set of true copies."""
        found = defaultdict[int, list[Label]](list)
        for key, own in zip(self.keys.tolist(), self.targets.to_lists(self.labels), strict=True):
            found[key] += own
        return dict(found)

    def overruling(self, before: "Examples") -> "Examples":
        """Remember what corrections have changed since `before`."""
        now, overruled = self.by_key(), dict(self.overruled)
        for key, labels in before.by_key().items():
            if now.get(key) != labels:
                overruled[key] = list(dict.fromkeys([*overruled.get(key, []), *labels]))
        return replace(self, overruled=overruled)

    def overruled_among(self, others: "Examples") -> list[int]:
        """Return those of the others' rows that bring back labels which were corrected."""
        pairs = enumerate(zip(others.keys.tolist(), others.targets.to_lists(others.labels), strict=True))
        return [row for row, (key, own) in pairs if key in self.overruled and set(own) <= set(self.overruled[key])]

    def changes_since(self, before: "Examples") -> str:
        old, new = before.by_key(), self.by_key()
        relabelled = sum(key in old and set(labels) != set(old[key]) for key, labels in new.items())
        added, dropped = (
            Counter(one.keys.tolist()) - Counter(two.keys.tolist()) for one, two in ((self, before), (before, self))
        )
        return f"Added {added.total()} example(s), relabelled {relabelled} and dropped {dropped.total()}."

    def _with_labels(self, lists: list[list[Label]]) -> "Examples":
        kept = self.targets.as_examples(self.keys.tolist(), lists)
        whole = self if len(kept) == len(self) else self.chosen(list(kept))
        return replace(whole, labels=self.targets.from_lists(kept.values()))
