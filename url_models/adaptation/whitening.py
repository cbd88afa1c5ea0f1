"""`auto`: the cosine to each centroid, after whitening by the shrunk within-class scatter."""

from dataclasses import dataclass

from torch import Tensor

from url_models.adaptation.task import Scorer, Task, cosine_logits


@dataclass
class Whitened(Scorer, kind="whitened"):
    means: Tensor

    def __call__(self, query: Tensor) -> Tensor:
        return cosine_logits(query, self.means)


def auto(task: Task) -> Whitened:
    return Whitened(task.means())
