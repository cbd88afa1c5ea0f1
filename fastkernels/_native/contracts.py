"""What the native code relies on. The public functions have checked it already, but anyone may call an operation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastkernels._inputs.arguments import (
    HALVES,
    KERNELS,
    LayerProblem,
    Request,
    checked_counts,
    least_rows,
    positive_number,
    require_choice,
    result_dtype,
    whole_number,
)
from fastkernels._inputs.sequences import MOST_LAYERS, POOLS, TokenRule

MAX_TERMS = 64  # equals kMaxTerms in csrc/common/problem.h
MAX_ROWS = 2**31 - 1  # of one problem
MAX_STEPS = 10**9  # of a head fit, which counts them in 32 bits
FULL = (torch.float32, torch.float64)
FORMATS = (*FULL, *HALVES)


def results_shape(x: Tensor, request: Request) -> tuple[int, ...]:
    return (*x.shape[:-2], *([] if request.sizes is None else [len(request.sizes)]))


def value_shape(x: Tensor, request: Request) -> tuple[int, ...]:
    """Return the shape of `dependence`'s value. For the variance, that has each term's HSIC, variance and scale."""
    results = results_shape(x, request)
    return (*results, len(request.scales), 3) if request.statistic == "variance" else results


def check_problem(
    x: Tensor, factors: Tensor | None, request: Request, statistics: Sequence[str], dtypes: Sequence[torch.dtype]
) -> None:
    _check_rows("x", x, dtypes)
    _check_request(x, x.shape[-2], request, statistics)
    check_tensor("factors", factors, x, (*results_shape(x, request), len(request.scales), 2), result_dtype(x))


def check_layers(problem: LayerProblem, wanted: Sequence[bool]) -> None:
    (xs, ys, keep), factors, request = problem
    if not xs or len(xs) != len(ys) or request.sizes is not None or request.median_grad:
        raise ValueError("expected as many ys as xs, at least one, and neither sizes nor the median's exact gradient")
    n, has_labels = problem.rows.row_count(), not ys[0].is_floating_point()
    if len(wanted) != 3 or (wanted[1] and has_labels) or (wanted[2] and factors is None):
        raise ValueError("wanted: expected a flag each for xs, ys and factors, and none for what has no gradient")
    _check_alike("xs and ys", xs if has_labels else [*xs, *ys])
    _check_request(xs[0], n, request, ("hsic", "cka"))
    for labels in ys if has_labels else ():
        check_tensor("ys", labels, xs[0], labels.shape, torch.int64)
    if any(layer.numel() != n * (layer.shape[-1] if layer.is_floating_point() else 1) for layer in (*xs, *ys)):
        raise ValueError(f"xs and ys: expected {n} rows in every layer")
    check_tensor("keep", keep, xs[0], (len(xs), n), torch.bool)
    check_tensor("factors", factors, xs[0], (len(xs), len(request.scales), 2), result_dtype(xs[0]))


def check_token_rule(targets: Sequence[Tensor], rule: TokenRule) -> None:
    require_choice("pool", rule.pool, POOLS)
    lengths = [whole_number("lengths", length, 0) for length in rule.lengths]
    if len(lengths) != 2 or not any(lengths) or (rule.pool == "tokens" and 0 < min(lengths) < max(lengths)):
        raise ValueError(f"lengths: expected x's and y's numbers of tokens, to suit the pool, but got {lengths}")
    if not 1 <= len(targets) <= MOST_LAYERS or rule.skip_first < 0:
        raise ValueError(f"expected 1 to {MOST_LAYERS} targets, and a skip_first of at least 0")
    for mask, length in zip((rule.x_mask, rule.y_mask), lengths, strict=True):
        if mask is not None:
            check_tensor("mask", mask, targets[0], (rule.samples, length), mask.dtype)
    if positive_number("outliers", rule.outliers, or_zero=True):
        _check_alike("targets", targets, (rule.samples, lengths[1]))


def check_flagged(
    layers: Sequence[Tensor], flags: Tensor, rows: Sequence[int], dtypes: Sequence[torch.dtype] = FORMATS
) -> None:
    """Check layers of these rows, and the (layers, samples, tokens) flags of their tokens."""
    if not 1 <= len(layers) <= MOST_LAYERS or flags.ndim != 3:
        raise ValueError(f"expected 1 to {MOST_LAYERS} layers, and 3-D flags")
    _check_alike("layers", layers, rows, dtypes)
    check_tensor("flags", flags, layers[0], (len(layers), *flags.shape[1:]), torch.bool)


def _check_alike(
    name: str, layers: Sequence[Tensor], rows: Sequence[int] | None = None, dtypes: Sequence[torch.dtype] = FORMATS
) -> None:
    """Check that the layers have one device and one precision, and any given rows."""
    for layer in layers:
        _check_rows(name, layer, dtypes)
        if layer.device != layers[0].device or result_dtype(layer) != result_dtype(layers[0]):
            raise ValueError(f"{name}: expected one device, and float64 in all or in none")
        if rows is not None and layer.shape[:-1] != tuple(rows):
            raise ValueError(f"{name}: expected rows of the shape {tuple(rows)}, but got {tuple(layer.shape[:-1])}")


def _check_request(x: Tensor, n: int, request: Request, statistics: Sequence[str]) -> None:
    require_choice("statistic", request.statistic, statistics)
    require_choice("kernel", request.kernel, KERNELS)
    if request.kernel == "polynomial" and x.dtype != torch.float64:
        raise ValueError(f"x: expected torch.float64 for the polynomial kernel, but got {x.dtype}")
    if request.statistic == "variance" and not request.unbiased:
        raise ValueError("unbiased: the variance is that of the unbiased estimate, so expected True")
    counts = checked_counts(request.sizes, n, least_rows(request.unbiased)) or [n]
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
