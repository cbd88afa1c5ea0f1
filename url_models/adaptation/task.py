"""What every method starts from and gives back."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

COSINE_SCALE = 10.0
ENTRIES_AT_ONCE = 1 << 21  # of a table over rows and classes. A larger one is worked through in parts
_QUERIES_AT_ONCE = 512


class Task(NamedTuple):
    """A support set, as a method's `fit` gets it.

    Attributes:
        features: (n, d).
        labels: (n,), from 0 to classes − 1. Each is present.
        classes: How many there are.
        widths: Of each teacher's features, where several lie side by side.
        views: The widths of the last columns, which hold earlier layers for a method that sets `uses_views`.
        unlabelled: (m, d) or None, for a method that sets `uses_unlabelled`.

    Examples:
        >>> import torch, url_models as um
        >>> um.Task(torch.tensor([[1.0], [3.0], [5.0]]), torch.tensor([0, 0, 1]), 2).means().tolist()
        [[2.0], [5.0]]
    """

    features: Tensor
    labels: Tensor
    classes: int
    widths: tuple[int, ...] = ()
    views: tuple[int, ...] = ()
    unlabelled: Tensor | None = None

    def rows(self, chosen: Tensor) -> "Task":
        """With only these rows of the support set."""
        return self._replace(features=self.features[chosen], labels=self.labels[chosen])

    def membership(self) -> Tensor:
        """(classes, n) of ones and zeros. Sums by a product with it have a fixed order on every device."""
        return self.features.new_zeros(self.classes, len(self.labels)).scatter_(0, self.labels[None], 1)

    def means(self) -> Tensor:
        """(classes, d)"""
        if self.classes * len(self.labels) > ENTRIES_AT_ONCE:  # a class at a time, in the same fixed order
            by_class = self.features[self.labels.argsort(stable=True)].split(self.labels.bincount().tolist())
            return torch.stack([rows.mean(0) for rows in by_class])
        membership = self.membership()
        return membership @ self.features / membership.sum(1, keepdim=True)


def widened(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def cosine_logits(query: Tensor, centroids: Tensor) -> Tensor:
    return COSINE_SCALE * functional.normalize(query, dim=-1) @ functional.normalize(centroids, dim=-1).mT


@dataclass
class Scorer:
    """Maps (n, d) features to (n, classes) logits.

    A subclass is a dataclass with a `__call__`. Its fields are tensors or plain values, so a classifier can store it.

    Examples:
        >>> import dataclasses, torch, url_models as um
        >>> @dataclasses.dataclass
        ... class Products(um.Scorer):
        ...     means: torch.Tensor
        ...
        ...     def __call__(self, query):
        ...         return query @ self.means.T
        >>> Products(torch.eye(3)).logits(torch.ones(5, 3)).shape
        torch.Size([5, 3])
    """

    kinds: ClassVar[dict[str, type["Scorer"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        cls.kind = kind or f"own {cls.__name__}"
        Scorer.kinds[cls.kind] = cls

    def __call__(self, query: Tensor) -> Tensor:
        raise NotImplementedError

    def logits(self, query: Tensor) -> Tensor:
        """The same for any number of rows, in memory that grows with the result alone."""
        return torch.cat([self(rows) for rows in query.split(_QUERIES_AT_ONCE)])

    def logits_by_step(self, query: Tensor) -> Tensor:
        """(steps, n, classes): after each step of a fit that kept its history, or else after the last alone."""
        return self.logits(query)[None]

    def predictions_by_step(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """(steps, n) labels, and whether they can be trusted."""
        logits = self.logits_by_step(query)
        return logits.argmax(-1), self.is_sound() & ~logits.isnan().any() & logits.amax(-1).isfinite().all()

    def is_sound(self) -> Tensor:
        """Whether the fit stayed in range. A norm overflows long before its entries do, and every cosine is then 0."""
        tensors = [each for each in vars(self).values() if isinstance(each, Tensor) and each.is_floating_point()]
        return torch.stack([each.norm().isfinite() for each in tensors] or [torch.tensor(True)]).all()

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, **{field.name: getattr(self, field.name) for field in fields(self)}}

    @staticmethod
    def from_state(state: dict[str, Any], device: Any) -> "Scorer":
        values = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in state.items()}
        return Scorer.kinds[str(values.pop("kind"))](**values)


@dataclass
class Linear(Scorer, kind="linear"):
    weight: Tensor  # (classes, d)
    bias: Tensor

    def __call__(self, query: Tensor) -> Tensor:
        return query @ self.weight.T + self.bias
