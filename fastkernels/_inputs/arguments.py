"""Users' arguments, checked and brought to the one form that both backends take."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs.arrays import is_classes, one_hot, paired_tensors

KERNELS = ("rbf", "imq", "linear", "polynomial", "energy")
WITH_BANDWIDTH = ("rbf", "imq")
HALVES = (torch.bfloat16, torch.float16)
Number = float | Tensor
Sigma = Number | Sequence[Number | None] | None
Sizes = Sequence[int] | Tensor | None


class Request(NamedTuple):
    """A side's squared bandwidth in term k is `scales[k] · factors[..., k, side] · bases[side]`."""

    statistic: str
    kernel: str
    unbiased: bool
    scales: Sequence[float]
    bases: Sequence[float]  # 0 stands for the median
    gamma: float
    sizes: Sequence[int] | None
    median_grad: bool | None  # None: to autograd, the median is proportional to the rows' total variance

    def keywords(self) -> dict[str, Any]:
        """Return the fields as a registered operation's keywords. torch.compile cannot trace `_asdict` in torch 2.9."""
        return dict(zip(REQUEST_FIELDS, self, strict=True))


REQUEST_FIELDS = Request._fields


class Problem(NamedTuple):
    x: Tensor  # (..., n, dx), in a half format, float32 or float64
    y: Tensor  # (..., n, dy), float64 only if x is; or int64 labels (..., n)
    factors: Tensor | None  # (*results, terms, 2)
    request: Request
    keep: Tensor | None = None  # (..., n) bool: the rows that count. Where too few do, the value is 0


class LayerRows(NamedTuple):
    """Pairs of layers, all with the same rows. A layer is (..., width), with its rows in any shape, or is labels."""

    xs: list[Tensor]
    ys: list[Tensor]
    keep: Tensor | None  # (pairs, rows)

    def row_count(self) -> int:
        first = self.xs[0]
        return math.prod(first.shape[:-1] if first.is_floating_point() else first.shape)

    def flattened(self) -> "LayerRows":
        xs, ys = (
            [layer.flatten(0, -2 if layer.is_floating_point() else -1) for layer in side] for side in (self.xs, self.ys)
        )
        return LayerRows(xs, ys, self.keep)


class LayerProblem(NamedTuple):
    rows: LayerRows
    factors: Tensor | None  # (pairs, terms, 2)
    request: Request

    def parts(self) -> list[Problem]:
        """Return a problem for each pair of layers."""
        xs, ys, keep = self.rows.flattened()
        return [
            Problem(
                x,
                y,
                None if self.factors is None else self.factors[at],
                self.request,
                None if keep is None else keep[at],
            )
            for at, (x, y) in enumerate(zip(xs, ys, strict=True))
        ]


def result_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of values, bandwidths and sums: half input is accumulated in float32."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def make_problem(
    statistic: str,
    x: Tensor,
    y: Tensor,
    *,
    kernel: str,
    sigma: Sigma,
    scales: Sequence[Number],
    unbiased: bool,
    sizes: Sizes = None,
    median_grad: bool | None = False,
    gamma: float = 0.0,
) -> Problem:
    x, y = paired_inputs(x, y)
    counts = checked_sizes(sizes, x, least_rows(unbiased))
    request, factors = make_request(
        statistic,
        x,
        x.shape[:-2] if counts is None else (len(counts),),
        kernel=kernel,
        sigma=sigma,
        scales=scales,
        unbiased=unbiased,
        counts=counts,
        median_grad=median_grad,
        gamma=gamma,
    )
    return Problem(x, y, factors, request)


def make_request(
    statistic: str,
    x: Tensor,
    results: Sequence[int],
    *,
    kernel: str,
    sigma: Sigma,
    scales: Sequence[Number],
    unbiased: bool,
    counts: list[int] | None = None,
    median_grad: bool | None = False,
    gamma: float = 0.0,
) -> tuple[Request, Tensor | None]:
    """Return a problem's request and factors, for results of this shape. `x` gives their device and precision."""
    require_choice("kernel", kernel, KERNELS)
    sigmas = sigma_pair(sigma)
    bases = [0.0 if sigma is None else _squared_sigma(sigma) for sigma in sigmas]
    numeric = [1.0 if isinstance(scale, Tensor) else positive_number("scale", scale) for scale in scales]
    factors = None
    if any(isinstance(setting, Tensor) for setting in (*sigmas, *scales)):
        by_side = torch.stack([_per_result("sigma", sigma, x, results) for sigma in sigmas], -1)
        by_term = torch.stack([_per_result("scale", scale, x, results) for scale in scales], -1)
        factors = by_term[..., :, None] * by_side.square()[..., None, :]
    gamma = positive_number("gamma", gamma, or_zero=True)
    request = Request(
        statistic=statistic,
        kernel=kernel,
        unbiased=bool(unbiased),
        scales=numeric,
        bases=bases,
        gamma=gamma,
        sizes=counts,
        median_grad=None if median_grad is None else bool(median_grad),
    )
    return request, factors


def least_rows(unbiased: bool) -> int:
    return 4 if unbiased else 2


def require_rows(n: int, unbiased: bool) -> None:
    checked_counts(None, n, least_rows(unbiased))


