"""Ways to train a plain backbone: by a classifier for each domain (SDL on one, MDL on several), or on episodes."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from url_models.data.episodes import Episode
from url_models.devices import rank, world_size
from url_models.methods.heads.ncc import Ncc
from url_models.methods.task import Task
from url_models.presets import url_training


class Share(NamedTuple):
    """This process's rows of one domain's batch or episode, where a batch is shared among the processes."""

    features: Tensor
    labels: Tensor  # of those rows, or of the whole episode
    rank_sizes: list[int]  # every process's number of rows
    classifier: nn.Module | None
    episode: Episode | None


class Objective(Ncc):
    """Every domain goes through the backbone in one pass, whose rows the processes share. `ncc` validates it."""

    training: ClassVar = {}
    trains_backbone = True

    def share_loss(self, share: Share) -> Tensor:
        """Return this process's loss on one domain. Its mean over the processes is the domain's loss."""
        raise NotImplementedError

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        return url_training(domains)


class Classification(Objective):
    name = "classification"
    draws = "batches"

    def share_loss(self, share: Share) -> Tensor:
        assert share.classifier is not None
        part = len(share.features) * len(share.rank_sizes) / sum(share.rank_sizes)
        return part * functional.cross_entropy(share.classifier(share.features), share.labels)


class Protonet(Objective):
    """The queries' cosines to the centroids (after Snell et al. 2017)."""

    name = "protonet"

    def share_loss(self, share: Share) -> Tensor:
        features, labels, sizes, _, episode = share
        assert episode is not None
        if world_size() > 1:  # every process gets the whole episode, and the gradient of its own rows
            own = functional.pad(features, (0, 0, sum(sizes[: rank()]), sum(sizes[rank() + 1 :])))
            dist.all_reduce(whole := own.detach().clone())
            features = whole + world_size() * (own - own.detach())
        support = len(episode.support)
        scorer = self.fit(Task(features[:support], labels[:support], len(episode.classes)))
        return functional.cross_entropy(scorer(features[support:]), labels[support:])
