"""Whether two samples have one distribution, and which of their rows differ."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import (
    WITH_BANDWIDTH,
    Number,
    make_problem,
    require_choice,
    result_dtype,
    whole_number,
)
from fastkernels._inputs.arrays import as_table, features
from fastkernels._inputs.columns import Data, Table, is_array, is_frame, stacked
from fastkernels._inputs.samples import finite_samples
from fastkernels._inputs.scaling import has_unlike_columns, is_embedding, on_one_scale
from fastkernels._native import reductions
from fastkernels._native.precision import in_precision_needed
from fastkernels._progress import bar
from fastkernels.functional import VANISHING_SIGMA, mmd_over_hsic
from fastkernels.stats import resampling
from fastkernels.stats.column_tests import column_tests
from fastkernels.stats.independence import run_test

# A wide array may be an embedding with a few odd columns. So the evidence of its single columns weighs less.
_COLUMNS_OF_A_NARROW_ARRAY = 32


class _Outcome(NamedTuple):
    statistic: float
    pvalue: float


class TwoSampleTest(_Outcome):
    """What `two_sample_test` found. It unpacks as its first two attributes.

    Attributes:
        statistic: Unbiased MMD², at the median bandwidth unless one `scale` was given.
        pvalue: The chance of so large a statistic, if the distributions were the same.
        scale: The scale that gave the most evidence, which `witness` can take.
        method: Where the p-value came from: `"permutation"` or `"gamma"`.
        columns: For frames and arrays, each column's own p-value, corrected for their number, by its name or place.
            The strongest evidence comes first. It is None for tensors and embeddings, and with `"gamma"`.

    Examples:
        >>> import torch, fastkernels as fk
        >>> statistic, pvalue = fk.two_sample_test(torch.randn(20, 2), torch.randn(30, 2))
    """

    scale: float
    method: str
    columns: dict[Any, float] | None = None

    def __new__(
        cls,
        statistic: float,
        pvalue: float,
        scale: float = 1.0,
        method: str = "permutation",
        columns: dict[Any, float] | None = None,
    ) -> Self:
        result = super().__new__(cls, statistic, pvalue)
        result.scale, result.method, result.columns = scale, method, columns
        return result

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, scale={self.scale}, method={self.method!r})"


def two_sample_test(
    x: Data,
    y: Data,
    *,
    method: str = "permutation",
    permutations: int = 999,
    kernel: str = "rbf",
    sigma: Number | None = None,
    scale: float | None = None,
    scales: Sequence[float] | None = None,
    standardize: bool = True,
    seed: int | None = None,
    progress: bool = True,
) -> TwoSampleTest:
    """Test whether two samples come from one distribution. Memory is linear in the rows.

    Args:
        x: (m, d) rows, as a tensor, an array or a frame. They must be exchangeable, so not a time series.
        y: (n, d).
        method: `"permutation"` is exact. `"gamma"` is a quick approximation at one bandwidth.
        permutations: How many. The p-value is at least 1 / (permutations + 1).
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the pooled rows' median squared distance.
        scale: One multiple of sigma², in place of several.
        scales: The multiples of sigma² to combine. By default 0.01, 0.1, 1 and 4, or only 1 if `sigma` is given.
        standardize: Put the columns of frames and arrays on one scale over both samples, unless `sigma` is given.
        seed: Decides the draws. Without one, torch's global generator does.
        progress: Show a bar in a long run, where standard error is a terminal or a notebook.

    Returns:
        A `TwoSampleTest`. A small `pvalue` is evidence that the distributions differ.

    Examples:
        >>> import torch, fastkernels as fk
        >>> fk.two_sample_test(torch.linspace(0, 1, 30), torch.linspace(1, 2, 20), seed=0).pvalue
        0.001
    """
    require_choice("method", method, ("permutation", "gamma"))
    rows, is_y, m, n = finite_samples(x, y, 2)
    table, is_scaled = _pooled_table(x, y, rows), standardize and sigma is None
    views = _views(rows, table) if is_scaled else [rows]
    sigmas, chosen = (
        (resampling.plain_sigma(sigma), VANISHING_SIGMA),
        resampling.chosen_scales(kernel, sigma, scale, scales, method),
    )
    problems = [
        make_problem("hsic", view, is_y, kernel=kernel, sigma=sigmas, scales=chosen, unbiased=True) for view in views
    ]
    count, key = whole_number("permutations", permutations, 1), 0 if method == "gamma" else resampling.key_of(seed)
    each, more_evidence = None, None
    if table is not None and method != "gamma":
        each, of_columns = column_tests(table, is_y, count, key)
        if is_scaled and len(chosen) > 1 and len(each) > 1:  # one bandwidth is asked for to test with that alone
            weight = 1 if table.is_frame else min(1, _COLUMNS_OF_A_NARROW_ARRAY / len(each))
            more_evidence = resampling.as_evidence(of_columns) + math.log(weight)
    found = run_test(problems, sigmas, method, count, key, progress, more_evidence)
    statistic = found.statistic * mmd_over_hsic(m, n, True, kernel)
    return TwoSampleTest(statistic, found.pvalue, found.scale, found.method, each)


def _pooled_table(x: Data, y: Data, rows: Tensor) -> Table | None:
    """Return both samples' columns, unless they are tensors or embeddings."""
    is_table = is_frame(x) or is_frame(y) or (is_array(x) and is_array(y) and not is_embedding(rows))
    return stacked(as_table("x", x), as_table("y", y)) if is_table else None


