"""An accuracy estimate from the support set alone."""

from typing import NamedTuple

import torch

from url_models.adaptation.method import Method
from url_models.adaptation.task import Task

FOLDS, LEAST_TESTED = 5, 6


class AccuracyEstimate(NamedTuple):
    """In percent, with Wilson's 95% interval, over `tested` held-out examples."""

    accuracy: float
    low: float
    high: float
    tested: int


def cross_validate(method: Method, task: Task) -> AccuracyEstimate | None:
    """Each class is dealt round the folds. A class's only example stays in the support set, and is never tested."""
    order = task.labels.argsort(stable=True)
    testable = order[task.labels.bincount()[task.labels[order]] > 1]
    if len(testable) < LEAST_TESTED:
        return None
    folds = torch.full_like(task.labels, -1)
    folds[testable] = torch.arange(len(testable), device=folds.device) % FOLDS
    held = [folds == fold for fold in range(FOLDS)]
    right = 0
    for rows in held:  # one at a time, as a head may be large
        scorer = method.fit_many([task._replace(features=task.features[~rows], labels=task.labels[~rows])])[0]
        if not scorer.is_sound():
            raise method.diverged()
        right += int((scorer.logits(task.features[rows]).argmax(1) == task.labels[rows]).sum())
    n, z = len(testable), 1.96
    centre, half = (right + z * z / 2) / (n + z * z), z / (n + z * z) * (right * (n - right) / n + z * z / 4) ** 0.5
    return AccuracyEstimate(100 * right / n, 100 * max(0, centre - half), 100 * min(1, centre + half), n)
