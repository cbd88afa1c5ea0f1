"""Nearest centroid after learned d×d matrices. Many tasks fit in one native call."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from url_models.errors import UserError
from url_models.limits import MOST_HISTORY_ENTRIES
from url_models.methods.base import Method
from url_models.methods.scorers import Centroids
from url_models.methods.task import Scorer, Task

Kernel = Literal["rbf", "imq", "linear"]
# A CPU needs a few problems for each thread, and a GPU as many as its memory holds.
_TASKS_AT_ONCE = {"cpu": 32, "cuda": 128}
_WEIGHT_ENTRIES_AT_ONCE = 1 << 26


class Projection(Method):
    """A subclass writes `descend`."""

    steps: int = 40
    history: bool = False  # keep the weights after each step
    _matrices = 1
    _scorer: type[Centroids] = Centroids

    def descend(self, x: Tensor, labels: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weights, losses and any bandwidth of each task, whose rows follow one another in x."""
        raise NotImplementedError

    def can_learn(self, task: Task) -> bool:
        return True

    def fit(self, task: Task) -> Centroids:
        return self.fit_many([task])[0]

    def fit_many(self, tasks: Sequence[Task]) -> list[Centroids]:
        self._require_room(tasks[0].features.shape[1])
        scorers = [self._scorer(task.means()) for task in tasks]
        chosen = [(task, scorer) for task, scorer in zip(tasks, scorers, strict=True) if self.can_learn(task)]
        if not chosen:
            return scorers
        x, labels = torch.cat([task.features for task, _ in chosen]), torch.cat([task.labels for task, _ in chosen])
        weights, losses, scales = self.descend(x, labels, [len(task.labels) for task, _ in chosen])
        for place, (_, scorer) in enumerate(chosen):
            scorer.weight, scorer.history = (
                (weights[place, -1], weights[place]) if self.history else (weights[place], None)
            )
            scorer.losses, scorer.scale = losses[place], None if scales is None else scales[place]
        return scorers

    def _tasks_at_once(self, width: int, device: torch.device) -> int:
        self._require_room(width)
        most = _WEIGHT_ENTRIES_AT_ONCE // (self._curve_points() * self._matrices * width**2)
        return max(1, min(most, _TASKS_AT_ONCE.get(device.type, 1)))

    def _curve_points(self) -> int:
        return 1 + self.steps if self.history else 1

    def _took_no_step(self, scorer: Scorer) -> bool:
        return isinstance(scorer, Centroids) and scorer.weight is None and self.steps > 0

    def _require_room(self, width: int) -> None:
        most = max(0, MOST_HISTORY_ENTRIES // (self._matrices * width**2) - 1)
        if self.history and self.steps > most:
            raise UserError(
                f"{self.name} can keep the weights of at most {most:,} steps at "
                f"a width of {width}, but has {self.steps:,}. Take fewer steps, or leave out --curves."
            )


def has_dependence(task: Task) -> bool:
    """Say whether HSIC has anything to learn from. That takes four rows, and a class with two examples."""
    return len(task.labels) >= max(4, task.classes + 1)
