"""Each step's images. They depend on the seed and the step alone, so a resumed run needs no loader state."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from url_models.backbones.backbone import Backbone
from url_models.data.domain import Domain, ImageRanges
from url_models.data.episodes import Caps, Episode, EpisodeSampler
from url_models.data.preprocessing import Preprocessing, prefetched
from url_models.devices import rank, to_device, world_size
from url_models.errors import UserError, warn
from url_models.methods.base import Method
from url_models.methods.fitting import combined
from url_models.methods.task import Lesson
from url_models.methods.training import trains_on_features
from url_models.progress import progress
from url_models.training.augmentation import as_input, draw_parameters
from url_models.training.settings import Settings

CACHE_BYTES = 2 << 30  # shared among the domains. One that fits is decoded once and kept on the device


class Batch(NamedTuple):
    pixels: Tensor  # uint8: this process's share of each domain in turn
    augmentation: Tensor | None  # its parameters. It is applied within the step, and so is compiled with it
    labels: list[Tensor]  # of that share or, for episodes, of the whole one
    rank_sizes: list[list[int]]  # [process][domain]
    episodes: list[Episode]


class _Source:
    """One domain's training images: resized or, given frozen backbones, as their features."""

    def __init__(self, domain: Domain, method: Method, settings: Settings, frozen: Sequence[Backbone]) -> None:
        self.domain, self.settings, self.frozen, self.teachers = domain, settings, frozen, method.teachers
        self.images = ImageRanges(domain, domain.class_numbers("train"))
        self.cached: tuple[np.ndarray, Tensor] | None = None
        self.sampler = None
        if domain.labelled and (classes := len(domain.class_names("train"))) < 2:
            raise UserError(f"{domain.name} has {classes} training classes, and training needs at least 2.")
        if method.draws == "episodes":
            caps = Caps(settings.max_ways, settings.max_support, settings.max_queries)
            self.sampler = EpisodeSampler(
                domain, "train", "standard", settings.ways, settings.shots, settings.queries, caps
            )

    def cache(self, most_bytes: int, device: torch.device) -> None:
        count, size = len(self.images), self.settings.image_size
        if count * (4 * sum(backbone.width() for backbone in self.frozen) or 3 * size**2) > most_bytes:
            return
        numbers, rows = self.images.locate(np.arange(count))[0], torch.empty(0)
        for start in progress(range(0, count, 256), f"reading {self.domain.name}"):
            part = self.read(numbers[start : start + 256], device)
            rows = rows if start else part.new_empty(count, *part.shape[1:])
            rows[start : start + 256] = part
        self.cached = numbers, rows

    def read(self, numbers: np.ndarray, device: torch.device) -> Tensor:
        if self.cached is not None:
            return self.cached[1][to_device(self.cached[0].searchsorted(numbers), device)]
        if self.frozen:
            return combined(
                [backbone.embed_domain(self.domain, numbers, quiet=True) for backbone in self.frozen], self.teachers
            )
        resized = Preprocessing(self.settings.image_size, self.settings.resize).resized(self.domain.read(numbers))
        return to_device(resized.round_().byte(), device)

    def draw(self, rng: np.random.Generator, *episode_key: int) -> tuple[np.ndarray, np.ndarray, Episode | None]:
        """Image numbers and their labels. An episode's support set comes before its queries."""
        if self.sampler:
            episode = self.sampler.sample(*episode_key)
            numbers = np.concatenate([episode.support, episode.query])
            return numbers, np.concatenate([episode.support_labels, episode.query_labels]), episode
        size, total = self.settings.domains[self.domain.name].batch_size, len(self.images)
        return *self.images.locate(rng.choice(total, size, replace=size > total)), None


class Draw(NamedTuple):
    """One task's images. `rng` goes on to draw their augmentation."""

    place: int  # of its domain
    source: _Source
    numbers: np.ndarray
    labels: np.ndarray
    episode: Episode | None
    rng: np.random.Generator


