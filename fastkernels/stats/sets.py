"""How well one set of embeddings, such as a generator's, matches another."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs.arguments import make_problem
from fastkernels._inputs.columns import Data
from fastkernels._inputs.samples import checked_neighbours, finite_samples, unit_rows
from fastkernels._native import choice, ops, reductions, torch_state
from fastkernels._progress import bar
from fastkernels.functional import mmd_over_hsic, summed_mmd

_MOST_SIZE_OVER_SPREAD = 5  # of the mean squared norm to the total variance


def kid(real: Data, generated: Data) -> Tensor:
    """The kernel inception distance (Bińkowski et al. 2018): unbiased MMD² with the kernel (x·y / d + 1)³.

    Others average it over subsets of the rows. All the rows estimate the same number with less noise.

    Args:
        real: (m, d) embeddings, as a tensor, an array or a frame.
        generated: (n, d).

    Returns:
        A differentiable scalar, which is about 0 for two samples of one distribution.

    Examples:
        >>> import torch, fastkernels as fk
        >>> round(fk.kid(torch.zeros(5, 4), torch.ones(6, 4)).item(), 4)
        7.0
    """
    rows, is_generated, m, n = samples = finite_samples(real, generated, 2, names=("real", "generated"))
    if not _suits_float32(rows, m, n):
        return summed_mmd(samples, "polynomial", None, [1.0], unbiased=True, median_grad=False)
    x, labels, _, request, _ = make_problem(
        "hsic",
        _with_mean_in_last_column(rows),
        is_generated,
        kernel="polynomial",
        sigma=None,
        scales=[1.0],
        unbiased=True,
    )
    value = ops.run_dependence(x, labels, None, None, [False] * 3, request).result
    return value * mmd_over_hsic(m, n, True, "polynomial")


def _with_mean_in_last_column(rows: Tensor) -> Tensor:
    """Reflect the rows, which changes no dot product. Its long sum is then of small terms, whose roundings cancel."""
    normal = unit_rows(rows.mean(0, keepdim=True, dtype=torch.float32))
    normal[:, -1] += torch.where(normal[:, -1] < 0, -1, 1)
    normal = unit_rows(normal)
    return torch.addcmul(rows, (rows * normal).sum(1, keepdim=True), normal, value=-2)


def _suits_float32(rows: Tensor, m: int, n: int) -> bool:
    """Say whether the polynomial kernel keeps its digits in float32, or a GPU's split products. This reads the device.

    Its rows can't be centred, so their mean must not be far larger than their spread. Its gradient needs float64.
    """
    is_direct = choice.is_native(rows.device) and torch_state.is_plain_eager(rows) and not torch_state.in_forward_mode()
    if not is_direct or rows.requires_grad or rows.dtype == torch.float64 or min(m, n) < max(256, (m + n) / 8):
        return False
    norms, sample = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square(), rows[:: len(rows) // 256]
    spread = sample.float().var(0).sum()
    mean, largest, spread = (torch.stack([norms.mean(), norms.max(), spread]) / rows.shape[1]).tolist()
    return bool(1e-6 < mean < 1e6 and mean < _MOST_SIZE_OVER_SPREAD * spread and largest < 100 * mean)


def cmmd(real: Data, generated: Data) -> Tensor:
    """CMMD (Jayasumana et al. 2024): 1,000 times the biased MMD² of unit rows, with an RBF kernel of sigma 10.

    Args:
        real: (m, d) embeddings, which the paper takes from CLIP. Each row is scaled to unit length here.
        generated: (n, d).

    Returns:
        A differentiable scalar.

    Examples:
        >>> import torch, fastkernels as fk
        >>> round(fk.cmmd(torch.eye(2)[[0, 0]], torch.eye(2)[[1, 1]]).item(), 1)
        19.9
    """
    samples = finite_samples(real, generated, 1, names=("real", "generated"))
    return 1000 * summed_mmd(
        samples._replace(rows=unit_rows(samples.rows)), "rbf", 10.0, [1.0], unbiased=False, median_grad=False
    )


class PrecisionRecall(NamedTuple):
    """What `precision_recall` found. A row's radius is the distance to the k-th nearest other row of its own set.

    It holds the rows that are strictly nearer and, even where repeats make it zero, the row's copies.

    Attributes:
        precision: The share of generated rows that are inside some real row's radius.
        recall: The share of real rows that are inside some generated row's radius.
        density: How many real rows' radii hold a generated row, on average, over k.
        coverage: The share of real rows whose radius holds a generated row.

    Examples:
        >>> import torch, fastkernels as fk
        >>> precision, recall, density, coverage = fk.precision_recall(torch.randn(20, 2), torch.randn(30, 2))
    """

    precision: float
    recall: float
    density: float
    coverage: float


def precision_recall(real: Data, generated: Data, k: int = 5, *, progress: bool = True) -> PrecisionRecall:
    """Precision and recall (Kynkäänniemi et al. 2019), and density and coverage (Naeem et al. 2020).

    Args:
        real: (m, d) embeddings, as a tensor, an array or a frame.
        generated: (n, d).
        k: The neighbour that sets a row's radius. Each set needs more rows than this.
        progress: Show a bar in a long run, where standard error is a terminal or a notebook.

    Returns:
        A `PrecisionRecall`.

    Examples:
        >>> import torch, fastkernels as fk
        >>> real = torch.arange(100.0)
        >>> fk.precision_recall(real, real[:50] + 0.25, k=1)[:2]
        (1.0, 0.51)
    """
    rows, _, m, n = finite_samples(real, generated, 2, names=("real", "generated"))
    k = checked_neighbours(k, min(m, n))
    with bar("comparing", progress) as listener:
        (holds, is_held), (_, generated_is_held) = (
            counts.T for counts in reductions.neighbours(rows.detach(), k, m, listener)[1].split([m, n])
        )
    return PrecisionRecall(
        int(generated_is_held.count_nonzero()) / n,
        int(is_held.count_nonzero()) / m,
        int(holds.sum()) / (k * n),
        int(holds.count_nonzero()) / m,
    )
