"""Episodes as Meta-Dataset draws them (Triantafillou et al., ICLR 2020)."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from url_models.data.domain import Domain, ImageRanges
from url_models.data.loading import DomainLike, load_domain
from url_models.errors import UserError, require_choice, some_of, warn
from url_models.limits import MAX_QUERIES, MAX_SUPPORT, MAX_WAYS, require_at_least

PROTOCOLS = {"standard": (None, None), "5shot": (None, 5), "1shot": (5, 1)}  # (ways, shots); None varies
MIN_WAYS, MAX_LEAVES, MAX_SHOTS = 5, 392, 100


@dataclass(frozen=True)
class Episode:
    """One few-shot task: labelled support images to learn from, and query images to classify.

    Attributes:
        classes: Their names.
        support: Image numbers within the domain, which `Domain.read` takes.
        support_labels: Places in `classes`.
        query: Image numbers.
        query_labels: Places in `classes`.

    Examples:
        >>> import url_models as um
        >>> (episode,) = um.sample_episodes("data/alpha", 1, ways=5, shots=2)
        >>> episode.support_labels.tolist()
        [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    """

    classes: list[str]
    support: np.ndarray
    support_labels: np.ndarray
    query: np.ndarray
    query_labels: np.ndarray


class Caps(NamedTuple):
    """The limits on the parts of an episode that vary."""

    ways: int = MAX_WAYS
    support: int = MAX_SUPPORT
    queries: int = MAX_QUERIES  # of each class


class EpisodeSampler:
    """Checks once that the domain can give such episodes, then draws any of them by number."""

    def __init__(
        self,
        domain: Domain,
        split: str,
        protocol: str = "standard",
        ways: int | None = None,
        shots: int | None = None,
        queries: int | None = None,
        caps: Caps | None = None,
    ) -> None:
        require_choice("protocol", protocol, PROTOCOLS)
        require_at_least(2, ways=ways)
        require_at_least(1, shots=shots, queries=queries)
        self.ways = ways or PROTOCOLS[protocol][0]
        self.shots = shots or PROTOCOLS[protocol][1]
        self.queries, self.caps = queries, caps or Caps()
        self.images = self._large_enough(domain, split)
        self.min_ways = self.ways or min(MIN_WAYS, self.caps.ways)
        if len(self.images) < self.min_ways:
            raise UserError(
                f"{domain.name} has {len(self.images)} usable classes in its {split} split, and an episode needs "
                f"{self.min_ways}. Add classes or images, choose another --split, or lower --ways."
            )
        groups = defaultdict(set)
        for image_class in domain.classes:
            groups[image_class.group or ""].add(image_class.name)
        pools = [sorted(self.images.keys() & set(names)) for names in domain.hierarchy or groups.values()]
        largest = MAX_LEAVES if domain.hierarchy and not self.ways else len(self.images)
        self.pools = sorted(pool for pool in pools if self.min_ways <= len(pool) <= largest)
        self.whole_pool = bool(domain.hierarchy and self.pools)
        if not self.pools:
            warn(f"No group of {domain.name} has {self.min_ways} classes; episodes mix groups.")
            self.pools = [sorted(self.images)]

    def _large_enough(self, domain: Domain, split: str) -> dict[str, ImageRanges]:
        numbers = defaultdict(list)  # a name found in two splits is one class
        for number in domain.class_numbers(split):
            numbers[domain.classes[number].name].append(number)
        images = {name: ImageRanges(domain, parts) for name, parts in numbers.items()}
        needed = (self.shots or 1) + (self.queries or 1)
        if small := [f"{name} ({len(ranges)})" for name, ranges in images.items() if len(ranges) < needed]:
            message = f"{domain.name}: leaving out classes with fewer than {needed} images: {some_of(small, 20)}."
            warn(message)
        return {name: ranges for name, ranges in images.items() if len(ranges) >= needed}

    def sample(self, *key: int) -> Episode:
        """The episode that these integers, usually (seed, number), stand for."""
        rng = np.random.default_rng(key)
        classes = self._classes(rng)
        sizes = np.array([len(self.images[name]) for name in classes])
        spare = sizes.min() - self.shots if self.shots and self.shots > 1 else sizes.min() // 2
        queries = self.queries or min(self.caps.queries, int(spare))
        shots = (
            np.full(len(classes), self.shots) if self.shots else _varying_shots(rng, sizes, queries, self.caps.support)
        )
        drawn = [
            self.images[name].locate(rng.choice(size, count + queries, replace=False))[0]
            for name, size, count in zip(classes, sizes, shots, strict=True)
        ]
        labels = np.arange(len(classes))
        support = np.concatenate([numbers[queries:] for numbers in drawn])
        query = np.concatenate([numbers[:queries] for numbers in drawn])
        return Episode(classes, support, labels.repeat(shots), query, labels.repeat(queries))

    def _classes(self, rng: np.random.Generator) -> list[str]:
        pool = self.pools[rng.integers(len(self.pools))]
        most = min(self.caps.ways, len(pool))
        ways = self.ways or (most if self.whole_pool else int(rng.integers(self.min_ways, most + 1)))
        return [pool[index] for index in rng.choice(len(pool), ways, replace=False)]


def _varying_shots(rng: np.random.Generator, sizes: np.ndarray, queries: int, most: int) -> np.ndarray:
    left = sizes - queries
    total = min(most, np.floor(rng.uniform() * np.minimum(MAX_SHOTS, left) + 1).sum())
    shares = sizes * np.exp(rng.uniform(np.log(0.5), np.log(2), len(sizes)))
    extra = np.floor(shares / shares.sum() * max(0, total - len(sizes))).astype(int)
    return np.minimum(extra + 1, left)


def sample_episodes(
    domain: DomainLike,
    episodes: int = 600,
    *,
    protocol: str = "standard",
    split: str | None = None,
    seed: int = 0,
    ways: int | None = None,
    shots: int | None = None,
    queries: int | None = None,
) -> list[Episode]:
    """Draw the episodes that `evaluate` would. Episode i depends on the seed, the domain's content and i alone.

    Args:
        domain: An image folder, a store or a `Domain`.
        episodes: How many.
        protocol: `"standard"` is Meta-Dataset's, with varying ways and shots. The others are `"5shot"` and `"1shot"`.
        split: `"train"`, `"val"`, `"test"` or `"all"`. By default the test classes, or all of a small domain's.
        seed: Decides the draws.
        ways: Fixes the classes in an episode.
        shots: Fixes the support images of each class.
        queries: Fixes the query images of each class.

    Returns:
        A list of `Episode`s.

    Examples:
        >>> import url_models as um
        >>> (episode,) = um.sample_episodes("data/alpha", 1, ways=5, shots=2)
        >>> len(episode.classes), len(episode.support)
        (5, 10)
    """
    require_at_least(1, episodes=episodes)
    require_at_least(0, seed=seed)
    domain = load_domain(domain)
    sampler = EpisodeSampler(domain, split or domain.evaluation_split(), protocol, ways, shots, queries)
    return [sampler.sample(seed, number) for number in range(episodes)]
