"""The kernel test of conditional independence (Zhang, Peters, Janzing and Schölkopf 2011), without an n×n matrix.

With centred kernels and R = ε (Kz + εI)⁻¹, the statistic is the sum of W = (R Kx R) ∘ (R Ky R). Kz is factored to a
rank r at which it is all but exact. Centring and R together are then I − QQᵀ, for a Q of r + 1 columns, and

    R K R = K − QAᵀ − AQᵀ,    with A = KQ − Q (QᵀKQ) / 2.

So time is O(n²r), and memory is O(nr).
"""

import math

import torch
from torch import Tensor

from fastkernels._inputs.arguments import Request
from fastkernels._native import reductions
from fastkernels._native.engine import Listener
from fastkernels._progress import part_of
from fastkernels.stats.gamma import gamma_tail

_RIDGE = 1e-3  # ε
# The trace of Kz that its factor leaves out, for each row, and the most that it may where the rank runs out. They keep
# a p-value within about 1e-4 and 1e-3.
_LEFT_OUT, _MOST_LEFT_OUT = 1e-8, 1e-6
_MOST_RANK, _MOST_ENTRIES = 4000, 56_000_000  # of Q, which is held three times
_MOST_FLOAT64_RANK = 256  # above which float32 is tried first
_LEAST_FLOAT32_RESIDUAL = 3e-4  # the root mean square of R K R, below which float32 has too few of its digits
_CANDIDATES = 192  # for pivots, at a time
_ROWS_AT_ONCE = 1024


def conditional_test(x: Tensor, y: Tensor, z: Tensor, listener: Listener) -> tuple[float, float]:
    """The statistic and its p-value, for rows of measurements."""
    n, (x, y, z) = len(x), map(_standardized, (x, y, z))
    width = 1.2 if n < 200 else 0.7 if n < 1200 else 0.4
    bandwidth = width * math.sqrt(max(1, z.shape[1]))
    if not (x.shape[1] and y.shape[1]):
        return 0.0, 1.0
    x, y, z = (rows / bandwidth for rows in (torch.cat([x, z / 2], 1), y, z))
    for allows_float32 in (True, False):
        q = _regression_basis(z, allows_float32)
        corrections = [_correction(rows, q, part_of(listener, side / 4, 1 / 4)) for side, rows in enumerate((x, y))]
        total, trace, squares, *residuals = _sums([x, y], corrections, q, part_of(listener, 1 / 2, 1 / 2))
        if q.dtype == torch.float64 or min(residuals) > (n * _LEAST_FLOAT32_RESIDUAL) ** 2:
            break
        if 2 * q.numel() > _MOST_ENTRIES:
            raise ValueError(
                f"given: it all but determines x or y, which needs float64. Use a sample of under {n // 2:,} rows"
            )
        del q, corrections
    return total, gamma_tail(total, trace, 2 * squares)


def _standardized(rows: Tensor) -> Tensor:
    """Scale each column to unit variance, and drop those that don't vary."""
    deviations = rows.double() - rows[:1].double()
    deviations = deviations[:, deviations.any(0)]
    return (deviations - deviations.mean(0)) / deviations.std(0) if deviations.numel() else deviations


def _kernel(rows: Tensor, others: Tensor) -> Tensor:
    return torch.addmm(rows.square().sum(1, keepdim=True) + others.square().sum(1), rows, others.T, beta=-0.5).exp_()


def _regression_basis(z: Tensor, allows_float32: bool) -> Tensor:
    """Q. With the centred Kz = LLᵀ, R is I − L (LᵀL + εI)⁻¹ Lᵀ."""
    n, blocks = len(z), _factor(z)
    for block in blocks:
        block -= block.mean(0)
    rank = sum(block.shape[1] for block in blocks)
    starts, gram = range(0, n, _ROWS_AT_ONCE), _RIDGE * torch.eye(rank, dtype=z.dtype, device=z.device)

    def rows_of_factor(start: int) -> Tensor:
        return torch.cat([block[start : start + _ROWS_AT_ONCE] for block in blocks], 1)

    for rows in map(rows_of_factor, starts):
        gram.addmm_(rows.T, rows)
    upper = torch.linalg.cholesky(gram, upper=True)
    q = z.new_full(
        (n, rank + 1),
        n**-0.5,
        dtype=torch.float32
        if allows_float32 and (rank > _MOST_FLOAT64_RANK or 2 * n * rank > _MOST_ENTRIES)
        else z.dtype,
    )
    for start in starts:
        q[start : start + _ROWS_AT_ONCE, 1:] = torch.linalg.solve_triangular(
            upper, rows_of_factor(start), upper=True, left=False
        )
    return q


