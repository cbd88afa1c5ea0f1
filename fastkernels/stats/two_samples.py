"""Whether two samples have one distribution, and which of their rows differ."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastkernels._inputs.arguments import WITH_BANDWIDTH, Number, make_problem, require_choice, result_dtype
from fastkernels._inputs.columns import Data
from fastkernels._inputs.samples import finite_samples
from fastkernels._native import reductions
from fastkernels._progress import bar
from fastkernels.functional import VANISHING_SIGMA, mmd_over_hsic
from fastkernels.stats import resampling
from fastkernels.stats.independence import run_test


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

    Examples:
        >>> import torch, fastkernels as fk
        >>> statistic, pvalue = fk.two_sample_test(torch.randn(20, 2), torch.randn(30, 2))
    """

    scale: float
    method: str

    def __new__(cls, statistic: float, pvalue: float, scale: float = 1.0, method: str = "permutation") -> Self:
        result = super().__new__(cls, statistic, pvalue)
        result.scale, result.method = scale, method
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
        standardize: Scale each of a data frame's columns to unit variance over both samples, unless `sigma` is given.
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
    rows, labels, m, n = finite_samples(x, y, 2, standardize and sigma is None)
    sigmas, chosen = (
        (resampling.plain_sigma(sigma), VANISHING_SIGMA),
        resampling.chosen_scales(kernel, sigma, scale, scales, method),
    )
    problem = make_problem("hsic", rows, labels, kernel=kernel, sigma=sigmas, scales=chosen, unbiased=True)
    found = run_test(problem, sigmas, method, permutations, seed, progress)
    return TwoSampleTest(found.statistic * mmd_over_hsic(m, n, True, kernel), found.pvalue, found.scale, found.method)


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

    Args:
        x: (m, d) rows, as a tensor, an array or a frame.
        y: (n, d).
        kernel: `"rbf"`, `"imq"` or `"energy"`, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the pooled rows' median squared distance.
        scale: Multiplies sigma². The `scale` of a `two_sample_test` shows what that test saw.
        standardize: Scale each of a data frame's columns to unit variance over both samples, unless `sigma` is given.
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
    rows, is_y, m, n = finite_samples(x, y, 2, standardize and sigma is None)
    sigma, scale = resampling.plain_sigma([sigma, scale])
    request = make_problem("products", rows, is_y, kernel=kernel, sigma=sigma, scales=[scale], unbiased=False).request
    members = torch.stack([~is_y, is_y], 1).to(result_dtype(rows))
    with bar("scoring", progress) as listener:
        sums, _ = reductions.kernel_products(rows.detach(), members, request, listener)
    means = sums / (members.new_tensor([m, n]) - members)
    x_scores, y_scores = (means[:, 1] - means[:, 0]).split([m, n])
    return x_scores, y_scores
