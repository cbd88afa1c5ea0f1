"""Several teachers' features as one matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def combined(features: Sequence[Tensor], how: str = "concat") -> Tensor:
    """Each teacher's rows are normalised first, so that none leads by its scale alone."""
    if len(features) == 1:
        return features[0]
    normalised = [functional.normalize(each) for each in features]
    return torch.stack(normalised).sum(0) if how == "sum" else torch.cat(normalised, 1)
