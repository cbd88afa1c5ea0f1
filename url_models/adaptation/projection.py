"""Nearest centroid after a learned d×d matrix: ncc, pa, mokd and ssl-hsic. Many tasks fit in one native call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

import fastkernels as fk
from url_models.adaptation.task import Scorer, Task, cosine_logits

Kernel = Literal["rbf", "imq", "linear"]


@dataclass
class Centroids(Scorer, kind="centroids"):
    means: Tensor  # (classes, d), before the projection
    weight: Tensor | None = None  # None stands for the identity
    losses: Tensor | None = None  # before each step
    scale: Tensor | None = None  # the bandwidth that the search chose
    history: Tensor | None = None  # (steps + 1, d, d)

    def __call__(self, query: Tensor) -> Tensor:
        return self.logits_with(self.weight, query)

    def logits_with(self, weight: Tensor | None, query: Tensor) -> Tensor:
        if weight is None:
            return cosine_logits(query, self.means)
        return cosine_logits(query @ weight.mT, self.means @ weight.mT)


def ncc(tasks: Sequence[Task]) -> list[Centroids]:
    return [Centroids(task.means()) for task in tasks]


def pa(
    tasks: Sequence[Task], *, lr: float = 1.0, steps: int = 40, weight_decay: float = 0.0, history: bool = False
) -> list[Centroids]:
    settings = {"loss": "centroid", "lr": lr, "steps": steps, "weight_decay": weight_decay}
    return _fit(tasks, [True] * len(tasks), lambda *_: settings, history)


def mokd(
    tasks: Sequence[Task],
    *,
    lr: float = 0.25,
    steps: int = 40,
    gamma: float = 3.0,
    weight_decay: float = 0.0,
    kernel: Kernel = "rbf",
    search: Literal["one", "both", "none"] = "one",
    history: bool = False,
) -> list[Centroids]:
    def settings(x: Tensor, labels: Tensor, sizes: list[int]) -> dict[str, Any]:
        options = {"lr": lr, "steps": steps, "gamma": gamma, "weight_decay": weight_decay, **kernel_options(kernel)}
        if search != "none" and kernel != "linear":
            z = functional.normalize(x)
            options["scale_zy"] = search_grid(z, labels, kernel, sizes).scale
            if search == "both":
                options["scale_zz"] = search_grid(z, z, kernel, sizes).scale
        return options

    return _fit(tasks, list(map(has_dependence, tasks)), settings, history)


def ssl_hsic(
    tasks: Sequence[Task],
    *,
    lr: float = 0.25,
    steps: int = 40,
    gamma: float = 0.2,
    weight_decay: float = 0.0,
    kernel: Kernel = "imq",
    history: bool = False,
) -> list[Centroids]:
    """HSIC(Z,Y) ≤ √HSIC(Z,Z) · √HSIC(Y,Y), and the last is about 0.1. A far greater γ only erases Z's structure."""
    settings = {"lr": lr, "steps": steps, "gamma": gamma, "weight_decay": weight_decay, "kernel": kernel}
    return _fit(tasks, list(map(has_dependence, tasks)), lambda *_: {"loss": "ssl-hsic", **settings}, history)


def has_dependence(task: Task) -> bool:
    """With under four rows, or one example in every class, HSIC has nothing to learn from."""
    return len(task.labels) >= max(4, task.classes + 1)


def kernel_options(kernel: Kernel) -> dict[str, Any]:
    """MOKD's IMQ kernel has no median: a grid value C means sigma = 1 and scale = C²."""
    return {"kernel": kernel, "sigma": 1.0 if kernel == "imq" else None}


def search_grid(z: Tensor, other: Tensor, kernel: Kernel, sizes: list[int] | None = None) -> fk.BandwidthSearch:
    scales = [value**2 if kernel == "imq" else value for value in fk.DEFAULT_SCALES]
    return fk.search_bandwidth(z, other, scales=scales, sizes=sizes, **kernel_options(kernel))


def _fit(
    tasks: Sequence[Task],
    learnable: list[bool],
    settings: Callable[[Tensor, Tensor, list[int]], dict[str, Any]],
    history: bool,
) -> list[Centroids]:
    scorers = ncc(tasks)
    chosen = [number for number, wanted in enumerate(learnable) if wanted]
    if not chosen:
        return scorers
    x = torch.cat([tasks[number].features for number in chosen])
    labels = torch.cat([tasks[number].labels for number in chosen])
    sizes = [len(tasks[number].labels) for number in chosen]
    options = settings(x, labels, sizes)
    weights, losses = fk.fit_projection(x, labels, sizes=sizes, history=history, **options)
    for place, number in enumerate(chosen):
        scorer = scorers[number]
        scorer.weight, scorer.history = (weights[place, -1], weights[place]) if history else (weights[place], None)
        scorer.losses = losses[place]
        scorer.scale = options["scale_zy"][place] if "scale_zy" in options else None
    return scorers
