"""CKA between every pair of two lists of representations, from one centred kernel each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import Number, as_rows, in_one_precision, result_dtype
from fastkernels._inputs.arrays import is_classes, one_hot, paired_tensors
from fastkernels._inputs.columns import Data, is_array
from fastkernels._native.paths import CentredKernel, centred_kernels
from fastkernels.functional import cka

_MOST_KERNEL_ENTRIES = 1 << 28  # 1 GB in float32
_ENTRIES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 25}  # what stays in a processor's cache, and what fills a GPU


def hsic_table(xs: Sequence[CentredKernel], ys: Sequence[CentredKernel]) -> tuple[Tensor, Tensor, Tensor]:
    """HSIC of every pair, of each x with itself and of each y with itself, in float64 where the device has it."""
    kernels = list(xs) if ys is xs else [*xs, *ys]
    device, n = kernels[0].matrix.device, len(kernels[0].matrix)
    units = torch.stack([kernel.unit.to(device) for kernel in kernels])
    table = _products(
        lambda start, end: torch.stack([kernel.matrix[start:end].to(device) for kernel in kernels]), units, n
    )
    return table[: len(xs), -len(ys) :], table.diagonal()[: len(xs)], table.diagonal()[-len(ys) :]


def _products(rows_of: Callable[[int, int], Tensor], units: Tensor, n: int) -> Tensor:
    """HSIC of every pair of kernels. `rows_of(start, end)` gives those rows of each, as (kernels, rows, n)."""
    units, on_cpu = reference.widened(units), units.is_cpu
    table = units.new_zeros(len(units), len(units))
    step = max(1, _ENTRIES_AT_ONCE["cpu" if on_cpu else "cuda"] // (n * len(units)))
    with torch.autocast(units.device.type, enabled=False):
        for start in range(0, n, step):
            rows = rows_of(start, start + step)
            # Each product is short enough to sum in float32: one over the few rows, or on a GPU one for each row.
            parts = rows.flatten(1)[None] if on_cpu else rows.transpose(0, 1)
            table += (parts @ parts.mT).sum(0, dtype=table.dtype)
    return table * (units[:, None] * units)


def cka_matrix(
    xs: Sequence[Data],
    ys: Sequence[Data] | None = None,
    *,
    kernel: str = "rbf",
    sigma: Number | None = None,
    scale: Number = 1.0,
    unbiased: bool = True,
    median_grad: bool | None = None,
) -> Tensor:
    """`cka` of every pair from two lists of representations of the same n samples.

    Each kernel is built once. Where a gradient is needed, or the kernels would pass 1 GB, each pair runs by itself.

    Args:
        xs: Tensors, arrays or frames of shape (n, ...), each of which is flattened to rows, or (n,) classes.
        ys: The same, each read as `cka` reads y. By default, `xs`.
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the median squared distance.
        scale: Multiplies sigma².
        unbiased: Use the unbiased estimate, which needs 4 rows and may be negative. The biased one needs 2, and is too
            high on few rows.
        median_grad: How a gradient passes through the median. By default it has no part along a rescaling of the rows.
            True is the exact derivative, and False holds the median constant.

    Returns:
        (len(xs), len(ys)).

    Examples:
        >>> import torch, fastkernels as fk
        >>> layers = [torch.randn(32, 4, 5), torch.randn(32, 7)]
        >>> fk.cka_matrix(layers).diagonal().round(decimals=4).tolist()
        [1.0, 1.0]
    """
    xs, others = _listed("xs", xs), [] if ys is None else _listed("ys", ys)
    everything = [_flattened(layer) for layer in paired_tensors(xs, others)]
    left, right = everything[: len(xs)], everything if ys is None else everything[len(xs) :]
    n, device = len(left[0]), left[0].device
    for layer in everything:
        if len(layer) != n or layer.device != device:
            raise ValueError(f"expected {n} rows on {device} in every tensor, but got {len(layer)} on {layer.device}")
    needs_gradient = any(isinstance(value, Tensor) and value.requires_grad for value in (*everything, sigma, scale))
    if (needs_gradient and torch.is_grad_enabled()) or len(everything) * n * n > _MOST_KERNEL_ENTRIES:
        pairs = [
            cka(x, y, kernel=kernel, sigma=sigma, scale=scale, unbiased=unbiased, median_grad=median_grad)
            for x in left
            for y in right
        ]
        return torch.stack(pairs).view(len(left), len(right))
    everything = in_one_precision(everything)
    matrices, units = centred_kernels(everything, kernel, sigma, scale, unbiased)
    table = _products(lambda start, end: matrices[:, start:end], units, n)
    norms = table.diagonal()
    found = reference.normalised(table[: len(left), -len(right) :], norms[: len(left), None], norms[-len(right) :])
    return found.to(result_dtype(everything[0]))


def _listed(name: str, layers: Sequence[Data]) -> list[Data]:
    is_one_layer = is_array(layers) or isinstance(layers, Tensor)
    listed = [] if is_one_layer and len(getattr(layers, "shape", ())) < 3 else list(layers)
    if not listed or not all(is_array(layer) or (isinstance(layer, Tensor) and layer.ndim) for layer in listed):
        raise ValueError(f"{name}: expected a list of at least one (n, ...) tensor, but got {type(layers).__name__}")
    return listed


def _flattened(layer: Tensor) -> Tensor:
    if is_classes(layer) and layer.ndim == 1:
        return one_hot("classes", layer)
    return as_rows("xs and ys", layer.flatten(1) if layer.ndim > 2 else layer)
