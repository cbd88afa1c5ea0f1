"""Nearest-centroid accuracy on fixed episodes of each domain's validation classes."""

from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist

from url_models.adaptation.head import usable_rows
from url_models.adaptation.task import Task, cosine_logits
from url_models.backbones.backbone import Backbone
from url_models.backbones.embedding import embed_shared, sampled_images
from url_models.data.domain import Domain
from url_models.data.episodes import MIN_WAYS, sample_episodes
from url_models.devices import to_device, world_size
from url_models.errors import warn
from url_models.progress import progress


class Validation:
    def __init__(self, domains: Sequence[Domain], episodes: int) -> None:
        self.sets = []
        for domain in domains:
            usable = sum(domain.classes[number].size >= 2 for number in domain.class_numbers("val"))
            if usable < 2:
                message = f"{domain.name} has under 2 validation classes, so it has no say in which step is best."
                warn(message)
                continue
            drawn = sample_episodes(domain, episodes, split="val", ways=usable if usable < MIN_WAYS else None)
            self.sets.append((domain, *sampled_images(drawn)))

    def read_images(self) -> None:
        """So that an unreadable one is found before any training."""
        for domain, numbers, _ in self.sets:
            deque(progress(domain.read(numbers), f"checking {domain.name}", total=len(numbers)), 0)

    def __call__(self, backbone: Backbone) -> dict[str, float]:
        """In percent, or NaN where the features are not finite."""
        if world_size() > 1:  # without synchronised batch norm, each process has its own running statistics
            for buffer in backbone.buffers():
                dist.broadcast(buffer, 0)
        found = {}
        for domain, numbers, episodes in self.sets:
            features, accuracies = embed_shared(backbone, domain, numbers), []
            for episode in episodes:
                arrays = (episode.support, episode.support_labels, episode.query, episode.query_labels)
                support, labels, query, truth = (to_device(each, features.device) for each in arrays)
                centroids = Task(features[support], labels, len(episode.classes)).means()
                accuracies.append((cosine_logits(features[query], centroids).argmax(1) == truth).double().mean())
            usable = usable_rows(features).all()
            found[domain.name] = 100 * float(torch.stack(accuracies).mean().where(usable, torch.nan))
        return found
