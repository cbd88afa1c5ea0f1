"""Several teachers' features side by side: selected per task (sur), concatenated or summed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from url_models.adaptation.task import Scorer, Task, cosine_logits


def combined(features: Sequence[Tensor], how: str = "concat") -> Tensor:
    """Each teacher's rows are normalised first, so that none leads by its scale alone."""
    if len(features) == 1:
        return features[0]
    normalised = [functional.normalize(each) for each in features]
    return torch.stack(normalised).sum(0) if how == "sum" else torch.cat(normalised, 1)


def _gated(features: Tensor, gates: Tensor, widths: Sequence[int]) -> Tensor:
    return torch.cat([gate * part for gate, part in zip(gates, features.split(list(widths), 1), strict=True)], 1)


@dataclass
class Selection(Scorer, kind="selection"):
    means: Tensor
    gates: Tensor  # one per teacher, from 0 to 1
    widths: tuple[int, ...]

    def __call__(self, query: Tensor) -> Tensor:
        return cosine_logits(_gated(query, self.gates, self.widths), _gated(self.means, self.gates, self.widths))


@torch.inference_mode(False)
@torch.enable_grad()
def sur(task: Task, *, lr: float = 3000.0, steps: int = 40) -> Selection:
    """Selecting universal representations (Dvornik et al. 2020). The rate is `lr` over the number of classes."""
    features, labels, means = task.features.clone(), task.labels.clone(), task.means()
    scores = features.new_zeros(len(task.widths), requires_grad=True)
    optimiser = torch.optim.Adadelta([scores], lr / task.classes)
    for _ in range(steps):
        optimiser.zero_grad()
        functional.cross_entropy(Selection(means, scores.sigmoid(), task.widths)(features), labels).backward()
        optimiser.step()
    return Selection(means, scores.detach().sigmoid(), task.widths)
