"""One method's accuracy on each of a domain's episodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from url_models.backbones.backbone import Backbone
from url_models.backbones.embedder import Embedder, Embedding
from url_models.data.domain import Domain
from url_models.data.episodes import Episode
from url_models.data.preprocessing import batched
from url_models.devices import gather, rank, to_device, world_size
from url_models.errors import printable
from url_models.methods.base import Method
from url_models.methods.fitting import combined, fit_scorers, is_transductive, rows_for, task_for, tune_copy
from url_models.methods.task import Scorer, Task
from url_models.progress import progress

_QUERIES_AT_ONCE = 64
MOST_VIEW_BYTES = 1 << 30  # held at once. Views are some twenty times as wide as the final feature


class Scores(NamedTuple):
    """An episode whose fit diverged has NaN, which so travels with the result and costs no wait for the device."""

    accuracies: np.ndarray  # (episodes, steps), where the steps are just the last unless the method keeps its history
    without_steps: int = 0  # episodes in which the method found nothing to learn from


@dataclass(frozen=True)
class EvaluationSet:
    """A domain's episodes. They hold places in `numbers`, which lists the images that any of them has."""

    domain: Domain
    numbers: np.ndarray
    episodes: list[Episode]
    embeddings: Sequence[Embedding] = ()  # of those images, for each backbone
    first: int = 0  # the number of its first episode, where it is a part of a larger set

    @staticmethod
    def of(domain: Domain, episodes: Sequence[Episode]) -> "EvaluationSet":
        return EvaluationSet(domain, *_sampled_images([_with_shuffled_queries(episode) for episode in episodes]))

    def embedded_parts(
        self, backbones: Sequence[Backbone], methods: Sequence[Method], batch_size: int = 64, amp: bool = False
    ) -> Iterator["EvaluationSet"]:
        """Yield runs of episodes with their images embedded, each short enough that its views fit in memory."""
        if all(method.needs_images for method in methods):  # which embed each episode anew
            yield self
            return
        embedder = Embedder(backbones, any(method.uses_views for method in methods))
        for run in self._runs(4 * sum(embedder.view_widths)):
            places, episodes = _sampled_images(self.episodes[run])
            embeddings = embedder.embed_domain(self.domain, self.numbers[places], batch_size, amp)
            yield EvaluationSet(self.domain, self.numbers[places], episodes, embeddings, run.start)

    def _runs(self, bytes_per_image: int) -> Iterator[slice]:
        start, images = 0, set[int]()
        for number, episode in enumerate(self.episodes if bytes_per_image else ()):
            own = {*episode.support.tolist(), *episode.query.tolist()}
            if number > start and (len(images) + len(own - images)) * bytes_per_image > MOST_VIEW_BYTES:
                yield slice(start, number)
                start, images = number, set()
            images |= own
        yield slice(start, None)

    def fits(
        self, method: Method, backbones: Sequence[Backbone], episodes: Sequence[Episode]
    ) -> Iterator[tuple[Scorer, Tensor]]:
        """Yield the method's scorer for each episode, and the rows of that episode's queries."""
        if not method.needs_images:
            scorers = fit_scorers(method, [self.task(episode, method) for episode in episodes])
            queries = (rows_for(method, self._rows(episode.query, method)) for episode in episodes)
            yield from zip(scorers, queries, strict=True)
            return
        for episode in episodes:
            images, labels = self.domain.read(self.numbers[episode.support]), episode.support_labels
            tuned, scorer = tune_copy(
                method, backbones[0], images, to_device(labels, backbones[0].device), len(episode.classes)
            )
            size = len(episode.query) if method.sees_queries_together else _QUERIES_AT_ONCE
            groups = batched(self.numbers[episode.query], size)
            yield scorer, torch.cat([tuned.embed(self.domain.read(group)) for group in groups])

    def task(self, episode: Episode, method: Method) -> Task:
        labels = to_device(episode.support_labels, self.embeddings[0].final.device)
        task = task_for(method, self._rows(episode.support, method), labels, len(episode.classes))
        if is_transductive(method):
            return task._replace(unlabelled=rows_for(method, self._rows(episode.query, method)))
        return task

    def _rows(self, places: np.ndarray, method: Method) -> list[Embedding]:
        wanted = [whole if method.uses_views else Embedding(whole.final) for whole in self.embeddings]
        return [embedding.rows(to_device(places, embedding.final.device)) for embedding in wanted]


def _sampled_images(episodes: Sequence[Episode]) -> tuple[np.ndarray, list[Episode]]:
    """The numbers of the images in any episode, and the episodes with places in that list instead of numbers."""
    numbers = np.unique(np.concatenate([part for episode in episodes for part in (episode.support, episode.query)]))
    places = [
        replace(episode, support=numbers.searchsorted(episode.support), query=numbers.searchsorted(episode.query))
        for episode in episodes
    ]
    return numbers, places


def _with_shuffled_queries(episode: Episode) -> Episode:
    """Shuffle the queries. They are drawn class by class, and their order alone would give their labels away."""
    order = np.random.default_rng([*episode.support, *episode.query]).permutation(len(episode.query))
    return replace(episode, query=episode.query[order], query_labels=episode.query_labels[order])


def score(method: Method, backbones: Sequence[Backbone], test_set: EvaluationSet, title: str) -> Scores:
    """Score the method on each episode. Whole groups of them go to the processes in turn, so any number agree."""
    device, idle = backbones[0].device, []

    def percents(episodes: list[Episode]) -> Tensor:
        rows = []
        for (scorer, queries), episode in zip(test_set.fits(method, backbones, episodes), episodes, strict=True):
            idle.append(method._took_no_step(scorer))
            predicted, sound = scorer.predictions_by_step(queries)
            right = 100 * (predicted == to_device(episode.query_labels, device)).double().mean(-1)
            rows.append(right.where(sound, torch.nan).expand(method._curve_points()))
        return torch.stack(rows)

    width = (
        combined([embedding.final[:1] for embedding in test_set.embeddings], method.teachers).shape[1]
        if test_set.embeddings
        else 0
    )
    groups, own = list(batched(range(len(test_set.episodes)), method._tasks_at_once(width, device))), []
    for group in progress(groups[rank() :: world_size()], title):
        try:
            own.append(percents([test_set.episodes[number] for number in group]))
        except Exception as error:
            first, last = test_set.first + group[0], test_set.first + group[-1]
            which = f"episode {first}" if first == last else f"episodes {first} to {last}"
            error.add_note(printable(f"This was in {which} of {title}."))
            raise
    parts = gather([table.numpy(force=True) for table in own])
    table = np.concatenate([parts[number % len(parts)][number // len(parts)] for number in range(len(groups))])
    return Scores(table, sum(gather(sum(idle))))
