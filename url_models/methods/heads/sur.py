"""`sur`: a weight for each teacher, learned on each task (Dvornik et al. 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from url_models.methods.base import Method
from url_models.methods.scorers import cosine_logits
from url_models.methods.task import Scorer, Task


def _gated(features: Tensor, gates: Tensor, widths: Sequence[int]) -> Tensor:
    return torch.cat([gate * part for gate, part in zip(gates, features.split(list(widths), 1), strict=True)], 1)


@dataclass
class Selection(Scorer, kind="selection"):
    means: Tensor
    gates: Tensor  # one per teacher, from 0 to 1
    widths: tuple[int, ...]

    def __call__(self, query: Tensor) -> Tensor:
        return cosine_logits(_gated(query, self.gates, self.widths), _gated(self.means, self.gates, self.widths))


class Sur(Method):
    name = "sur"
    needs_teachers = True
    lr: float = 3000.0  # over the number of classes
    steps: int = 40

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(self, task: Task) -> Selection:
        features, labels, means = task.features.clone(), task.labels.clone(), task.means()
        scores = features.new_zeros(len(task.widths), requires_grad=True)
        optimiser = torch.optim.Adadelta([scores], self.lr / task.classes)
        for _ in range(self.steps):
            optimiser.zero_grad()
            functional.cross_entropy(Selection(means, scores.sigmoid(), task.widths)(features), labels).backward()
            optimiser.step()
        return Selection(means, scores.detach().sigmoid(), task.widths)
