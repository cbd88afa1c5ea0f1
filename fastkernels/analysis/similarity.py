"""CKA between every pair of two lists of representations, from one centred kernel each."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkernels import backend, reference
from fastkernels._inputs.arguments import Number, make_problem
from fastkernels._inputs.arrays import is_classes, one_hot, paired_tensors
from fastkernels._inputs.columns import Data, is_array
from fastkernels._native import ops, torch_state
from fastkernels.functional import cka

_MOST_KERNEL_ENTRIES = 1 << 28  # 1 GB in float32
_ENTRIES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 25}  # what stays in a processor's cache, and what fills a GPU
_MOST_BATCHED_ENTRIES = 1 << 18  # of one layer. Beyond it, the copy into a batch costs more than it saves


class CentredKernel(NamedTuple):
    """HSIC is the dot product of two kernels' `matrix · unit`. Apart, neither factor overflows."""

    matrix: Tensor
    unit: Tensor


def centred_kernel(x: Tensor, kernel: str, sigma: Number | None, scale: Number, unbiased: bool) -> CentredKernel:
    problem = make_problem("centred", x, x, kernel=kernel, sigma=sigma, scales=[scale], unbiased=unbiased)
    x, _, factors, request, _ = reference.in_precision_needed(problem)
    x, factors = x.detach(), None if factors is None else factors.detach()
    if backend.is_native(x.device):
        run = ops.run_centred_kernel if torch_state.is_plain_eager(x, factors) else ops.centred_kernel
        return CentredKernel(*run(x, factors, *request))
    return CentredKernel(*reference.centred_kernel(x, factors, request))


def hsic_table(xs: Sequence[CentredKernel], ys: Sequence[CentredKernel]) -> tuple[Tensor, Tensor, Tensor]:
    """HSIC of every pair, of each x with itself and of each y with itself, in float64 where the device has it."""
    kernels = list(xs) if ys is xs else [*xs, *ys]
    device, n = kernels[0].matrix.device, len(kernels[0].matrix)
    table = torch.zeros(len(kernels), len(kernels), dtype=reference.widest(device), device=device)
    on_cpu = device.type == "cpu"
    step = max(1, _ENTRIES_AT_ONCE["cpu" if on_cpu else "cuda"] // (n * len(kernels)))
    with torch.autocast(device.type, enabled=False):
        for start in range(0, n, step):
            rows = torch.stack([kernel.matrix[start : start + step].to(device) for kernel in kernels])
            # Each product is short enough to sum in float32: one over the few rows, or on a GPU one for each row.
            parts = rows.flatten(1)[None] if on_cpu else rows.transpose(0, 1)
            table += (parts @ parts.mT).sum(0, dtype=table.dtype)
    units = torch.stack([kernel.unit.to(device) for kernel in kernels]).to(table.dtype)
    table *= units[:, None] * units
    return table[: len(xs), -len(ys) :], table.diagonal()[: len(xs)], table.diagonal()[-len(ys) :]


def cka_from_table(cross: Tensor, x_self: Tensor, y_self: Tensor) -> Tensor:
    return reference.normalised(cross, x_self[:, None], y_self)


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
    kernels = _centred_kernels(everything, kernel, sigma, scale, unbiased)
    x_kernels, y_kernels = (kernels, kernels) if ys is None else (kernels[: len(left)], kernels[len(left) :])
    dtype = torch.float64 if any(layer.dtype == torch.float64 for layer in everything) else torch.float32
    return cka_from_table(*hsic_table(x_kernels, y_kernels)).to(dtype)


def _centred_kernels(layers: list[Tensor], *options: Any) -> list[CentredKernel]:
    """Small layers of one shape go as one batch, so that each thread has layers of its own."""
    alike = defaultdict(list)
    for number, layer in enumerate(layers):
        alike[layer.shape, layer.dtype].append(number)
    found = {}
    for (shape, _), numbers in alike.items():
        at_once = 16 if len(shape) == 2 and shape.numel() <= _MOST_BATCHED_ENTRIES else 1
        for group in (numbers[start : start + at_once] for start in range(0, len(numbers), at_once)):
            if len(group) == 1:
                found[group[0]] = centred_kernel(layers[group[0]], *options)
            else:
                batch = centred_kernel(torch.stack([layers[number] for number in group]), *options)
                found |= zip(group, map(CentredKernel, *batch), strict=True)
    return [found[number] for number in range(len(layers))]


def _listed(name: str, layers: Sequence[Data]) -> list[Data]:
    is_one_layer = is_array(layers) or isinstance(layers, Tensor)
    listed = [] if is_one_layer and len(getattr(layers, "shape", ())) < 3 else list(layers)
    if not listed or not all(is_array(layer) or (isinstance(layer, Tensor) and layer.ndim) for layer in listed):
        raise ValueError(f"{name}: expected a list of at least one (n, ...) tensor, but got {type(layers).__name__}")
    return listed


def _flattened(layer: Tensor) -> Tensor:
    if is_classes(layer) and layer.ndim == 1:
        return one_hot("classes", layer)
    return layer.flatten(1) if layer.ndim > 2 else layer
