"""`copa`: one learned matrix for examples and another for centroids, trained as CLIP is (Tian et al. 2024)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

import fastkernels as fk
from url_models.methods.base import EvaluationSetting
from url_models.methods.heads.projection import Projection
from url_models.methods.scorers import Centroids, cosine_logits


@dataclass
class TwoProjections(Centroids, kind="two projections"):
    """CoPA's scorer. Each weight is (2, d, d): A, for the queries, and B, for the means."""

    def logits_with(self, weight: Tensor | None, query: Tensor) -> Tensor:
        assert weight is not None
        of_queries, of_means = weight.unbind(-3)
        return cosine_logits(query @ of_queries.mT, self.means @ of_means.mT)


class Copa(Projection):
    name = "copa"
    steps: int = 50
    lr: float = 1e-3
    weight_decay: float = 0.1
    _matrices = 2
    _scorer = TwoProjections

    def descend(self, x: Tensor, labels: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor, None]:
        return *fk.fit_copa(x, labels, sizes=sizes, **self.options), None

    def paper_options(self, setting: EvaluationSetting) -> dict[str, Any]:
        return {"lr": 5e-3, "weight_decay": 0.0} if setting.domain in ("traffic_sign", "mnist") else {}
