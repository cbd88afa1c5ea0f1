"""A test of whether two samples have one distribution: the independence of the pooled rows from their sample."""

from typing import Any, NamedTuple

from fastkernels._inputs.arguments import Number
from fastkernels._inputs.columns import Data
from fastkernels.analysis.independence import independence_test
from fastkernels.two_samples import mmd, pooled_samples


class TwoSampleTest(NamedTuple):
    """What `two_sample_test` found.

    Attributes:
        statistic: Unbiased MMD².
        pvalue: The chance of so large a statistic, if the distributions were the same.

    Examples:
        >>> import torch, fastkernels as fk
        >>> statistic, pvalue = fk.two_sample_test(torch.randn(20, 2), torch.randn(30, 2))
    """

    statistic: float
    pvalue: float


def two_sample_test(
    x: Data,
    y: Data,
    *,
    method: str = "permutation",
    permutations: int = 999,
    kernel: str = "rbf",
    sigma: Number | None = None,
    scale: float = 1.0,
    standardize: bool = True,
    seed: int | None = None,
) -> TwoSampleTest:
    """Test whether two samples come from one distribution.

    Args:
        x: (m, d) rows, as a tensor, an array or a frame. They must be exchangeable, so not a time series.
        y: (n, d).
        method: `"permutation"` is exact, and takes up to 10,000 rows. `"gamma"` is an approximation for any number of
            rows, in O(n·d) memory.
        permutations: How many. The p-value is at least 1 / (permutations + 1).
        kernel: With D the squared distance, `"rbf"` is exp(−D / 2s) and `"imq"` is 1 / √(1 + D/s). `"linear"` has no
            bandwidth.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the median of D over the pooled rows.
        scale: Multiplies sigma².
        standardize: Scale each of a data frame's columns to unit variance, unless `sigma` is given.
        seed: Decides the draws. Without one, torch's global generator does.

    Returns:
        A `TwoSampleTest`. A small `pvalue` is evidence that the distributions differ.

    Examples:
        >>> import torch, fastkernels as fk
        >>> fk.two_sample_test(torch.linspace(0, 1, 30), torch.linspace(1, 2, 20), seed=0).pvalue
        0.001
    """
    rows, labels, m, n = pooled_samples(x, y, 2, standardize and sigma is None)
    options: dict[str, Any] = {"method": method, "permutations": permutations, "kernel": kernel, "scale": scale}
    pvalue = independence_test(rows, labels, sigma=(sigma, None), seed=seed, **options).pvalue
    return TwoSampleTest(float(mmd(*rows.detach().split([m, n]), kernel=kernel, sigma=sigma, scale=scale)), pvalue)
