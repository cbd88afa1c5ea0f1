"""Tests of independence on HSIC (Gretton et al. 2008), alone or given other variables."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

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
from fastkernels._inputs.columns import Data, is_array, is_frame
from fastkernels._inputs.samples import require_finite
from fastkernels._inputs.scaling import has_unlike_columns, on_one_scale
from fastkernels._native.engine import Listener
from fastkernels._native.precision import in_precision_needed
from fastkernels._progress import bar, part_of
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
        statistic: Unbiased HSIC, at the median bandwidth unless one `scale` was given. With `given`, the residuals'.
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
        given: The same rows of a few other variables, to test independence given those. That test has its own
            kernels, bootstraps, and needs 20 rows for each column of measurements and 4 for each class.
        method: `"permutation"` is exact. It takes up to 10,000 rows, or any number if y has two classes.
            `"bootstrap"` is the wild bootstrap, whose level is right as n grows. `"auto"` permutes where that is cheap,
            and bootstraps beyond. `"gamma"` is a quick approximation at one bandwidth.
        permutations: How many resamples. The p-value is at least 1 / (permutations + 1).
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median squared distance.
        scale: One multiple of sigma², in place of several.
        scales: The multiples of sigma² to combine. By default 0.01, 0.1, 1 and 4, or only 1 if `sigma` is given.
        standardize: Put the columns of frames and arrays on one scale, unless `sigma` is given.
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
    count = whole_number("permutations", permutations, 1)
    key = 0 if method == "gamma" else resampling.key_of(seed)
    if given is not None:
        if (
            method not in ("auto", "bootstrap")
            or kernel != "rbf"
            or any(setting is not None for setting in (sigma, scale, scales))
        ):
            raise ValueError(
                "given: the conditional test has its own method, kernel and bandwidths, so leave those out"
            )
        return _conditional(x, y, given, count, key, progress)
    is_scaled = [standardize and bandwidth is None for bandwidth in sigma_pair(sigma)]
    sigma, chosen = resampling.plain_sigma(sigma), resampling.chosen_scales(kernel, sigma, scale, scales, method)
    sides = paired_tensors([x], [y], is_scaled)
    problems = [make_problem("hsic", *sides, kernel=kernel, sigma=sigma, scales=chosen, unbiased=True)]
    # An array may be a table or an embedding, so one whose columns are unlike is tested both as it is and scaled.
    for at, (value, rows) in enumerate([(x, problems[0].x), (y, problems[0].y)]):
        if is_scaled[at] and is_array(value) and not (is_frame(value) or is_classes(rows)) and has_unlike_columns(rows):
            sides[at] = on_one_scale(rows)
            problems[1:] = [make_problem("hsic", *sides, kernel=kernel, sigma=sigma, scales=chosen, unbiased=True)]
    return run_test(problems, sigma, method, count, key, progress)


def run_test(
    views: list[Problem],
    sigma: Sigma,
    method: str,
    count: int,
    key: int,
    progress: bool,
    more_evidence: Tensor | None = None,
) -> IndependenceTest:
    """Test one or two views of the same rows together. The statistic is the first one's.

    `more_evidence` has about −log p for the observed data and for each resample of this key.
    """
    views = [in_precision_needed(_checked(view)) for view in views]
    x, y, _, request, _ = views[0]
    n, scales = len(x), request.scales
    classes = len(y.unique()) if is_classes(y) else 0
    if classes == n:
        raise ValueError("y: it is read as classes, but none repeats. If it is a measurement, convert it to floats")
    if method == "gamma":
        statistics, pvalues = zip(*(gamma_test(view, sigma) for view in views), strict=True)
        return IndependenceTest(statistics[0], min(1.0, len(views) * min(pvalues)), scales[0], method)
    if method == "auto":
        method = "permutation" if classes in (1, 2) or n <= _MOST_ROWS_TO_PERMUTE else "bootstrap"
    if method == "permutation" and classes not in (1, 2) and n > whole_kernels.MAX_ROWS:
        raise ValueError(
            f"x: expected at most {whole_kernels.MAX_ROWS:,} rows to permute, but got {n:,}; leave the method out"
        )

    def draw(view: Problem, listener: Listener) -> resampling.Draws:
        if method == "bootstrap":
            return resampling.sign_flipped(view, count, key, listener)
        if classes in (1, 2):
            return resampling.relabelled(view, count, key, listener)
        return whole_kernels.permuted(view, sigma, count, key, listener)

    with bar("testing", progress) as listener:
        each = [draw(view, part_of(listener, at / len(views), 1 / len(views))) for at, view in enumerate(views)]
    draws = resampling.Draws(*map(torch.cat, zip(*each, strict=True)))
    if draws.sizes.isnan().any():
        raise ValueError(f"x and y: their differences overflow {x.dtype}; scale them down")
    joined, loudest = resampling.joined_scales(draws, n)
    if more_evidence is not None:
        joined = torch.logaddexp(resampling.as_evidence(joined), more_evidence)
    if len(scales) == 1 or 1.0 in scales:
        place = 0 if len(scales) == 1 else scales.index(1.0)
        statistic = float(draws.alignments[place, 0] * draws.sizes[place])
    else:
        statistic = float(hsic(x, y, kernel=request.kernel, sigma=sigma))
    return IndependenceTest(statistic, resampling.pvalue_of(joined), scales[loudest % len(scales)], method)


def _checked(problem: Problem) -> Problem:
    x, y = _checked_rows(x=problem.x, y=problem.y)
    return problem._replace(x=x, y=y)


def _checked_rows(**inputs: Tensor) -> list[Tensor]:
    if inputs["x"].ndim != 2:
        raise ValueError(f"x: expected (n, d), but got {tuple(inputs['x'].shape)}")
    require_finite(**inputs)
    return [
        argument.detach().cpu() if argument.is_mps else argument.detach() for argument in inputs.values()
    ]  # which has no float64


def _conditional(x: Data, y: Data, given: Data, count: int, key: int, progress: bool) -> IndependenceTest:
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
    if (z == z[0]).all():  # which is no condition
        return independence_test(x, y, permutations=count, seed=key, progress=progress)
    with bar("testing", progress) as listener:
        found = conditional_test(x, one_hot("y", y) if is_classes(y) else y, z, count, key, listener)
    return IndependenceTest(*found, 1.0, "bootstrap")
