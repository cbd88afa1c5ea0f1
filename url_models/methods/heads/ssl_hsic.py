"""`ssl-hsic`: W trained on the loss of Li et al. (2021), which MOKD's paper compares with."""

from torch import Tensor

import fastkernels as fk
from url_models.methods.heads.projection import Kernel, Projection, has_dependence
from url_models.methods.task import Task


class SslHsic(Projection):
    name = "ssl-hsic"
    lr: float = 0.25
    # HSIC(Z,Y) ≤ √HSIC(Z,Z) · √HSIC(Y,Y), and the last is about 0.1. A far greater γ only erases Z's structure.
    gamma: float = 0.2
    weight_decay: float = 0.0
    kernel: Kernel = "imq"

    def can_learn(self, task: Task) -> bool:
        return has_dependence(task)

    def descend(self, x: Tensor, labels: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor, None]:
        return *fk.fit_projection(x, labels, loss="ssl-hsic", sizes=sizes, **self.options), None
