"""What the native code relies on. The public functions have checked it already, but anyone may call an operation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastkernels._inputs.arguments import (
    HALVES,
    KERNELS,
    Request,
    checked_counts,
    positive_number,
    require_choice,
    result_dtype,
)

MAX_TERMS = 64  # equals kMaxTerms in csrc/common/problem.h
MAX_ROWS = 2**31 - 1  # of one problem
MAX_STEPS = 10**9  # of a head fit, which counts them in 32 bits
FULL = (torch.float32, torch.float64)


def results_shape(x: Tensor, request: Request) -> tuple[int, ...]:
    return (*x.shape[:-2], *([] if request.sizes is None else [len(request.sizes)]))


def value_shape(x: Tensor, request: Request) -> tuple[int, ...]:
    """Return the shape of `dependence`'s value. For the variance, that has each term's HSIC, variance and scale."""
    results = results_shape(x, request)
    return (*results, len(request.scales), 3) if request.statistic == "variance" else results


def check_problem(
    x: Tensor, factors: Tensor | None, request: Request, statistics: Sequence[str], dtypes: Sequence[torch.dtype]
) -> None:
    require_choice("statistic", request.statistic, statistics)
    require_choice("kernel", request.kernel, KERNELS)
    _check_rows("x", x, dtypes)
    if request.kernel == "polynomial" and x.dtype != torch.float64:
        raise ValueError(f"x: expected torch.float64 for the polynomial kernel, but got {x.dtype}")
    if request.statistic == "variance" and not request.unbiased:
        raise ValueError("unbiased: the variance is that of the unbiased estimate, so expected True")
    counts = checked_counts(request.sizes, x.shape[-2], 4 if request.unbiased else 2) or [x.shape[-2]]
    if max(counts) > MAX_ROWS:
        raise ValueError(f"x: expected at most {MAX_ROWS:,} rows in a problem, but got {max(counts):,}")
    most_terms = {"variance": MAX_TERMS, "hsic": MAX_TERMS, "mokd": 2}.get(request.statistic, 1)
    if not 1 <= len(request.scales) <= most_terms:
        raise ValueError(f"scales: expected 1 to {most_terms} for {request.statistic}, but got {len(request.scales)}")
    if len(request.bases) != 2:
        raise ValueError(f"bases: expected one for x and one for y, but got {len(request.bases)}")
    for scale in request.scales:
        positive_number("scales", scale)
    for name, number in (("bases", request.bases[0]), ("bases", request.bases[1]), ("gamma", request.gamma)):
        positive_number(name, number, or_zero=True)
    check_tensor("factors", factors, x, (*results_shape(x, request), len(request.scales), 2), result_dtype(x))


def check_partner(x: Tensor, y: Tensor, dtypes: Sequence[torch.dtype], wanted: Sequence[bool]) -> None:
    """Check y, and the gradients that are asked for."""
    if len(wanted) != 3:
        raise ValueError(f"wanted: expected a flag each for x, y and factors, but got {len(wanted)}")
    if y.is_floating_point():
        _check_rows("y", y, [x.dtype] if x.dtype == torch.float64 else [*{*dtypes} - {torch.float64}])
        check_tensor("y", y, x, (*x.shape[:-1], y.shape[-1]), y.dtype)
    elif wanted[1]:
        raise ValueError("wanted: labels have no gradient")
    else:
        check_tensor("y", y, x, x.shape[:-1], torch.int64)


def check_tensor(name: str, tensor: Tensor | None, x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != (tuple(shape), dtype, x.device):
        raise ValueError(
            f"{name}: expected {dtype} of shape {tuple(shape)} on {x.device}, "
            f"but got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )


def _check_rows(name: str, rows: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if rows.dtype not in dtypes:
        expected = " or ".join(sorted(map(str, dtypes)))
        remedy = "; half_dependence takes halves" if rows.dtype in HALVES else ""
        raise ValueError(f"{name}: expected {expected}, but got {rows.dtype}{remedy}")
    if rows.ndim < 2 or rows.shape[-1] == 0:
        raise ValueError(f"{name}: expected (..., n, d) with at least one feature, but got {tuple(rows.shape)}")
