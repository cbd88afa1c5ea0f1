"""An accuracy estimate from the support set alone."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from url_models.classifier.labels.targets import LEAST_TESTED, Targets
from url_models.methods.base import Method
from url_models.methods.fitting import diverged, fit_scorer
from url_models.methods.task import Task

FOLDS = 5


class AccuracyEstimate(NamedTuple):
    """An accuracy in percent, with Wilson's 95% interval, over `tested` held-out examples."""

    accuracy: float
    low: float
    high: float
    tested: int


class Fold(NamedTuple):
    """The answers for some rows, from a head that was fitted without them. All but `rows` are (rows, classes)."""

    rows: Tensor
    probabilities: Tensor
    given: Tensor
    truth: Tensor


def folds(method: Method, task: Task, targets: Targets) -> Iterator[Fold]:
    """Predict each row from the other folds. Each class is spread evenly over them, and each group lies in one."""
    testable, groups = targets.testable(task), task.distinct() if task.groups is None else task.groups
    for fold in range(min(FOLDS, len(testable))):
        rows = testable[fold::FOLDS]
        scorer = fit_scorer(method, task.rows(~torch.isin(groups, groups[rows])))
        if not scorer.is_sound():
            raise diverged(method)
        probabilities = targets.probabilities(scorer.logits(task.features[rows]))
        truth = targets.table(task.labels[rows], task.classes)
        yield Fold(rows, probabilities, targets.decided(probabilities, scorer), truth)


def cross_validate(method: Method, task: Task, targets: Targets) -> AccuracyEstimate | None:
    """An example is right if all its labels are."""
    if (tested := len(targets.testable(task))) < LEAST_TESTED:
        return None
    return with_interval(
        sum(int((fold.given == fold.truth).all(1).sum()) for fold in folds(method, task, targets)), tested
    )


def with_interval(right: int, tested: int) -> AccuracyEstimate:
    from scipy import stats

    low, high = stats.binomtest(right, tested).proportion_ci(0.95, "wilson")
    return AccuracyEstimate(100 * right / tested, 100 * float(low), 100 * float(high), tested)
