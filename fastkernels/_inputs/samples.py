"""Samples and sets of embeddings, as the tests and the comparisons of sets take them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fastkernels._inputs.arguments import as_rows, result_dtype, whole_number
from fastkernels._inputs.arrays import sample_tensors
from fastkernels._inputs.columns import Data


def pooled_samples(x: Data, y: Data, least: int, standardize: bool = False) -> tuple[Tensor, Tensor, int, int]:
    """Return all the rows, their labels, and the two samples' sizes."""
    x, y = sample_tensors(x, y, standardize)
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
        return torch.cat([x, y], -2), torch.arange(m + n, device=x.device) >= m, m, n


def finite_samples(
    x: Data, y: Data, least: int, standardize: bool = False, names: Sequence[str] = "xy"
) -> tuple[Tensor, Tensor, int, int]:
    """Pool one pair of samples as `pooled_samples` does, and refuse NaN and infinity. This reads the device."""
    rows, labels, m, n = pooled_samples(x, y, least, standardize)
    if rows.ndim != 2:
        raise ValueError(
            f"{names[0]}: expected (n, d), but got a batch of {len(rows)}; use .flatten(1) for one row per sample"
        )
    require_finite(**dict(zip(names, rows.split([m, n]), strict=True)))
    return rows, labels, m, n


def require_finite(**inputs: Tensor) -> None:
    for name, values in inputs.items():
        if (
            values.is_floating_point()
            and values.numel()
            and not torch.stack(values.detach().aminmax()).isfinite().all()
        ):
            row = int((~values.isfinite()).nonzero()[0, 0])
            raise ValueError(f"{name}: row {row} has NaN or infinity; drop that row, or fill it")


def unit_rows(rows: Tensor) -> Tensor:
    """Normalise rows of any scale. A row of zeros stays so."""
    rows = rows.to(result_dtype(rows))
    largest = rows.detach().abs().amax(1, keepdim=True)
    return functional.normalize(rows / largest.where(largest > 0, 1))


def checked_neighbours(k: int, rows: int) -> int:
    if whole_number("k", k, 1) >= rows:
        raise ValueError(f"k: expected fewer neighbours than the {rows} rows, but got {k}")
    return int(k)
