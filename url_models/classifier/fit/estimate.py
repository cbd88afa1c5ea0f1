"""An accuracy estimate from the support set alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from url_models.classifier.labels.spelling import Label
from url_models.classifier.labels.targets import LEAST_TESTED, OneLabel, Targets
from url_models.methods.base import Method
from url_models.methods.fitting import diverged, fit_scorer
from url_models.methods.task import Task

FOLDS = 5
# A class's variance over the squared distance between classes. It sets how much one more example of each class gains.
_NOISE_OVER_SIGNAL = 1.4


class _Interval(NamedTuple):
    accuracy: float
    low: float
    high: float
    tested: int


class AccuracyEstimate(_Interval):
    """An accuracy in percent, with its 95% interval, over `tested` held-out examples. It unpacks as those four.

    Attributes:
        recall: For each class, the percentage of its held-out examples that got it. None if none could be held out.
    """

    recall: dict[Label, float | None]

    def __new__(
        cls, accuracy: float, low: float, high: float, tested: int, recall: dict[Label, float | None] | None = None
    ) -> Self:
        estimate = super().__new__(cls, accuracy, low, high, tested)
        estimate.recall = recall or {}
        return estimate

    @property
    def untested(self) -> list[Label]:
        """The classes that `accuracy` says nothing of."""
        return [label for label, recall in self.recall.items() if recall is None]

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + (f", untested={self.untested})" if self.untested else ")")


class Fold(NamedTuple):
    """The answers for some rows, from a head that was fitted without them. All but `rows` are (rows, classes)."""

    rows: Tensor
    probabilities: Tensor
    given: Tensor
    truth: Tensor


def folds(method: Method, task: Task, targets: Targets) -> Iterator[Fold]:
    """Predict each row from the other folds. Each group of near-duplicates lies in one."""
    groups = task.distinct() if task.groups is None else task.groups
    for rows in targets.dealt(task, FOLDS):
        scorer = fit_scorer(method, task.rows(~torch.isin(groups, groups[rows])))
        if not scorer.is_sound():
            raise diverged(method)
        probabilities = targets.probabilities(scorer.logits(task.features[rows]))
        truth = targets.table(task.labels[rows], task.classes)
        yield Fold(rows, probabilities, targets.decided(probabilities, scorer), truth)


def cross_validate(method: Method, task: Task, targets: Targets, classes: Sequence[Label]) -> AccuracyEstimate | None:
    """An example is right if all its labels are."""
    if (tested := sum(map(len, targets.dealt(task, FOLDS)))) < LEAST_TESTED:
        return None
    right, counts = 0, task.labels.new_zeros(2, task.classes, dtype=torch.int64)
    for _, _, given, truth in folds(method, task, targets):
        right += int((given == truth).all(1).sum())
        counts += torch.stack([given & truth, truth]).sum(1)
    found, shown = counts.tolist()
    recall = {
        label: 100 * own / total if total else None for label, own, total in zip(classes, found, shown, strict=True)
    }
    estimate = with_interval(right, tested, recall)
    return _with_every_example(estimate, np.array(shown)) if isinstance(targets, OneLabel) else estimate


def _with_every_example(estimate: AccuracyEstimate, sizes: np.ndarray) -> AccuracyEstimate:
    """Allow for the examples that each fold lacked, and for the classes that were not tested.

    A class's margin over its rivals is about normal, with a mean in proportion to 1 / √(1 + noise / examples). So the
    accuracy's normal score, counted from that of chance, grows by that ratio.
    """
    from scipy.special import ndtr, ndtri

    tested, chance = sizes[sizes > 0], ndtri(1 / len(sizes))
    in_a_fold = np.minimum(tested - 1, tested * (1 - 1 / FOLDS))
    gain = np.average(np.sqrt((1 + _NOISE_OVER_SIGNAL / in_a_fold) / (1 + _NOISE_OVER_SIGNAL / tested)), weights=tested)
    # The gain is itself uncertain, so the interval's ends take less of it, and more. One mistake may be a fold's.
    one_more = with_interval(
        min(round(estimate.accuracy * estimate.tested / 100) + 1, estimate.tested), estimate.tested
    )
    gains = 1 + (gain - 1) * np.array([1, 0.5, 1.5])
    scores = ndtri(np.array([estimate.accuracy, estimate.low, one_more.high]) / 100) - chance
    accuracy, low, high = 100 * ndtr(chance + np.where(scores > 0, gains * scores, scores))
    share = len(tested) / len(sizes)
    bounds = float(low * share), float(100 - (100 - high) * share)
    return AccuracyEstimate(float(accuracy), *bounds, estimate.tested, estimate.recall)


def with_interval(right: int, tested: int, recall: dict[Label, float | None] | None = None) -> AccuracyEstimate:
    """Give a share Wilson's interval."""
    from scipy import stats

    low, high = stats.binomtest(right, tested).proportion_ci(0.95, "wilson")
    return AccuracyEstimate(100 * right / tested, 100 * float(low), 100 * float(high), tested, recall)
