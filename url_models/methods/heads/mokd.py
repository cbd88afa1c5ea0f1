"""`mokd`: W trained on kernel dependence, at the bandwidth of greatest test power (Tian et al., ICML 2024)."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import fastkernels as fk
from url_models.methods.base import EvaluationSetting
from url_models.methods.fitting import diverged
from url_models.methods.heads.projection import Kernel, Projection, has_dependence
from url_models.methods.task import Task
from url_models.presets import TRAINING_DOMAINS

_LOW_GAMMA = ("omniglot", "aircraft", "cu_birds", "quickdraw", "mnist")


class Mokd(Projection):
    name = "mokd"
    lr: float = 0.25
    gamma: float = 3.0
    weight_decay: float = 0.0
    kernel: Kernel = "rbf"
    search: Literal["one", "both", "none"] = "one"

    def can_learn(self, task: Task) -> bool:
        return has_dependence(task)

    def descend(self, x: Tensor, labels: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor, Tensor | None]:
        options = {name: value for name, value in self.options.items() if name != "search"} | self._kernel_options()
        if self.search != "none" and self.kernel != "linear":
            z = functional.normalize(x)
            options["scale_zy"] = self._search(z, labels, sizes).scale
            if self.search == "both":
                options["scale_zz"] = self._search(z, z, sizes).scale
        return *fk.fit_projection(x, labels, sizes=sizes, **options), options.get("scale_zy")

    def _kernel_options(self) -> dict[str, Any]:
        """MOKD's IMQ kernel has no median: a grid value C means sigma = 1 and scale = C²."""
        return {"kernel": self.kernel, "sigma": 1.0 if self.kernel == "imq" else None}

    def _search(self, z: Tensor, other: Tensor, sizes: list[int] | None = None) -> fk.BandwidthSearch:
        scales = [value**2 if self.kernel == "imq" else value for value in fk.DEFAULT_SCALES]
        return fk.search_bandwidth(z, other, scales=scales, sizes=sizes, **self._kernel_options())

    def paper_options(self, setting: EvaluationSetting) -> dict[str, Any]:
        return {
            "lr": 1.0 if setting.domain in ("traffic_sign", "mnist") else 0.25,
            "weight_decay": 0.25 if setting.domain in TRAINING_DOMAINS else 0.0,
            "gamma": 0.0 if setting.shots == 1 else 1.0 if setting.shots == 5 or setting.domain in _LOW_GAMMA else 3.0,
        }

    def diagnostics(self, task: Task, most_rows: int | None = None) -> dict[str, Any]:
        """Return the arrays of `Diagnostics` for one support set."""
        fitted = self.with_options(history=False).fit(task)
        if not fitted.is_sound():
            raise diverged(self)
        power = torch.zeros(len(fk.DEFAULT_SCALES))
        if has_dependence(task):
            power = self._search(functional.normalize(task.features), task.labels).power
        rows = task.features[_shown_rows(task, most_rows)]
        projected = rows if fitted.weight is None else rows @ fitted.weight.T
        before, after = (functional.normalize(matrix).double() for matrix in (rows, projected))
        found = {"before": before @ before.T, "after": after @ after.T, "power": power.double()}
        return {name: tensor.numpy(force=True) for name, tensor in found.items()} | {
            "scales": np.array(fk.DEFAULT_SCALES)
        }


def _shown_rows(task: Task, most: int | None) -> Tensor:
    """Choose the rows to draw, sorted by class. A few of each class show the blocks better than all of one."""
    order = task.labels.argsort(stable=True)
    if most is None:
        return order
    labels = task.labels[order]
    place_in_class = torch.arange(len(order), device=order.device) - torch.searchsorted(labels, labels)
    return order[place_in_class < max(8, most // task.classes)][:most]
