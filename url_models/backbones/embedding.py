"""Features for many episodes, with each sampled image embedded once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from url_models.backbones.backbone import Backbone
from url_models.data.domain import Domain
from url_models.data.episodes import Episode
from url_models.devices import gather, rank, world_size


def sampled_images(episodes: Sequence[Episode]) -> tuple[np.ndarray, list[Episode]]:
    """The numbers of the images in any episode, and the episodes with places in that list instead of numbers."""
    numbers = np.unique(np.concatenate([part for episode in episodes for part in (episode.support, episode.query)]))
    places = [
        replace(episode, support=numbers.searchsorted(episode.support), query=numbers.searchsorted(episode.query))
        for episode in episodes
    ]
    return numbers, places


def embed_shared(backbone: Backbone, domain: Domain, numbers: np.ndarray, batch_size: int = 64) -> Tensor:
    """`embed_domain`, with whole batches shared out among the processes, so that each batch is the same as alone."""
    if world_size() == 1:
        return backbone.embed_domain(domain, numbers, batch_size)
    share = batch_size * -(-len(numbers) // (batch_size * world_size()))
    own = numbers[rank() * share : (rank() + 1) * share]
    parts = gather(backbone.embed_domain(domain, own, batch_size).cpu() if len(own) else None)
    return torch.cat([part for part in parts if part is not None]).to(backbone.device)
