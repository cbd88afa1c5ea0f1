"""What every method starts from and gives back."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.nn import functional

COSINE_SCALE = 10.0


class Task(NamedTuple):
    """A support set. Labels run from 0 to classes − 1, and each is present."""

    features: Tensor  # (n, d)
    labels: Tensor  # (n,)
    classes: int
    widths: tuple[int, ...] = ()  # of each teacher's features, where several lie side by side

    def membership(self) -> Tensor:
        """(classes, n) of ones and zeros. Sums by a product with it have a fixed order on every device."""
        return self.features.new_zeros(self.classes, len(self.labels)).scatter_(0, self.labels[None], 1)

    def means(self) -> Tensor:
        membership = self.membership()
        return membership @ self.features / membership.sum(1, keepdim=True)


def cosine_logits(query: Tensor, centroids: Tensor) -> Tensor:
    return COSINE_SCALE * functional.normalize(query, dim=-1) @ functional.normalize(centroids, dim=-1).mT


@dataclass
class Scorer:
    """Maps (n, d) features to (n, classes) logits. Its fields are tensors or plain values, so it can be stored."""

    kinds: ClassVar[dict[str, type["Scorer"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind, Scorer.kinds[kind] = kind, cls

    def __call__(self, query: Tensor) -> Tensor:
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, **{field.name: getattr(self, field.name) for field in fields(self)}}

    @staticmethod
    def from_state(state: dict[str, Any], device: Any) -> "Scorer":
        values = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in state.items()}
        return Scorer.kinds[str(values.pop("kind"))](**values)