class Steps:
    """A subclass loads one step."""

    def __init__(
        self, domains: Sequence[Domain], method: Method, settings: Settings, backbones: Sequence[Backbone]
    ) -> None:
        self.settings, self.backbones, self.device = settings, backbones, backbones[0].device
        self.gives_features = trains_on_features(method)
        self.sources = [
            _Source(domain, method, settings, backbones if self.gives_features else []) for domain in domains
        ]
        shares = np.array([settings.domains[name].share for name in settings.trained_domains])
        self.chances, self.count = shares / shares.sum(), settings.tasks or len(shares)

    def draw(self, step: int, task: int) -> Draw:
        """Draw one of a step's `count` tasks, without reading an image."""
        rng = np.random.default_rng((self.settings.seed, step, task))
        place = int(rng.choice(len(self.chances), p=self.chances)) if self.settings.tasks else task
        return Draw(place, self.sources[place], *self.sources[place].draw(rng, self.settings.seed, step, task, 1), rng)

    def from_step(self, first: int) -> Iterator[Any]:
        for source in self.sources:
            source.cache(CACHE_BYTES // len(self.sources), self.device)
        steps = range(first, self.settings.steps)
        if all(source.cached for source in self.sources):  # with nothing to read, threads would only hold up the step
            return map(self.load, steps)
        return prefetched(self.load, steps, self.device)

    def load(self, step: int) -> Any:
        raise NotImplementedError

    def _augmentation(self, parameters: np.ndarray) -> Tensor | None:
        return to_device(parameters, self.device) if self.settings.augment else None


class Batches(Steps):
    """Every domain in each step, with its rows shared among the processes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for name in self.settings.trained_domains:
            if (size := self.settings.domains[name].batch_size) < world_size():
                raise UserError(f"{name} has a batch size of {size}, too few for {world_size()} processes.")

    def load(self, step: int) -> Batch:
        parts, labels, parameters, shares, episodes = [], [], [], [], []
        for task in range(self.count):
            _, source, numbers, classes, episode, rng = self.draw(step, task)
            episodes += [episode] if episode else []
            rows = np.array_split(np.arange(len(numbers)), world_size())
            own = rows[rank()]
            parts.append(source.read(numbers[own], self.device))
            labels.append(to_device(classes if episode else classes[own], self.device))
            parameters.append(draw_parameters(rng, len(numbers))[own])
            shares.append(list(map(len, rows)))
        augmentation = self._augmentation(np.concatenate(parameters))
        return Batch(torch.cat(parts), augmentation, labels, np.transpose(shares).tolist(), episodes)


class Lessons(Steps):
    """Separate tasks, which go to the processes in turn."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.widths = tuple(backbone.width() for backbone in self.backbones) if self.gives_features else ()
        if self.count < world_size():
            warn(f"A step has {self.count} task(s) for {world_size()} processes, so some are idle. Raise --tasks.")

    def load(self, step: int) -> list[Lesson]:
        return [self._lesson(step, task) for task in range(rank(), self.count, world_size())]

    def _lesson(self, step: int, task: int) -> Lesson:
        place, source, numbers, labels, episode, rng = self.draw(step, task)
        rows, preprocess = source.read(numbers, self.device), self.backbones[0].preprocess
        if not self.gives_features:
            assert isinstance(preprocess, Preprocessing)
            rows = preprocess.recoloured(as_input(rows, self._augmentation(draw_parameters(rng, len(numbers)))))
        cut, on_device = len(episode.support if episode else numbers), to_device(labels, self.device)
        classes = len(episode.classes if episode else source.domain.class_numbers("train"))
        chance = float(self.chances[place]) if self.settings.tasks else 1 / self.count
        return Lesson(
            rows[:cut], on_device[:cut], rows[cut:], on_device[cut:], classes, place, self.widths, step, chance
        )
