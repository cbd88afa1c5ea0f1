"""The method's accuracy on fixed episodes of each domain's validation classes, and which weights to keep."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np
import torch.distributed as dist

from url_models.backbones.checks import usable_rows
from url_models.data.domain import Domain
from url_models.data.episodes import MIN_WAYS, sample_episodes
from url_models.devices import world_size
from url_models.errors import warn
from url_models.evaluation.scoring import EvaluationSet, score
from url_models.methods.learned_state import with_frozen_state
from url_models.progress import progress
from url_models.training.learner import Learner


class Validation:
    def __init__(self, domains: Sequence[Domain], episodes: int) -> None:
        self.validation_sets = []
        for domain in (domain for domain in domains if domain.labelled):
            usable = sum(domain.classes[number].size >= 2 for number in domain.class_numbers("val"))
            if usable < 2:
                warn(f"{domain.name} has under 2 validation classes, so it has no say in which step is best.")
                continue
            drawn = sample_episodes(domain, episodes, split="val", ways=usable if usable < MIN_WAYS else None)
            self.validation_sets.append(EvaluationSet.of(domain, drawn))

    def read_images(self) -> None:
        """Read the validation images, so that an unreadable one is found before any training."""
        for validation_set in self.validation_sets:
            deque(
                progress(
                    validation_set.domain.read(validation_set.numbers),
                    f"checking {validation_set.domain.name}",
                    total=len(validation_set.numbers),
                ),
                0,
            )

    def __call__(self, learner: Learner) -> dict[str, float]:
        """Return each domain's accuracy in percent, or NaN where the features or a fit are not finite."""
        if world_size() > 1:  # without synchronised batch norm, each process has its own running statistics
            for buffer in learner.buffers():
                dist.broadcast(buffer, 0)
        found, trained, method = {}, learner.settings.trained_domains, with_frozen_state(learner.method)
        for validation_set in self.validation_sets:
            name = validation_set.domain.name
            scored = method.validated_as(trained.index(name) if name in trained else None)
            parts = []
            for part in validation_set.embedded_parts(learner.backbones, [scored]):
                usable = all(usable_rows(embedding.final).all() for embedding in part.embeddings)
                scores = score(scored, learner.backbones, part, f"validating {name}") if usable else None
                parts.append([math.nan] if scores is None else scores.accuracies[:, -1])
            found[name] = float(np.concatenate(parts).mean())
        return found


def mean_of(accuracies: Mapping[str, float]) -> float:
    return float(np.mean(list(accuracies.values()) or [0]))


def is_better(rule: str, accuracies: Mapping[str, float], best: float, kept: Mapping[str, float]) -> bool:
    """Say whether this validation beats the best so far, whose mean is `best`: −∞ before the first."""
    if rule == "majority" and best > -math.inf:
        return 2 * sum(accuracy > kept.get(name, 0) for name, accuracy in accuracies.items()) >= len(accuracies)
    return rule == "last" or mean_of(accuracies) >= best
