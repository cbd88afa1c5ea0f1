"""One method's accuracy on each of a domain's episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from url_models.adaptation.method import Method, Predictor, Support
from url_models.adaptation.teachers import combined
from url_models.backbones.backbone import Backbone
from url_models.backbones.embedding import embed_shared, sampled_images
from url_models.data.domain import Domain
from url_models.data.episodes import Episode
from url_models.data.preprocessing import batched
from url_models.devices import gather, rank, to_device, world_size
from url_models.errors import printable
from url_models.progress import progress

_QUERIES_AT_ONCE = 64


class Scores(NamedTuple):
    """An episode whose fit diverged has NaN, which so travels with the result and costs no wait for the device."""

    accuracies: np.ndarray  # (episodes, steps), where the steps are just the last unless the method keeps its history
    without_steps: int = 0  # episodes in which the method found nothing to learn from


@dataclass(frozen=True)
class Exam:
    """A domain's episodes. They hold places in `numbers`, which lists the images that any of them has."""

    domain: Domain
    numbers: np.ndarray
    episodes: list[Episode]
    features: Sequence[Tensor] = ()  # of those images, for each backbone

    @staticmethod
    def of(domain: Domain, episodes: Sequence[Episode]) -> "Exam":
        return Exam(domain, *sampled_images([_with_shuffled_queries(each) for each in episodes]))

    def embedded(self, backbones: Sequence[Backbone], methods: Sequence[Method], batch_size: int = 64) -> "Exam":
        """With features, unless all the methods embed the images anew for each episode."""
        if all(each.needs_images for each in methods):
            return self
        return replace(self, features=[embed_shared(each, self.domain, self.numbers, batch_size) for each in backbones])

    def support(self, episode: Episode, device: torch.device) -> Support:
        read = partial(self.domain.read, self.numbers[episode.support])
        return Support(
            self._rows(episode.support), to_device(episode.support_labels, device), len(episode.classes), read
        )

    def queries(self, episode: Episode, method: Method, predictor: Predictor) -> Tensor:
        if predictor.tuned is None:
            return combined(self._rows(episode.query), method.teachers)
        size = len(episode.query) if method.sees_queries_together else _QUERIES_AT_ONCE
        groups = batched(self.numbers[episode.query], size)
        return torch.cat([predictor.tuned.embed(self.domain.read(group)) for group in groups])

    def _rows(self, places: np.ndarray) -> list[Tensor]:
        return [each[to_device(places, each.device)] for each in self.features]


def _with_shuffled_queries(episode: Episode) -> Episode:
    """They are drawn class by class, and their order alone would give their labels away."""
    order = np.random.default_rng([*episode.support, *episode.query]).permutation(len(episode.query))
    return replace(episode, query=episode.query[order], query_labels=episode.query_labels[order])


def score(method: Method, backbones: Sequence[Backbone], exam: Exam, title: str) -> Scores:
    """Whole groups of episodes go to the processes in turn, so results don't depend on their number."""
    device, idle = backbones[0].device, []

    def percents(episodes: list[Episode]) -> Tensor:
        predictors, rows = method.adapt(backbones, [exam.support(each, device) for each in episodes]), []
        for predictor, episode in zip(predictors, episodes, strict=True):
            idle.append(method.took_no_step(predictor.scorer))
            predicted, sound = predictor.scorer.predictions_by_step(exam.queries(episode, method, predictor))
            right = 100 * (predicted == to_device(episode.query_labels, device)).double().mean(-1)
            rows.append(right.where(sound, torch.nan).expand(method.curve_points()))
        return torch.stack(rows)

    width = combined([each[:1] for each in exam.features], method.teachers).shape[1] if exam.features else 0
    groups, own = list(batched(range(len(exam.episodes)), method.tasks_at_once(width, device))), []
    for group in progress(groups[rank() :: world_size()], title):
        try:
            own.append(percents([exam.episodes[number] for number in group]))
        except Exception as error:
            which = f"episode {group[0]}" if len(group) == 1 else f"episodes {group[0]} to {group[-1]}"
            error.add_note(printable(f"This was in {which} of {title}."))
            raise
    parts = gather([each.numpy(force=True) for each in own])
    table = np.concatenate([parts[number % len(parts)][number // len(parts)] for number in range(len(groups))])
    return Scores(table, sum(gather(sum(idle))))
