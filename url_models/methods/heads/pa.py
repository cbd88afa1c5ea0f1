"""`pa`: URL's pre-classifier alignment (Li, Liu and Bilen, ICCV 2021)."""

from typing import Any

from torch import Tensor

import fastkernels as fk
from url_models.methods.base import EvaluationSetting
from url_models.methods.heads.projection import Projection


class Pa(Projection):
    name = "pa"
    lr: float = 1.0
    weight_decay: float = 0.0

    def descend(self, x: Tensor, labels: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor, None]:
        return *fk.fit_projection(x, labels, loss="centroid", sizes=sizes, **self.options), None

    def paper_options(self, setting: EvaluationSetting) -> dict[str, Any]:
        return {"lr": 0.1 if setting.seen else 1.0}
