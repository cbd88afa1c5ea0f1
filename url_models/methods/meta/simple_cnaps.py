"""`simple-cnaps`: CNAPS's FiLM under a Mahalanobis distance to each class (Bateni et al. 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.methods.meta import film
from url_models.methods.task import Scorer, Task

# The covariance of a class with one example. The released code, by accident, fills every entry of it with the
# variance of that example's coordinates.
OneShot = Literal["released", "zero"]


@dataclass
class Ellipsoids(Scorer, kind="ellipsoids"):
    """Mahalanobis distances with a stable gradient, which the eigenbasis of `mahalanobis` would not give."""

    means: Tensor  # (classes, d)
    factors: Tensor  # (classes, d, d): the Cholesky factor of each class's Q

    def __call__(self, query: Tensor) -> Tensor:
        offsets = (query - self.means[:, None]).mT
        return -torch.linalg.solve_triangular(self.factors, offsets, upper=False).square().sum(1).T  # type: ignore[no-any-return]


def ellipsoids(task: Task, one_shot: OneShot) -> Ellipsoids:
    """Fit each class's Q = λΣ_class + (1 − λ)Σ_task + I, with λ = n_c / (n_c + 1)."""
    x, membership, means = task.features, task.membership(), task.means()
    sizes, residuals, centred = membership.sum(1)[:, None, None], x - membership.T @ means, x - x.mean(0)
    of_classes = (membership[:, None] * residuals.T) @ residuals / (sizes - 1).clamp_min(1)
    if one_shot == "released":
        of_classes = of_classes + (sizes == 1) * means.var(1)[:, None, None]
    of_task, share = centred.T @ centred / (len(x) - 1), sizes / (sizes + 1)
    spreads = share * of_classes + (1 - share) * of_task + torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    factors, failed = torch.linalg.cholesky_ex(spreads)
    return Ellipsoids(means, factors.where(failed[:, None, None] == 0, torch.nan))


class SimpleCnaps(film.FilmMethod):
    name = "simple-cnaps"
    fixed_by_training = ("generator",)
    generator: film.Generator = "plain"
    one_shot: OneShot = "released"

    def new_state(self, backbones: Sequence[Backbone]) -> nn.Module:
        return film.FilmState(film.stages_of(backbones[0], self.name), film.GENERATORS[self.generator], True)

    def head(self, task: Task) -> Ellipsoids:
        return ellipsoids(task, self.one_shot)

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        return film.paper_training(domains, 110_000, 5e-4)
