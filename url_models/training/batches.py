"""Each step's images. A batch depends on the seed and the step alone, so a resumed run needs no loader state."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from url_models.data.domain import Domain, ImageRanges
from url_models.data.episodes import Episode, EpisodeSampler
from url_models.data.preprocessing import Preprocessing, prefetched
from url_models.devices import rank, to_device, world_size
from url_models.errors import UserError
from url_models.progress import progress
from url_models.training.augmentation import augment, draw_parameters
from url_models.training.settings import Settings

CACHE_BYTES = 2 << 30  # shared among the domains. One that fits is decoded once and kept on the device


class Batch(NamedTuple):
    images: Tensor  # this process's share of each domain in turn, ready for the network
    labels: list[Tensor]  # of that share or, for protonet, of the whole episode
    rank_sizes: list[list[int]]  # [process][domain]
    episodes: list[Episode]


class _Source:
    """One domain's training images, resized."""

    def __init__(self, domain: Domain, preprocessing: Preprocessing) -> None:
        self.domain, self.preprocessing = domain, preprocessing
        self.images = ImageRanges(domain, domain.class_numbers("train"))
        self.cached: tuple[np.ndarray, Tensor] | None = None

    def cache(self, most_bytes: int, device: torch.device) -> None:
        shape = (len(self.images), 3, self.preprocessing.size, self.preprocessing.size)
        if np.prod(shape) <= most_bytes:
            numbers = self.images.locate(np.arange(shape[0]))[0]
            pixels = torch.empty(shape, dtype=torch.uint8, device=device)
            for start in progress(range(0, len(numbers), 256), f"reading {self.domain.name}"):
                pixels[start : start + 256] = self.read(numbers[start : start + 256], device)
            self.cached = numbers, pixels

    def read(self, numbers: np.ndarray, device: torch.device) -> Tensor:
        if self.cached is None:
            return to_device(self.preprocessing.resized(self.domain.read(numbers)).round_().byte(), device)
        return self.cached[1][to_device(self.cached[0].searchsorted(numbers), device)]


class Batches:
    def __init__(self, domains: Sequence[Domain], settings: Settings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.sources = [_Source(domain, Preprocessing(settings.image_size, settings.resize)) for domain in domains]
        self.samplers = []
        for domain in domains:
            if (classes := len(domain.class_names("train"))) < 2:
                raise UserError(f"{domain.name} has {classes} training classes, and training needs at least 2.")
            if (size := settings.domains[domain.name].batch_size) < world_size():
                raise UserError(f"{domain.name} has a batch size of {size}, too few for {world_size()} processes.")
            if settings.objective == "protonet":
                shape = settings.ways, settings.shots, settings.queries
                self.samplers.append(EpisodeSampler(domain, "train", "standard", *shape))

    def from_step(self, first: int) -> Iterator[Batch]:
        for source in self.sources:
            source.cache(CACHE_BYTES // len(self.sources), self.device)
        return prefetched(self.load, range(first, self.settings.steps), self.device)

    def load(self, step: int) -> Batch:
        parts, labels, parameters, shares, episodes = [], [], [], [], []
        for place, source in enumerate(self.sources):
            rng = np.random.default_rng((self.settings.seed, step, place))
            if self.samplers:
                episodes.append(episode := self.samplers[place].sample(self.settings.seed, step, place, 1))
                numbers = np.concatenate([episode.support, episode.query])
                classes = np.concatenate([episode.support_labels, episode.query_labels])
            else:
                size, total = self.settings.domains[source.domain.name].batch_size, len(source.images)
                numbers, classes = source.images.locate(rng.choice(total, size, replace=size > total))
            rows = np.array_split(np.arange(len(numbers)), world_size())
            own = rows[rank()]
            parts.append(source.read(numbers[own], self.device))
            labels.append(to_device(classes if self.samplers else classes[own], self.device))
            parameters.append(draw_parameters(rng, len(numbers))[own])
            shares.append(list(map(len, rows)))
        images = torch.cat(parts).float()
        if self.settings.augment:
            images = augment(images, to_device(np.concatenate(parameters), self.device))
        images = Preprocessing.normalise(images).contiguous(memory_format=torch.channels_last)
        return Batch(images, labels, np.transpose(shares).tolist(), episodes)
