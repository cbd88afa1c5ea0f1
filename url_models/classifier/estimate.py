"""An accuracy estimate from the support set alone."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from url_models.classifier.duplicates import label_numbers
from url_models.methods.base import Method, Task
from url_models.methods.fitting import diverged, fit_scorer

FOLDS, LEAST_TESTED = 5, 6


class AccuracyEstimate(NamedTuple):
    """An accuracy in percent, with Wilson's 95% interval, over `tested` held-out examples."""

    accuracy: float
    low: float
    high: float
    tested: int


class HeldOut(NamedTuple):
    """The predictions for some rows, by heads that were fitted without them."""

    rows: Tensor
    predicted: Tensor
    confidence: Tensor  # the probability of that class
    label_probability: Tensor  # and that of the row's own label


def _testable(task: Task) -> Tensor:
    """Return the rows to test, class by class: one of each group. A class's only group stays in the support set."""
    rows = task.distinct()
    rows = rows[task.labels[rows].argsort(stable=True)]
    return rows[task.labels[rows].bincount()[task.labels[rows]] > 1]


def _without(task: Task, rows: Tensor) -> Task:
    """Return the task without these rows and their near-duplicates."""
    groups = task.distinct() if task.groups is None else task.groups
    return task.rows(~torch.isin(groups, groups[rows]))


def held_out(method: Method, task: Task) -> HeldOut:
    """Predict each row from the other folds. Each class is spread evenly over them, and each group lies in one."""
    testable, folds = _testable(task), []
    for fold in range(FOLDS):  # one at a time, as a head may be large
        rows = testable[fold::FOLDS]
        if not len(rows):
            folds.append((rows, rows, *task.features.new_empty(2, 0)))
            continue
        scorer = fit_scorer(method, _without(task, rows))
        if not scorer.is_sound():
            raise diverged(method)
        logits = scorer.logits(task.features[rows])
        probabilities = logits.softmax(1)
        own = probabilities.gather(1, task.labels[rows, None])[:, 0]
        folds.append((rows, logits.argmax(1), probabilities.amax(1), own))
    return HeldOut(*map(torch.cat, zip(*folds, strict=True)))


def held_out_sets(method: Method, task: Task) -> tuple[Tensor, Tensor, Tensor]:
    """Do the same for several labels each. Return the rows, and their labels' probabilities, and which are given."""
    testable = task.distinct()
    testable = testable[label_numbers(task.labels[testable]).argsort(stable=True)]  # to spread each over the folds
    folds = [(testable[:0], task.features.new_empty(0, task.classes), task.labels[:0])]
    for fold in range(FOLDS if len(testable) >= LEAST_TESTED else 0):
        rows = testable[fold::FOLDS]
        scorer: Any = fit_scorer(method, _without(task, rows))
        probabilities = scorer.logits(task.features[rows]).sigmoid()
        folds.append((rows, probabilities, probabilities >= scorer.thresholds))
    rows, probabilities, given = map(torch.cat, zip(*folds, strict=True))
    return rows, probabilities, given


def cross_validate(method: Method, task: Task) -> AccuracyEstimate | None:
    """With several labels each, an example is right if all of them are."""
    if task.labels.ndim == 2:
        rows, _, given = held_out_sets(method, task)
        return with_interval(int((given == task.labels[rows]).all(1).sum()), len(rows)) if len(rows) else None
    if len(_testable(task)) < LEAST_TESTED:
        return None
    found = held_out(method, task)
    return with_interval(int((found.predicted == task.labels[found.rows]).sum()), len(found.rows))


def with_interval(right: int, tested: int) -> AccuracyEstimate:
    from scipy import stats

    low, high = stats.binomtest(right, tested).proportion_ci(0.95, "wilson")
    return AccuracyEstimate(100 * right / tested, 100 * float(low), 100 * float(high), tested)
