"""`knn`: the nearest example by cosine."""

from dataclasses import dataclass

from torch import Tensor

from url_models.methods.base import Method
from url_models.methods.scorers import cosine_logits
from url_models.methods.task import Scorer, Task


@dataclass
class Neighbours(Scorer, kind="neighbours"):
    support: Tensor
    labels: Tensor
    classes: int

    def __call__(self, query: Tensor) -> Tensor:
        similarity = cosine_logits(query, self.support)
        nearest = similarity.new_empty(len(query), self.classes)
        return nearest.scatter_reduce(1, self.labels.expand_as(similarity), similarity, "amax", include_self=False)


class Knn(Method):
    name = "knn"

    def fit(self, task: Task) -> Neighbours:
        return Neighbours(task.features.clone(), task.labels, task.classes)