def sigma_pair(sigma: Sigma) -> list[Any]:
    """The bandwidths of x and y."""
    # Types go to isinstance as tuples in this file, since torch.compile cannot trace `A | B` in torch 2.9.
    sigmas = list(sigma) if isinstance(sigma, (tuple, list)) else [sigma, sigma]
    if len(sigmas) != 2:
        raise ValueError(f"sigma: expected a number, a tensor or a pair for x and y, but got {len(sigmas)} values")
    return sigmas


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(choices)}, but got {value!r}")


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    if type(value) is float and 0 < value < math.inf:  # the usual case, which a grid meets many times in each call
        return value
    is_number = isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)
    if not (is_number and (value >= 0 if or_zero else value > 0) and value < math.inf):
        raise ValueError(f"{name}: expected a finite number {'≥' if or_zero else '>'} 0, but got {value!r}")
    return float(value)


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name}: expected a whole number ≥ {least}, but got {value!r}")
    return int(value)


def as_rows(name: str, value: Tensor) -> Tensor:
    """A floating tensor as (n, d) or (batch, n, d). Formats below 16 bits are widened."""
    if not isinstance(value, Tensor):
        raise ValueError(f"{name}: expected a tensor or an array, but got {type(value).__name__}")
    if not value.is_floating_point():
        raise ValueError(
            f"{name}: expected a floating tensor, but got {value.dtype} of shape {tuple(value.shape)}; integers are "
            f"classes, one for each row, so use {name}.float() if they are measurements"
        )
    if value.ndim > 3:
        raise ValueError(
            f"{name}: expected (n, d) or (batch, n, d), but got {tuple(value.shape)}; use {name}.flatten(1) "
            "for one row per sample"
        )
    rows = value[:, None] if value.ndim == 1 else value
    if rows.ndim == 0 or rows.shape[-1] == 0:
        raise ValueError(f"{name}: expected rows of at least one feature, but got {tuple(value.shape)}")
    return rows if rows.dtype.itemsize > 1 else rows.bfloat16()


def paired_inputs(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        x, y = paired_tensors([x], [y])
    x = as_rows("x", one_hot("x", x) if is_classes(x) and x.ndim == 1 else x)
    if is_classes(y):
        if y.shape not in (x.shape[:-1], x.shape[-2:-1]):
            raise ValueError(
                f"y: expected class labels of shape {tuple(x.shape[:-1])}, one for each row of x, but got "
                f"{tuple(y.shape)}; use y.float() if they are features"
            )
        y = y.long().expand(x.shape[:-1])
    else:
        y = as_rows("y", y)
        if y.shape[:-1] != x.shape[:-1]:
            raise ValueError(f"y: expected the same rows as x, {tuple(x.shape[:-1])}, but got {tuple(y.shape[:-1])}")
        if x.dtype != y.dtype:
            x, y = in_one_precision([x, y])
    require_device("y", y, x)
    return x, y


def in_one_precision(tensors: list[Tensor]) -> list[Tensor]:
    """Make all the floating ones float64 if any is. Halves and float32 go together as they are."""
    if all(tensor.dtype != torch.float64 for tensor in tensors):
        return tensors
    return [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]


def with_gradient_gain(rows: Tensor, gain: Number) -> Tensor:
    """Return the same rows, whose gradient is multiplied on its way back."""
    return rows.detach() + gain * (rows - rows.detach()) if rows.requires_grad else rows


def checked_sizes(sizes: Sizes, x: Tensor, least: int) -> list[int] | None:
    if sizes is not None and x.ndim != 2:
        raise ValueError(f"sizes: expected 2-D inputs to split, but got {tuple(x.shape)}")
    return checked_counts(sizes, x.shape[-2], least)


def checked_counts(sizes: Sizes, n: int, least: int) -> list[int] | None:
    """Sizes that split n rows into problems of at least `least`."""
    if sizes is None:
        if n < least:
            raise ValueError(f"expected at least {least} rows for this estimator, but got {n}")
        return None
    try:
        listed = sizes.tolist() if isinstance(sizes, Tensor) else sizes
        counts = [size if isinstance(size, int) else operator.index(size) for size in listed]
    except TypeError:
        raise ValueError(f"sizes: expected a list of whole numbers, but got {sizes!r}") from None
    if not counts or sum(counts) != n:
        raise ValueError(f"sizes: expected a sum of {n}, the number of rows, but got {sum(counts)}")
    if min(counts) < least:
        raise ValueError(f"sizes: expected at least {least} rows in each problem, but got {min(counts)}")
    return counts


def _squared_sigma(sigma: Any) -> float:
    if isinstance(sigma, Tensor):
        return 1.0
    number = positive_number("sigma", sigma)
    return positive_number("sigma squared", number * number)


def _per_result(name: str, value: Any, x: Tensor, results: Sequence[int]) -> Tensor:
    """A tensor's value for each result, with NaN for a bad one. Numbers travel in the request, and count as one."""
    if not isinstance(value, Tensor):
        return x.new_ones(results, dtype=result_dtype(x))
    require_device(name, value, x)
    if value.numel() != 1 and tuple(value.shape) != tuple(results):
        raise ValueError(
            f"{name}: expected one value, or one for each batch item, {tuple(results)}, but got {tuple(value.shape)}"
        )
    value = (value.reshape(()) if value.numel() == 1 else value).to(result_dtype(x))
    return (value * torch.where((value > 0) & (value < math.inf), 1.0, math.nan)).expand(results)


def require_device(name: str, value: Tensor, x: Tensor) -> None:
    if value.device != x.device:
        raise ValueError(f"{name}: expected the device of x, {x.device}, but got {value.device}")
