"""One method's accuracy on each of a domain's episodes."""

from collections.abc import Iterator, Sequence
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
from url_models.backbones.stages import Embedded, gathered, viewing
from url_models.data.domain import Domain
from url_models.data.episodes import Episode
from url_models.data.preprocessing import batched
from url_models.devices import gather, rank, to_device, world_size
from url_models.errors import printable
from url_models.progress import progress

_QUERIES_AT_ONCE = 64
MOST_VIEW_BYTES = 1 << 30  # held at once. Views are some twenty times as wide as the final feature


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
    features: Sequence[Embedded] = ()  # of those images, for each backbone
    first: int = 0  # the number of its first episode, where it is a part

    @staticmethod
    def of(domain: Domain, episodes: Sequence[Episode]) -> "Exam":
        return Exam(domain, *sampled_images([_with_shuffled_queries(each) for each in episodes]))

    def in_parts(self, backbones: Sequence[Backbone], methods: Sequence[Method]) -> Iterator["Exam"]:
        """Runs of episodes whose images' views fit in memory. Without views, the whole is one part."""
        wanted = any(each.uses_views for each in methods)
        row_bytes = 4 * sum(sum(viewing(each, wanted).view_widths) for each in backbones)
        run: list[Episode] = []
        images: set[int] = set()
        for number, episode in enumerate(self.episodes):
            own = {*episode.support.tolist(), *episode.query.tolist()} if row_bytes else set()
            if run and (len(images) + len(own - images)) * row_bytes > MOST_VIEW_BYTES:
                yield self._only(run, number - len(run))
                run, images = [], set()
            run.append(episode)
            images |= own
        yield self._only(run, len(self.episodes) - len(run))

    def _only(self, episodes: list[Episode], first: int) -> "Exam":
        places, renumbered = sampled_images(episodes)
        return Exam(self.domain, self.numbers[places], renumbered, first=first)

    def embedded(self, backbones: Sequence[Backbone], methods: Sequence[Method], batch_size: int = 64) -> "Exam":
        """With features, unless all the methods embed the images anew for each episode."""
        if all(each.needs_images for each in methods):
            return self
        viewers = [viewing(each, any(method.uses_views for method in methods)) for each in backbones]
        features = [each.split(embed_shared(each, self.domain, self.numbers, batch_size)) for each in viewers]
        return replace(self, features=features)

    def support(self, episode: Episode, method: Method, device: torch.device) -> Support:
        features, views = self._rows(episode.support, method)
        return Support(
            features,
            to_device(episode.support_labels, device),
            len(episode.classes),
            read=partial(self.domain.read, self.numbers[episode.support]),
            views=views,
            unlabelled=method.rows_of(*self._rows(episode.query, method)) if method.is_transductive else None,
        )

    def queries(self, episode: Episode, method: Method, predictor: Predictor) -> Tensor:
        if predictor.tuned is None:
            return method.rows_of(*self._rows(episode.query, method))
        size = len(episode.query) if method.sees_queries_together else _QUERIES_AT_ONCE
        groups = batched(self.numbers[episode.query], size)
        return torch.cat([predictor.tuned.embed(self.domain.read(group)) for group in groups])

    def _rows(self, places: np.ndarray, method: Method) -> tuple[list[Tensor], list[Tensor]]:
        wanted = [each if method.uses_views else Embedded(each.final) for each in self.features]
        return gathered([each.rows(to_device(places, each.final.device)) for each in wanted])


def _with_shuffled_queries(episode: Episode) -> Episode:
    """They are drawn class by class, and their order alone would give their labels away."""
    order = np.random.default_rng([*episode.support, *episode.query]).permutation(len(episode.query))
    return replace(episode, query=episode.query[order], query_labels=episode.query_labels[order])


def score(method: Method, backbones: Sequence[Backbone], exam: Exam, title: str) -> Scores:
    """Whole groups of episodes go to the processes in turn, so results don't depend on their number."""
    device, idle = backbones[0].device, []

    def percents(episodes: list[Episode]) -> Tensor:
        predictors, rows = method.adapt(backbones, [exam.support(each, method, device) for each in episodes]), []
        for predictor, episode in zip(predictors, episodes, strict=True):
            idle.append(method.took_no_step(predictor.scorer))
            predicted, sound = predictor.scorer.predictions_by_step(exam.queries(episode, method, predictor))
            right = 100 * (predicted == to_device(episode.query_labels, device)).double().mean(-1)
            rows.append(right.where(sound, torch.nan).expand(method.curve_points()))
        return torch.stack(rows)

    width = combined([each.final[:1] for each in exam.features], method.teachers).shape[1] if exam.features else 0
    groups, own = list(batched(range(len(exam.episodes)), method.tasks_at_once(width, device))), []
    for group in progress(groups[rank() :: world_size()], title):
        try:
            own.append(percents([exam.episodes[number] for number in group]))
        except Exception as error:
            first, last = exam.first + group[0], exam.first + group[-1]
            which = f"episode {first}" if first == last else f"episodes {first} to {last}"
            error.add_note(printable(f"This was in {which} of {title}."))
            raise
    parts = gather([each.numpy(force=True) for each in own])
    table = np.concatenate([parts[number % len(parts)][number // len(parts)] for number in range(len(groups))])
    return Scores(table, sum(gather(sum(idle))))
