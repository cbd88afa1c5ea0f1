"""One method's accuracy on each of a domain's episodes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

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
from url_models.errors import UserError
from url_models.progress import progress

OwnHead = Callable[[Tensor, Tensor], Any]  # (features, labels) to anything with a `predict`
# A CPU needs a few problems for each thread, and a GPU as many as its memory holds.
_EPISODES_AT_ONCE = {"cpu": 32, "cuda": 128}
_WEIGHT_ENTRIES_AT_ONCE = 1 << 26


def _percent(predicted: Tensor, episode: Episode) -> Tensor:
    return 100 * (predicted == to_device(episode.query_labels, predicted.device)).double().mean(-1)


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
) -> np.ndarray:
    """Accuracies (episodes, steps), where the steps are just the last unless the method keeps its history."""
    points = 1 + method.options["steps"] if isinstance(method, Method) and method.options.get("history") else 1

    def predict(scorer: Scorer, query: Tensor) -> Tensor:
        if isinstance(scorer, Centroids) and scorer.history is not None:
            return scorer.logits_with(scorer.history, query).argmax(-1)
        return scorer(query).argmax(-1).expand(points, -1)

    def score(group: list[Episode]) -> list[Tensor]:
        tasks = [episode_task(features, episode, widths) for episode in group]
        queries = (features[to_device(episode.query, features.device)] for episode in group)
        if isinstance(method, Method):
            return list(map(_percent, map(predict, method.fit(tasks), queries), group))
        return list(map(_percent, map(partial(_own_prediction, method), tasks, queries), group))

    most = _WEIGHT_ENTRIES_AT_ONCE // (points * features.shape[1] ** 2)
    group_size = max(1, min(most, _EPISODES_AT_ONCE.get(features.device.type, 1)))
    return _shared_out(score, list(batched(episodes, group_size)), title)


class _AlsoAnArray(Tensor):
    """Stays on its device for a head written in torch, and comes to the host for one that reads it as NumPy does."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(force=True), dtype)


def _own_prediction(fit: OwnHead, task: Task, query: Tensor) -> Tensor:
    features, labels, query = (
        each if each.is_cpu else each.as_subclass(_AlsoAnArray) for each in (task.features, task.labels, query)
    )
    predicted = torch.as_tensor(fit(features, labels).predict(query)).as_subclass(Tensor)
    if predicted.shape != (len(query),):
        raise UserError(
            f"A head must predict one label for each of {len(query)} rows, but gave {tuple(predicted.shape)}."
        )
    return predicted


def score_tuning(
    method: Method, backbone: Backbone, domain: Domain, episodes: Sequence[Episode], title: str
) -> np.ndarray:
    """The backbone changes with each episode, so its images are embedded anew."""

    def score(episode: Episode) -> list[Tensor]:
        images = backbone.preprocess(domain.read(episode.support)).to(backbone.device)
        labels = to_device(episode.support_labels, backbone.device)
        tuned, scorer = method.tune(backbone, images, labels, len(episode.classes))
        query = torch.cat([tuned.embed(domain.read(numbers)) for numbers in batched(episode.query, 64)])
        return [_percent(scorer(query).argmax(1), episode)]

    return _shared_out(score, list(episodes), title)
