"""Meta-Dataset's optimiser."""

from typing import Any

import torch


class TensorFlowAdam(torch.optim.Adam):
    """It adds ε to √v before the bias correction, and torch after it. So torch's needs ε over that correction."""

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            group["steps_taken"] = group.get("steps_taken", 0) + 1
            group["eps"] = 1e-8 / (1 - group["betas"][1] ** group["steps_taken"]) ** 0.5
        return super().step(closure)
