"""What a method takes and gives: a `Task`, or in training a `Lesson`, and a `Scorer`."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from url_models.methods.registry import METHODS, method_class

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
        groups: (n,) numbers that near-duplicates within a class share, or None if there are none.
        crops: (n, k, width) final features of k crops of each image, or None. `FewShotClassifier` gives them to `auto`.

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
    groups: Tensor | None = None
    crops: Tensor | None = None

    def rows(self, chosen: Tensor) -> "Task":
        """Return the task with only these rows of the support set."""
        groups, crops = (None if part is None else part[chosen] for part in (self.groups, self.crops))
        return self._replace(features=self.features[chosen], labels=self.labels[chosen], groups=groups, crops=crops)

    def distinct(self) -> Tensor:
        """Return the first row of each group. Near-duplicates would vouch for each other if one were left out."""
        if self.groups is None:
            return torch.arange(len(self.labels), device=self.labels.device)
        return self.groups.new_tensor(np.sort(np.unique(self.groups.numpy(force=True), return_index=True)[1]))

    def membership(self) -> Tensor:
        """Return (classes, n) ones and zeros. Sums by a product with them have a fixed order on every device."""
        return self.features.new_zeros(self.classes, len(self.labels)).scatter_(0, self.labels[None], 1)

    def means(self) -> Tensor:
        """Return each class's mean, as (classes, d)."""
        if self.classes * len(self.labels) > ENTRIES_AT_ONCE:  # a class at a time, in the same fixed order
            by_class = self.features[self.labels.argsort(stable=True)].split(self.labels.bincount().tolist())
            return torch.stack([rows.mean(0) for rows in by_class])
        membership = self.membership()
        return membership @ self.features / membership.sum(1, keepdim=True)


def widened(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


class Lesson(NamedTuple):
    """One domain's training episode: images for a method that needs them, and otherwise features.

    Attributes:
        support: (n, 3, h, w) or (n, d). For a method that draws batches, the batch.
        labels: (n,), from 0 to classes − 1. In a batch, they are the domain's own.
        query: Like `support`, or empty beside a batch.
        query_labels: One for each query.
        classes: How many there are.
        domain: Its place among the training domains.
        widths: As in `Task`.
        step: Of the run.
        chance: That a task is from this domain.

    Examples:
        >>> import torch, url_models as um
        >>> um.Lesson(torch.eye(2), torch.arange(2), torch.ones(1, 2), torch.tensor([0]), 2, domain=0).task().classes
        2
    """

    support: Tensor
    labels: Tensor
    query: Tensor
    query_labels: Tensor
    classes: int
    domain: int
    widths: tuple[int, ...] = ()
    step: int = 0
    chance: float = 1.0

    def task(self) -> Task:
        return Task(self.support, self.labels, self.classes, self.widths)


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
        """Call the scorer on any number of rows, in memory that grows with the result alone."""
        return torch.cat([self(rows) for rows in query.split(_QUERIES_AT_ONCE)])

    def logits_by_step(self, query: Tensor) -> Tensor:
        """Return (steps, n, classes) logits: after each step of a fit that kept its history, or else after the last."""
        return self.logits(query)[None]

    def predictions_by_step(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return (steps, n) labels, and whether they can be trusted."""
        logits = self.logits_by_step(query)
        return logits.argmax(-1), self.is_sound() & ~logits.isnan().any() & logits.amax(-1).isfinite().all()

    def is_sound(self) -> Tensor:
        """Say whether the fit stayed in range.

        A norm overflows long before its entries do, and every cosine is then 0.
        """
        tensors = [value for value in vars(self).values() if isinstance(value, Tensor) and value.is_floating_point()]
        inner = [value.is_sound() for value in vars(self).values() if isinstance(value, Scorer)]
        return torch.stack([tensor.norm().isfinite() for tensor in tensors] + inner or [torch.tensor(True)]).all()

    def state(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"kind": self.kind} | {
            name: value.state() if isinstance(value, Scorer) else value for name, value in values.items()
        }

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Scorer":
        for name in METHODS:
            method_class(name)  # importing a method registers its scorers
        values = {
            name: Scorer.from_state(value) if isinstance(value, dict) and value.get("kind") in Scorer.kinds else value
            for name, value in state.items()
            if name != "kind"
        }
        return Scorer.kinds[state["kind"]](**values)
