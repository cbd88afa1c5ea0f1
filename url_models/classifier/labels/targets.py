"""Whether an example has one label or several, and all that follows from that.

Labels have three forms here. An array has the caller's own values. Numbers are what a method takes. A table is
(n, classes) booleans, and is the same for both kinds.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.classifier.labels.corrections import Entry
from url_models.classifier.labels.spelling import (
    Label,
    clean,
    given_label_sets,
    given_labels,
    has_several,
    label_sets,
    require_one_in_a_cell,
    require_present,
    with_one_spelling,
)
from url_models.errors import UserError, some_of, warn
from url_models.methods.auto import Whitening
from url_models.methods.auto.multi_label import MultiLabel, PerLabel
from url_models.methods.base import Method
from url_models.methods.task import Scorer, Task

LEAST_TESTED = 6
Written = tuple[Hashable, Entry, list[Label]]  # an item, the row or folder that names it, and that one's label if any


class Targets(ABC):
    """One kind of labelling."""

    measure: str  # what the share of right answers is called

    # Reading.

    @abstractmethod
    def from_python(self, labels: Any, known: Sequence[Label], literal: bool) -> np.ndarray:
        """Check a caller's labels, and spell them as the `known` classes are."""

    @abstractmethod
    def worth_reading(self, entries: list[Entry], path: Path) -> list[Entry]:
        """Return those of a table's rows that say something."""

    @abstractmethod
    def gathered(self, rows: list[Written], path: Path, new: set[Label]) -> dict[Hashable, list[Label]]:
        """Return each item's labels. Those in `new` are yet to be checked."""

    # The three forms.

    @abstractmethod
    def from_lists(self, lists: Iterable[Iterable[Label]]) -> np.ndarray: ...

    @abstractmethod
    def to_lists(self, labels: np.ndarray) -> list[list[Label]]: ...

    @abstractmethod
    def for_caller(self, labels: np.ndarray) -> Any: ...

    @abstractmethod
    def numbered(
        self, labels: np.ndarray, declared: Iterable[Label], device: torch.device
    ) -> tuple[np.ndarray, Tensor]:
        """Return the classes, with any `declared` ones that have no example, and the numbers."""

    @abstractmethod
    def from_numbers(self, numbers: Tensor, classes: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def table(self, numbers: Tensor, classes: int) -> Tensor: ...

    @abstractmethod
    def from_table(self, table: Tensor, classes: np.ndarray) -> np.ndarray: ...

    # Fitting.

    def fitter(self, method: Method, with_extras: bool = False) -> Method:
        """Return the method's form for these labels. `with_extras` says that there are names or unlabelled rows."""
        return method

    @abstractmethod
    def as_examples(self, keys: list[int], lists: list[list[Label]]) -> dict[int, list[Label]]:
        """Return the rows that count as examples, with their labels. True copies have the same key."""

    @abstractmethod
    def dealt(self, task: Task, most: int) -> list[Tensor]:
        """Return the rows of each of up to `most` folds, with one row for each group of near-duplicates."""

    # Answering.

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def decided(self, probabilities: Tensor, scorer: Scorer) -> Tensor:
        """Return the table of the labels that are given."""

    @abstractmethod
    def confidence(self, probabilities: Tensor, given: Tensor) -> Tensor:
        """Return how sure each row's answer is."""

    @abstractmethod
    def dispute(self, probabilities: Tensor, given: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """Return the odds against each row's own labels, and the probability of the answer that disputes them."""


class OneLabel(Targets):
    measure = "accuracy"

    def from_python(self, labels: Any, known: Sequence[Label], literal: bool) -> np.ndarray:
        if has_several(labels):
            raise UserError("This classifier gives one label to each example. For several, fit it again with lists.")
        return given_labels(labels, known, literal)

    def worth_reading(self, entries: list[Entry], path: Path) -> list[Entry]:
        labelled = [entry for entry in entries if clean(entry.label)]
        if labelled and len(labelled) < len(entries):
            blank = [entry.line for entry in entries if not clean(entry.label)]
            warn(f"Ignoring the lines of {path} that have no label: {some_of(blank)}.")
        return labelled

    def gathered(self, rows: list[Written], path: Path, new: set[Label]) -> dict[Hashable, list[Label]]:
        found: dict[Hashable, list[Label]] = {}
        for item, entry, labels in rows:
            if found.setdefault(item, labels) != labels:
                raise UserError(
                    f"Line {entry.line} of {path} calls {entry.name!r} {labels[0]!r}, after {found[item][0]!r}. "
                    "Keep one of them, or fit with --multi-label."
                )
        return found

    def from_lists(self, lists: Iterable[Iterable[Label]]) -> np.ndarray:
        return np.array([label for (label,) in lists])

    def to_lists(self, labels: np.ndarray) -> list[list[Label]]:
        return [[label] for label in labels.tolist()]

    def for_caller(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def numbered(
        self, labels: np.ndarray, declared: Iterable[Label], device: torch.device
    ) -> tuple[np.ndarray, Tensor]:
        values = np.array([*labels.tolist(), *declared]) if declared else labels
        classes, numbers = numbered_labels(values, len(values), device)
        return classes, numbers[: len(labels)]

    def from_numbers(self, numbers: Tensor, classes: np.ndarray) -> np.ndarray:
        return classes[numbers.numpy(force=True)]

    def table(self, numbers: Tensor, classes: int) -> Tensor:
        return numbers[:, None] == torch.arange(classes, device=numbers.device)

    def from_table(self, table: Tensor, classes: np.ndarray) -> np.ndarray:
        return classes[table.numpy(force=True).argmax(1)]

    def as_examples(self, keys: list[int], lists: list[list[Label]]) -> dict[int, list[Label]]:
        return {row: own for row, own in enumerate(lists) if own}

    def dealt(self, task: Task, most: int) -> list[Tensor]:
        """Every class gives to the first fold first, so a tested class has no fewer examples left than its equals.

        A class's only group stays in the support set.
        """
        rows = task.distinct()
        labels, order = task.labels[rows].sort(stable=True)
        places = torch.arange(len(rows), device=rows.device) - torch.searchsorted(labels, labels)
        folds = (places % most).where(labels.bincount()[labels] > 1, -1)
        return [own for fold in range(most) if len(own := rows[order][folds == fold])]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def decided(self, probabilities: Tensor, scorer: Scorer) -> Tensor:
        return self.table(probabilities.argmax(1), probabilities.shape[1])

    def confidence(self, probabilities: Tensor, given: Tensor) -> Tensor:
        return probabilities.amax(1)

    def dispute(self, probabilities: Tensor, given: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        return probabilities.amax(1) / (probabilities * truth).sum(1), probabilities.amax(1)


class SeveralLabels(Targets):
    """An array has a tuple for each example, and the numbers are the table."""

    measure = "share with every label right"

    def from_python(self, labels: Any, known: Sequence[Label], literal: bool) -> np.ndarray:
        return given_label_sets(labels, known, literal)

    def worth_reading(self, entries: list[Entry], path: Path) -> list[Entry]:
        return entries  # a blank label means none

    def gathered(self, rows: list[Written], path: Path, new: set[Label]) -> dict[Hashable, list[Label]]:
        require_one_in_a_cell(new, path)
        found = defaultdict[Hashable, list[Label]](list)
        for item, _, labels in rows:
            found[item] += labels
        return found

    def from_lists(self, lists: Iterable[Iterable[Label]]) -> np.ndarray:
        return label_sets(lists)

    def to_lists(self, labels: np.ndarray) -> list[list[Label]]:
        return list(map(list, labels))

    def for_caller(self, labels: np.ndarray) -> list[list[Label]]:
        return self.to_lists(labels)

    def numbered(
        self, labels: np.ndarray, declared: Iterable[Label], device: torch.device
    ) -> tuple[np.ndarray, Tensor]:
        classes, columns = np.unique([label for own in labels for label in own], return_inverse=True)
        if not len(classes):
            raise UserError("No example has a label. Give each label at least one example with it, and one without.")
        table = np.zeros((len(labels), len(classes)), bool)
        table[np.repeat(np.arange(len(labels)), list(map(len, labels))), columns] = True
        if everywhere := classes[table.all(0)].tolist():
            raise UserError(
                f"Every example has the label {some_of(map(repr, everywhere))}. Give some that lack it too."
            )
        return classes, torch.as_tensor(table, device=device)

    def from_numbers(self, numbers: Tensor, classes: np.ndarray) -> np.ndarray:
        return self.from_table(numbers, classes)

    def table(self, numbers: Tensor, classes: int) -> Tensor:
        return numbers

    def from_table(self, table: Tensor, classes: np.ndarray) -> np.ndarray:
        return label_sets(classes[own].tolist() for own in table.numpy(force=True))

    def fitter(self, method: Method, with_extras: bool = False) -> Method:
        require_own_head(method, "Several labels for an example")
        if with_extras:
            raise UserError("With several labels each, it learns from the examples alone. Give no names or unlabelled.")
        return MultiLabel()

    def as_examples(self, keys: list[int], lists: list[list[Label]]) -> dict[int, list[Label]]:
        """True copies are one example, with the labels of all. So an image may lie in the folder of each label."""
        firsts, found = dict[int, int](), defaultdict[int, list[Label]](list)
        for row, (key, own) in enumerate(zip(keys, lists, strict=True)):
            found[firsts.setdefault(key, row)] += own
        return found

    def dealt(self, task: Task, most: int) -> list[Tensor]:
        rows = task.distinct()
        rows = rows[combinations(task.labels[rows]).argsort(stable=True)]
        return [rows[fold::most] for fold in range(most if len(rows) >= LEAST_TESTED else 0)]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def decided(self, probabilities: Tensor, scorer: Scorer) -> Tensor:
        assert isinstance(scorer, PerLabel)
        return probabilities >= scorer.thresholds

    def confidence(self, probabilities: Tensor, given: Tensor) -> Tensor:
        """An answer is as sure as its least sure label."""
        return torch.where(given, probabilities, 1 - probabilities).amin(1)

    def dispute(self, probabilities: Tensor, given: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """An example is as suspect as the label that is most surely disputed."""
        sure = (torch.where(truth, 1 - probabilities, probabilities) * (truth != given)).amax(1)
        return sure / (1 - sure), sure


def targets_for(labels: Any, multi_label: bool = False) -> Targets:
    return SeveralLabels() if multi_label or has_several(labels) else OneLabel()


def require_own_head(method: Method, feature: str) -> None:
    if not isinstance(method, Whitening):
        raise UserError(f"{feature} need the method auto or whitened, but it is {method.name}.")


def combinations(numbers: Tensor) -> Tensor:
    """Return one number for each row, which those with the same label or labels share."""
    return numbers if numbers.ndim == 1 else numbers.unique(dim=0, return_inverse=True)[1]


def numbered_labels(labels: Any, rows: int, device: torch.device) -> tuple[Any, Tensor]:
    """The distinct label values in order, and each row's place among them."""
    if not isinstance(labels, Tensor):
        require_present(labels)
    labels = labels.to(device) if isinstance(labels, Tensor) else np.asarray(labels)
    if tuple(labels.shape) != (rows,):
        raise UserError(
            f"Give one label for each of the {rows} examples, but the labels have shape {tuple(labels.shape)}."
        )
    if (labels != labels).any():
        raise UserError("Some labels are NaN. Leave those examples out.")
    if isinstance(labels, Tensor):
        classes, numbers = labels.unique(return_inverse=True)
    else:
        classes, numbers = np.unique(with_one_spelling(labels), return_inverse=True)
    if len(classes) < 2:
        raise UserError(f"A classifier needs examples of at least 2 classes, but got {len(classes)}.")
    return classes, torch.as_tensor(numbers, device=device)