def _views(rows: Tensor, table: Table | None, keeps_far_cells: bool = False) -> list[Tensor]:
    """Return a frame's rows on one scale. An array may be a table or an embedding, so it may give them both ways."""
    if table is not None and table.is_frame:
        return [features(table, True, keeps_far_cells).to(rows.device)]
    return [rows] if table is None or not has_unlike_columns(rows) else [rows, on_one_scale(rows, keeps_far_cells)]


def witness(
    x: Data,
    y: Data,
    *,
    kernel: str = "rbf",
    sigma: Number | None = None,
    scale: float = 1.0,
    standardize: bool = True,
    progress: bool = True,
) -> tuple[Tensor, Tensor]:
    """Score each row by its mean kernel value to y's rows minus that to x's, leaving itself out (Gretton et al. 2012).

    That would be about zero for a row that is far from everything. So such rows of y are put above all the others, in
    the order of their distance, and such rows of x below.

    Args:
        x: (m, d) rows, as a tensor, an array or a frame.
        y: (n, d).
        kernel: `"rbf"`, `"imq"` or `"energy"`, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the pooled rows' median squared distance.
        scale: Multiplies sigma². The `scale` of a `two_sample_test` shows what that test saw.
        standardize: Put the columns of frames and arrays on one scale over both samples, unless `sigma` is given.
        progress: Show a bar in a long run, where standard error is a terminal or a notebook.

    Returns:
        The scores of x's rows, (m,), and of y's, (n,). They are positive where y is denser than x.

    Examples:
        >>> import torch, fastkernels as fk
        >>> old, new = torch.linspace(0, 1, 50), torch.tensor([0.2, 0.5, 0.8, 3.0, 3.1])
        >>> fk.witness(old, new)[1].topk(2).indices.sort().values.tolist()
        [3, 4]
    """
    require_choice("kernel", kernel, (*WITH_BANDWIDTH, "energy"))
    rows, is_y, m, n = finite_samples(x, y, 2)
    if standardize and sigma is None:
        rows = _views(rows, _pooled_table(x, y, rows), keeps_far_cells=True)[-1]
    sigma, scale = resampling.plain_sigma([sigma, scale])
    problem = make_problem("products", rows.detach(), is_y, kernel=kernel, sigma=sigma, scales=[scale], unbiased=False)
    wide, _, _, request, _ = in_precision_needed(problem)
    members = torch.stack([~is_y, is_y], 1).to(result_dtype(wide))
    with bar("scoring", progress) as listener:
        sums, _ = reductions.kernel_products(wide, members, request, listener)
    means = sums / (members.new_tensor([m, n]) - members)
    scores = _with_far_rows_outermost(means[:, 1] - means[:, 0], wide, m)
    x_scores, y_scores = scores.to(result_dtype(rows)).split([m, n])
    return x_scores, y_scores


def _with_far_rows_outermost(scores: Tensor, rows: Tensor, m: int) -> Tensor:
    """Rescore the rows whose distance from the centre is beyond a fence, and beyond the other sample's top hundredth.

    The fence is past the median distance by three times as much as the top twentieth is. In one normal column, that is
    at 4.5 standard deviations.
    """

    def quantile(values: Tensor, share: float) -> Tensor:
        return values.kthvalue(1 + int(share * (len(values) - 1)), 0).values

    centre = quantile(rows[:: max(1, len(rows) // 256)], 0.5)
    radii = torch.cat([(reference.widened(part) - centre).norm(dim=1) for part in rows.split(1024)])
    fence = 3 * quantile(radii, 0.95) - 2 * quantile(radii, 0.5)
    x_fence, y_fence = (fence.maximum(quantile(others, 0.99)) for others in (radii[m:], radii[:m]))
    is_y = torch.arange(len(rows), device=rows.device) >= m
    fences = torch.where(is_y, y_fence, x_fence)
    outermost = scores.abs().max() * (2 - fences / radii) * torch.where(is_y, 1, -1)
    return torch.where(radii > 1.01 * fences, outermost, scores)
