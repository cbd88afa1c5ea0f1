"""The scorers that methods of several groups return."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, InstanceOf, PlainSerializer
from torch import Tensor
from torch.nn import functional

from url_models.methods.task import Scorer

COSINE_SCALE = 10.0


def cosine_logits(query: Tensor, centroids: Tensor) -> Tensor:
    return COSINE_SCALE * functional.normalize(query, dim=-1) @ functional.normalize(centroids, dim=-1).mT


@dataclass
class Centroids(Scorer, kind="centroids"):
    """A `Scorer`: ten times the cosine to each class's mean, after a matrix W if there is one.

    Attributes:
        means: (classes, d), before the projection.
        weight: W, (d, d). None stands for the identity.
        losses: Before each step of its fit.
        scale: The bandwidth that the search chose.
        history: (steps + 1, d, d), if the fit kept it.

    Examples:
        >>> import torch, url_models as um
        >>> um.Centroids(torch.eye(2))(torch.tensor([[3.0, 0.0]])).tolist()
        [[10.0, 0.0]]
    """

    means: Tensor
    weight: Tensor | None = None
    losses: Tensor | None = None
    scale: Tensor | None = None
    history: Tensor | None = None

    def __call__(self, query: Tensor) -> Tensor:
        return self.logits_with(self.weight, query)

    def logits_by_step(self, query: Tensor) -> Tensor:
        return super().logits_by_step(query) if self.history is None else self.logits_with(self.history, query)

    def logits_with(self, weight: Tensor | None, query: Tensor) -> Tensor:
        if weight is None:
            return cosine_logits(query, self.means)
        return cosine_logits(query @ weight.mT, self.means @ weight.mT)


@dataclass
class Linear(Scorer, kind="linear"):
    weight: Tensor  # (classes, d)
    bias: Tensor

    def __call__(self, query: Tensor) -> Tensor:
        return query @ self.weight.T + self.bias


# A scorer as a field of a stored record.
AS_STATE = (
    BeforeValidator(lambda value: Scorer.from_state(value) if isinstance(value, dict) else value),
    PlainSerializer(lambda scorer: scorer.state()),
)
StoredScorer = Annotated[InstanceOf[Scorer], *AS_STATE]
