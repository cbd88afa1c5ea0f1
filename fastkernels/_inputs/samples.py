"""Samples and sets of embeddings, as the tests and the comparisons of sets take them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs.arguments import as_rows, result_dtype, whole_number
from fastkernels._inputs.arrays import sample_tensors
from fastkernels._inputs.columns import Data


class Samples(NamedTuple):
    rows: Tensor  # (..., m + n, d): x's and then y's
    is_y: Tensor  # (m + n,)
    m: int
    n: int


def pooled_samples(x: Data, y: Data, least: int) -> Samples:
    x, y = sample_tensors(x, y)
    x, y = as_rows("x", x), as_rows("y", y)
    if (x.shape[:-2], x.shape[-1], x.device) != (y.shape[:-2], y.shape[-1], y.device):
        raise ValueError(
            f"y: expected the width, batch and device of x, {tuple(x.shape)} on {x.device}, "
            f"but got {tuple(y.shape)} on {y.device}"
        )
    m, n = x.shape[-2], y.shape[-2]
    if min(m, n) < least:
        raise ValueError(f"expected at least {least} rows in each sample for this estimator, but got {m} and {n}")
    with torch.autocast(x.device.type, enabled=False):
        return Samples(torch.cat([x, y], -2), torch.arange(m + n, device=x.device) >= m, m, n)


def finite_samples(x: Data, y: Data, least: int, names: Sequence[str] = "xy") -> Samples:
    """Pool one pair of samples as `pooled_samples` does, and refuse NaN and infinity. This reads the device."""
    rows, labels, m, n = pooled_samples(x, y, least)
    if rows.ndim != 2:
        raise ValueError(
            f"{names[0]}: expected (n, d), but got a batch of {len(rows)}; use .flatten(1) for one row per sample"
        )
    if not _is_finite(rows):
        require_finite(**dict(zip(names, rows.split([m, n]), strict=True)))
    return Samples(rows, labels, m, n)


def _is_finite(values: Tensor) -> bool:
    return not values.numel() or all(map(math.isfinite, torch.stack(values.detach().aminmax()).tolist()))


def require_finite(**inputs: Tensor) -> None:
    for name, values in inputs.items():
        if values.is_floating_point() and not _is_finite(values):
            row = int((~values.isfinite()).nonzero()[0, 0])
            raise ValueError(f"{name}: row {row} has NaN or infinity; drop that row, or fill it")


def unit_rows(rows: Tensor) -> Tensor:
    """Normalise rows of any scale. A row of zeros stays so."""
    rows = rows.to(result_dtype(rows))
    largest = torch.maximum(rows.detach().amax(1, keepdim=True), -rows.detach().amin(1, keepdim=True))
    scaled = rows / largest.where(largest > 0, 1)
    norms = torch.linalg.vector_norm(scaled, dim=1, keepdim=True).clamp_min(1e-12)
    return scaled / norms if scaled.requires_grad else scaled.div_(norms)


def checked_neighbours(k: int, rows: int) -> int:
    if whole_number("k", k, 1) >= rows:
        raise ValueError(f"k: expected fewer neighbours than the {rows} rows, but got {k}")
    return int(k)
