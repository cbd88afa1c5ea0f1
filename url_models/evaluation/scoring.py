"""One method's accuracy on each of a domain's episodes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from url_models.adaptation.methods import Method
from url_models.adaptation.projection import Centroids
from url_models.adaptation.task import Scorer, Task
from url_models.backbones.backbone import Backbone
from url_models.data.domain import Domain
from url_models.data.episodes import Episode
from url_models.data.preprocessing import batched
from url_models.devices import gather, rank, to_device, world_size
from url_models.errors import UserError, printable
from url_models.progress import progress

OwnHead = Callable[[Tensor, Tensor], Any]  # (features, labels) to anything with a `predict`
# A CPU needs a few problems for each thread, and a GPU as many as its memory holds.
_EPISODES_AT_ONCE = {"cpu": 32, "cuda": 128}
_WEIGHT_ENTRIES_AT_ONCE = 1 << 26


class Scores(NamedTuple):
    accuracies: np.ndarray  # (episodes, steps), where the steps are just the last unless the method keeps its history
    without_steps: int = 0  # episodes in which the method found nothing to learn from


def _percent(predicted: Tensor, episode: Episode) -> Tensor:
    return 100 * (predicted == to_device(episode.query_labels, predicted.device)).double().mean(-1)


def _percent_of_logits(logits: Tensor, scorer: Scorer, episode: Episode) -> Tensor:
    """NaN for a fit that diverged, which so travels with the result and costs no wait for the device."""
    return _percent(logits.argmax(-1), episode).where(scorer.is_sound() & logits.isfinite().all(), torch.nan)


def _shared_out(score: Callable[[Any], list[Tensor]], groups: list[Any], title: str) -> np.ndarray:
    """(episodes, steps). Whole groups go to the processes in turn, so results don't depend on their number."""
    own = [torch.stack(score(group)) for group in progress(groups[rank() :: world_size()], title)]
    parts = gather([each.numpy(force=True) for each in own])
    table = np.concatenate([parts[number % len(parts)][number // len(parts)] for number in range(len(groups))])
    return table.reshape(len(table), -1)


def episode_task(features: Tensor, episode: Episode, widths: tuple[int, ...] = ()) -> Task:
    rows, labels = (to_device(each, features.device) for each in (episode.support, episode.support_labels))
    return Task(features[rows], labels, len(episode.classes), widths)


def score_features(
    method: Method | OwnHead, features: Tensor, widths: tuple[int, ...], episodes: Sequence[Episode], title: str
) -> Scores:
    points = 1 + method.options["steps"] if isinstance(method, Method) and method.options.get("history") else 1
    idle: list[bool] = []

    def accuracy(scorer: Scorer, query: Tensor, episode: Episode) -> Tensor:
        if isinstance(scorer, Centroids) and scorer.history is not None:
            return _percent_of_logits(scorer.logits_with(scorer.history, query), scorer, episode)
        return _percent_of_logits(scorer.logits(query), scorer, episode).expand(points)

    def score(group: list[int]) -> list[Tensor]:
        chosen = [episodes[number] for number in group]
        tasks = [episode_task(features, episode, widths) for episode in chosen]
        queries = (features[to_device(episode.query, features.device)] for episode in chosen)
        if isinstance(method, Method):
            scorers = method.fit(tasks)
            idle.extend(map(method.took_no_step, scorers))
            return list(map(accuracy, scorers, queries, chosen))
        places = (f"episode {number} of {title}" for number in group)
        return list(map(_percent, map(partial(_own_prediction, method), tasks, queries, places), chosen))

    most = _WEIGHT_ENTRIES_AT_ONCE // (points * features.shape[1] ** 2)
    group_size = max(1, min(most, _EPISODES_AT_ONCE.get(features.device.type, 1)))
    return Scores(_shared_out(score, list(batched(range(len(episodes)), group_size)), title), sum(gather(sum(idle))))


class _AlsoAnArray(Tensor):
    """Stays on its device for a head written in torch, and comes to the host for one that reads it as NumPy does."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(force=True), dtype)


def _own_prediction(fit: OwnHead, task: Task, query: Tensor, place: str) -> Tensor:
    features, labels, query = (
        each if each.is_cpu else each.as_subclass(_AlsoAnArray) for each in (task.features, task.labels, query)
    )
    try:
        predicted = torch.as_tensor(fit(features, labels).predict(query)).as_subclass(Tensor)
    except Exception as error:
        error.add_note(printable(f"This was in {place}."))
        raise
    if predicted.shape != (len(query),):
        raise UserError(
            f"A head must predict one label for each of {len(query)} rows, but gave {tuple(predicted.shape)}."
        )
    return predicted


def score_tuning(method: Method, backbone: Backbone, domain: Domain, episodes: Sequence[Episode], title: str) -> Scores:
    """The backbone changes with each episode, so its images are embedded anew."""

    def score(episode: Episode) -> list[Tensor]:
        images = backbone.preprocess(domain.read(episode.support)).to(backbone.device)
        labels = to_device(episode.support_labels, backbone.device)
        tuned, scorer = method.tune(backbone, images, labels, len(episode.classes))
        query = torch.cat([tuned.embed(domain.read(numbers)) for numbers in batched(episode.query, 64)])
        return [_percent_of_logits(scorer.logits(query), scorer, episode)]

    return Scores(_shared_out(score, list(episodes), title))
