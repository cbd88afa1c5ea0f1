"""From the caller's label values to the classes in order, and the numbers that a method takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.classifier.labels import require_present, with_one_spelling
from url_models.errors import UserError, some_of


def numbered(
    labels: np.ndarray, multi_label: bool, declared: Iterable[Any] | None, device: torch.device
) -> tuple[Any, Tensor]:
    """Return the classes, with any `declared` ones that have no example, and the labels as (n,) or (n, classes)."""
    if multi_label:
        return _as_table(labels, device)
    values = np.array([*labels.tolist(), *declared]) if declared else labels
    classes, numbers = numbered_labels(values, len(values), device)
    return classes, numbers[: len(labels)]


def _as_table(label_sets: np.ndarray, device: torch.device) -> tuple[np.ndarray, Tensor]:
    classes, columns = np.unique([label for own in label_sets for label in own], return_inverse=True)
    if not len(classes):
        raise UserError("No example has a label. Give each label at least one example with it, and one without.")
    table = np.zeros((len(label_sets), len(classes)), bool)
    table[np.repeat(np.arange(len(label_sets)), list(map(len, label_sets))), columns] = True
    if everywhere := classes[table.all(0)].tolist():
        raise UserError(f"Every example has the label {some_of(map(repr, everywhere))}. Give some that lack it too.")
    return classes, torch.as_tensor(table, device=device)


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
