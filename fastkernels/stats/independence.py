"""Tests of independence on HSIC (Gretton et al. 2008), alone or given other variables."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import (
    Problem,
    Sigma,
    make_problem,
    paired_inputs,
    require_choice,
    sigma_pair,
    whole_number,
)
from fastkernels._inputs.arrays import is_classes, one_hot, paired_tensors
from fastkernels._inputs.columns import Data
from fastkernels._inputs.samples import require_finite
from fastkernels._progress import bar
from fastkernels.functional import hsic
from fastkernels.stats import permutations as whole_kernels
from fastkernels.stats import resampling
from fastkernels.stats.conditional import conditional_test
from fastkernels.stats.gamma import gamma_test

METHODS = ("auto", "permutation", "bootstrap", "gamma")
_MOST_ROWS_TO_PERMUTE = 1000  # by default: about a second


class _Outcome(NamedTuple):
    statistic: float
    pvalue: float
    scale: float


class IndependenceTest(_Outcome):
    """What `independence_test` found. It unpacks as its first three attributes.

    Attributes:
        statistic: Unbiased HSIC, at the median bandwidth unless one `scale` was given. With `given`, KCI's statistic.
        pvalue: The chance of so large a statistic, if x and y were independent.
        scale: The scale that gave the most evidence.
        method: Where the p-value came from: `"permutation"`, `"bootstrap"` or `"gamma"`.

    Examples:
        >>> import torch, fastkernels as fk
        >>> fk.independence_test(torch.randn(20, 2), torch.randn(20, 3)).method
        'permutation'
    """

    method: str

    def __new__(cls, statistic: float, pvalue: float, scale: float, method: str = "permutation") -> Self:
        result = super().__new__(cls, statistic, pvalue, scale)
        result.method = method
        return result

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, method={self.method!r})"


def independence_test(
    x: Data,
    y: Data,
    *,
    given: Data | None = None,
    method: str = "auto",
    permutations: int = 999,
    kernel: str = "rbf",
    sigma: Sigma = None,
    scale: float | None = None,
    scales: Sequence[float] | None = None,
    standardize: bool = True,
    seed: int | None = None,
    progress: bool = True,
) -> IndependenceTest:
    """Test whether the paired rows of x and y are independent. Memory is linear in the rows.

    Args:
        x: (n, d) rows, as a tensor, an array or a frame. They must be exchangeable, so not a time series.
        y: The same rows with a width of its own, or (n,) class labels.
        given: The same rows of a few other variables, to test independence given those (KCI, Zhang et al. 2011). That
            test has its own kernel and bandwidths, standardises every column, and draws nothing.
        method: `"permutation"` is exact. It takes up to 10,000 rows, or any number if y has two classes.
            `"bootstrap"` is the wild bootstrap, whose level is right as n grows. `"auto"` permutes where that is cheap,
            and bootstraps beyond. `"gamma"` is a quick approximation at one bandwidth.
        permutations: How many resamples. The p-value is at least 1 / (permutations + 1).
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median squared distance.
        scale: One multiple of sigma², in place of several.
        scales: The multiples of sigma² to combine. By default 0.01, 0.1, 1 and 4, or only 1 if `sigma` is given.
        standardize: Scale each of a data frame's columns to unit variance, unless `sigma` is given.
        seed: Decides the draws. Without one, torch's global generator does.
        progress: Show a bar in a long run, where standard error is a terminal or a notebook.

    Returns:
        An `IndependenceTest`. A small `pvalue` is evidence of dependence.

    Examples:
        >>> import torch, fastkernels as fk
        >>> x = torch.linspace(-1, 1, 50)
        >>> fk.independence_test(x, x.square(), seed=0).pvalue
        0.001
    """
    require_choice("method", method, METHODS)
    if given is not None:
        if (
            method not in ("auto", "gamma")
            or kernel != "rbf"
            or any(setting is not None for setting in (sigma, scale, scales))
        ):
            raise ValueError(
                "given: the conditional test has its own method, kernel and bandwidths, so leave those out"
            )
        return _conditional(x, y, given, progress)
    x, y = paired_tensors([x], [y], [standardize and bandwidth is None for bandwidth in sigma_pair(sigma)])
    sigma, chosen = resampling.plain_sigma(sigma), resampling.chosen_scales(kernel, sigma, scale, scales, method)
    problem = make_problem("hsic", x, y, kernel=kernel, sigma=sigma, scales=chosen, unbiased=True)
    return run_test(problem, sigma, method, permutations, seed, progress)


def run_test(
    problem: Problem, sigma: Sigma, method: str, count: int, seed: int | None, progress: bool
) -> IndependenceTest:
    count, (x, y) = whole_number("permutations", count, 1), _checked_rows(x=problem.x, y=problem.y)
    problem, n, scales = reference.in_precision_needed(problem._replace(x=x, y=y)), len(x), problem.request.scales
    classes = len(y.unique()) if is_classes(y) else 0
    if classes == n:
        raise ValueError("y: it is read as classes, but none repeats. If it is a measurement, convert it to floats")
    if method == "gamma":
        return IndependenceTest(*gamma_test(problem, sigma), scales[0], method)
    if method == "auto":
        method = "permutation" if classes in (1, 2) or n <= _MOST_ROWS_TO_PERMUTE else "bootstrap"
    key = resampling.key_of(seed)
    with bar("testing", progress) as listener:
        if method == "bootstrap":
            draws = resampling.sign_flipped(problem, count, key, listener)
        elif classes in (1, 2):
            draws = resampling.relabelled(problem, count, key, listener)
        elif n <= whole_kernels.MAX_ROWS:
            draws = whole_kernels.permuted(problem, sigma, count, key, listener)
        else:
            raise ValueError(
                f"x: expected at most {whole_kernels.MAX_ROWS:,} rows to permute, but got {n:,}; leave the method out"
            )
    if draws.sizes.isnan().any():
        raise ValueError(f"x and y: their differences overflow {x.dtype}; scale them down")
    pvalue, loudest = resampling.combined(draws, n)
    if len(scales) == 1 or 1.0 in scales:
        place = 0 if len(scales) == 1 else scales.index(1.0)
        statistic = float(draws.alignments[place, 0] * draws.sizes[place])
    else:
        statistic = float(hsic(x, y, kernel=problem.request.kernel, sigma=sigma))
    return IndependenceTest(statistic, pvalue, scales[loudest], method)


def _checked_rows(**inputs: Tensor) -> list[Tensor]:
    if inputs["x"].ndim != 2:
        raise ValueError(f"x: expected (n, d), but got {tuple(inputs['x'].shape)}")
    require_finite(**inputs)
    return [
        argument.detach().cpu() if argument.is_mps else argument.detach() for argument in inputs.values()
    ]  # which has no float64


def _conditional(x: Data, y: Data, given: Data, progress: bool) -> IndependenceTest:
    x, given, y = paired_tensors([x, given], [y], names=("x", "given", "y"))
    x, y = paired_inputs(x, y)
    if isinstance(given, Tensor) and given.shape[:1] != x.shape[:1]:
        raise ValueError(f"given: expected the same rows as x, {len(x)}, but got {tuple(given.shape)}")
    is_empty = isinstance(given, Tensor) and not given.numel()
    x, y, z = _checked_rows(x=x, y=y, given=given if is_empty else paired_inputs(given, x)[0])
    if len(x) < 4 or is_empty:
        raise ValueError(
            f"given: expected at least 4 rows and a column, but got {tuple(z.shape)}; give None for no condition"
        )
    with bar("testing", progress) as listener:
        return IndependenceTest(
            *conditional_test(x, one_hot("y", y) if is_classes(y) else y, z, listener), 1.0, "gamma"
        )
