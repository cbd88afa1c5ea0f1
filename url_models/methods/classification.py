"""`classification`: a backbone trained under one classifier for each domain. On one it is SDL, and on several MDL."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional

from url_models.adaptation.trainable import Share
from url_models.methods.ncc import Ncc
from url_models.presets import url_training


class Classification(Ncc):
    name = "classification"
    training: ClassVar = {}
    trains_backbone = shares_rows = True
    draws = "batches"

    def share_loss(self, share: Share) -> Tensor:
        assert share.classifier is not None
        part = len(share.features) * len(share.rank_sizes) / sum(share.rank_sizes)
        return part * functional.cross_entropy(share.classifier(share.features), share.labels)

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        return url_training(domains)