def _factor(z: Tensor) -> list[Tensor]:
    """Return blocks of the columns of an L with Kz ≈ LLᵀ, by a Cholesky factorisation with pivots.

    Each block's pivots are the best of some rows drawn in proportion to their residuals (as Chen et al. 2022).
    """
    n, generator = len(z), torch.Generator().manual_seed(0)
    most, residuals, blocks = min(_MOST_RANK, _MOST_ENTRIES // n), z.new_ones(n), list[Tensor]()
    while (left := float(residuals.sum())) > _LEFT_OUT * n:
        keys = residuals / torch.empty(n, dtype=z.dtype, device="cpu").exponential_(generator=generator).to(z.device)
        candidates = keys.topk(min(n, _CANDIDATES)).indices
        among = _kernel(z[candidates], z[candidates])
        for block in blocks:
            among.addmm_(block[candidates], block[candidates].T, alpha=-1)
        places, lower = _pivots(among.cpu(), max(_LEFT_OUT, left / n / 1000) / 10)
        if not places:  # what is left is rounding
            break
        if sum(block.shape[1] for block in blocks) + len(places) > most:
            if left <= _MOST_LEFT_OUT * n:
                break
            raise ValueError(
                f"given: the kernel of its {z.shape[1]} columns needs a rank above {most:,} at {n:,} rows, which is "
                f"more than the test can hold. Use fewer columns, or a sample of at most {_MOST_RANK:,} rows"
            )
        pivots = candidates[places]
        columns = _kernel(z, z[pivots])
        for block in blocks:
            columns.addmm_(block, block[pivots].T, alpha=-1)
        blocks.append(torch.linalg.solve_triangular(lower.T.to(z.device), columns, upper=True, left=False))
        residuals = (residuals - blocks[-1].square().sum(1)).clamp_min(0)
    return blocks


def _pivots(matrix: Tensor, least: float) -> tuple[list[int], Tensor]:
    """The largest diagonal entries in turn, until none is above `least`, and the Cholesky factor of their rows."""
    places, columns = list[int](), torch.zeros_like(matrix)
    while (pivot := float(matrix.diagonal()[place := int(matrix.diagonal().argmax())])) > least:
        column = columns[:, len(places)] = matrix[place] / math.sqrt(pivot)
        matrix.addr_(column, column, alpha=-1)
        places.append(place)
    return places, columns[places, : len(places)]


def _correction(rows: Tensor, q: Tensor, listener: Listener) -> Tensor:
    """Return the module docstring's A, for the RBF kernel of unit bandwidth."""
    request = Request("products", "rbf", False, [1.0], [1.0, 1.0], 0.0, None, False)
    products, diagonal = reductions.kernel_products(rows.to(q.dtype), q, request, listener)
    products.add_(q, alpha=float(diagonal))
    products[:, 0] += (1 - float(diagonal)) * math.sqrt(
        len(q)
    )  # the constant that was left out. Q's other columns sum to 0
    return products.addmm_(q, q.T @ products, alpha=-0.5)


def _sums(sides: list[Tensor], corrections: list[Tensor], q: Tensor, listener: Listener) -> list[float]:
    """W's sum and trace, and the sums of the squares of W and of its two factors, by blocks of the upper triangle."""
    parts = [slice(start, start + _ROWS_AT_ONCE // 2) for start in range(0, len(q), _ROWS_AT_ONCE // 2)]
    blocks, sums = [(rows, columns) for at, rows in enumerate(parts) for columns in parts[at:]], sides[0].new_zeros(5)
    for number, (rows, columns) in enumerate(blocks):
        first, second = (
            _kernel(side[rows], side[columns])
            .to(q.dtype)
            .addmm_(q[rows], a[columns].T, alpha=-1)
            .addmm_(a[rows], q[columns].T, alpha=-1)
            for side, a in zip(sides, corrections, strict=True)
        )
        w, is_diagonal = first.double().mul_(second), rows == columns
        squares = [matrix.flatten() @ matrix.flatten() for matrix in (w, first, second)]
        sums += torch.stack([w.sum(), w.trace() * is_diagonal, *squares]) * (1 if is_diagonal else 2)
        listener((number + 1) / len(blocks))
    return sums.tolist()
