"""`protonet`: a backbone trained on episodes, by the queries' cosines to the centroids (after Snell et al. 2017)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from url_models.adaptation.task import Task
from url_models.adaptation.trainable import Share
from url_models.devices import rank, world_size
from url_models.methods.ncc import Ncc
from url_models.presets import url_training


class Protonet(Ncc):
    name = "protonet"
    training: ClassVar = {}
    trains_backbone = shares_rows = True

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

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        return url_training(domains)
