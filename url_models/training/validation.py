"""The method's accuracy on fixed episodes of each domain's validation classes, and which weights to keep."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np
import torch.distributed as dist

from url_models.adaptation.head import usable_rows
from url_models.adaptation.scoring import Exam, score
from url_models.data.domain import Domain
from url_models.data.episodes import MIN_WAYS, sample_episodes
from url_models.devices import world_size
from url_models.errors import warn
from url_models.progress import progress
from url_models.training.learner import Learner


class Validation:
    def __init__(self, domains: Sequence[Domain], episodes: int) -> None:
        self.exams = []
        for domain in (each for each in domains if each.labelled):
            usable = sum(domain.classes[number].size >= 2 for number in domain.class_numbers("val"))
            if usable < 2:
                warn(f"{domain.name} has under 2 validation classes, so it has no say in which step is best.")
                continue
            drawn = sample_episodes(domain, episodes, split="val", ways=usable if usable < MIN_WAYS else None)
            self.exams.append(Exam.of(domain, drawn))

    def read_images(self) -> None:
        """So that an unreadable one is found before any training."""
        for exam in self.exams:
            deque(progress(exam.domain.read(exam.numbers), f"checking {exam.domain.name}", total=len(exam.numbers)), 0)

    def __call__(self, learner: Learner) -> dict[str, float]:
        """In percent, or NaN where the features or a fit are not finite."""
        if world_size() > 1:  # without synchronised batch norm, each process has its own running statistics
            for buffer in learner.buffers():
                dist.broadcast(buffer, 0)
        found, trained, method = {}, learner.settings.trained_domains, learner.method.frozen()
        for exam in self.exams:
            name = exam.domain.name
            scored = method.validated_as(trained.index(name) if name in trained else None)
            exam = exam.embedded(learner.backbones, [scored])
            usable = all(usable_rows(each.final).all() for each in exam.features)
            accuracies = score(scored, learner.backbones, exam, f"validating {name}").accuracies if usable else None
            found[name] = math.nan if accuracies is None else float(accuracies[:, -1].mean())
        return found


def mean_of(accuracies: Mapping[str, float]) -> float:
    return float(np.mean(list(accuracies.values()) or [0]))


def is_better(rule: str, accuracies: Mapping[str, float], best: float, kept: Mapping[str, float]) -> bool:
    """Than the kept weights, whose mean was `best`, or −∞ if there are none."""
    if rule == "majority" and best > -math.inf:
        return 2 * sum(accuracy > kept.get(name, 0) for name, accuracy in accuracies.items()) >= len(accuracies)
    return rule == "last" or mean_of(accuracies) >= best
