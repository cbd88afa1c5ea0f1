"""The choice of what computes a problem: the native kernels, class sums, or the reference.

The native code chooses for itself between tiles and feature space.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import (
    LayerProblem,
    Number,
    Problem,
    make_request,
    require_rows,
    result_dtype,
)
from fastkernels._native import autograd, choice, class_sums, layers, ops, precision, torch_state


def solve(problem: Problem) -> Tensor:
    if not choice.is_native(problem.x.device):
        return reference.dependence(problem)
    if (wide := precision.in_precision_needed(problem)) is not problem:
        return _solve_natively(wide).to(result_dtype(problem.x))
    return _solve_natively(problem)


def _solve_natively(problem: Problem) -> Tensor:
    if class_sums.applies(problem):
        return class_sums.dependence(problem, solve)
    if torch_state.in_forward_mode():
        return reference.dependence(problem, for_derivatives=True)
    return autograd.dependence(problem)


def solve_layers(problem: LayerProblem) -> Tensor:
    """Return one value for each pair of layers, from one native call wherever that can take them."""
    (xs, ys, keep), _, request = problem
    needs_own_path = request.median_grad or (
        request.kernel == "linear" and keep is None and not ys[0].is_floating_point()
    )
    is_native = choice.is_native(xs[0].device) and not torch_state.is_transformed()
    if needs_own_path or not is_native or precision.may_need_float64(request):
        return torch.stack([solve(part) for part in problem.parts()])
    return layers.dependence(problem)


class CentredKernel(NamedTuple):
    """HSIC is the dot product of two kernels' `matrix · unit`. Apart, neither factor overflows."""

    matrix: Tensor
    unit: Tensor


def centred_kernels(
    xs: Sequence[Tensor], kernel: str, sigma: Number | None, scale: Number, unbiased: bool
) -> CentredKernel:
    """Return the kernels of (n, d) layers that have one precision, as (layers, n, n) and (layers,)."""
    require_rows(len(xs[0]), unbiased)
    xs = [x.detach() for x in xs]
    request, factors = make_request(
        "centred", xs[0], (len(xs),), kernel=kernel, sigma=sigma, scales=[scale], unbiased=unbiased
    )
    if precision.needs_float64(request, xs):
        xs = [precision.in_float64(x, request) for x in xs]
    factors = None if factors is None else factors.detach().to(result_dtype(xs[0]))
    if choice.is_native(xs[0].device) and torch_state.is_plain_eager(*xs, factors):
        return CentredKernel(*ops.run_centred_kernels(xs, factors, request))
    found = [
        ops.centred_kernel(x, own, *request)
        if choice.is_native(x.device)
        else reference.centred_kernel(x, own, request)
        for x, own in zip(xs, [None] * len(xs) if factors is None else factors, strict=True)
    ]
    return CentredKernel(torch.stack([matrix for matrix, _ in found]), torch.stack([unit for _, unit in found]))


def centred_kernel(x: Tensor, kernel: str, sigma: Number | None, scale: Number, unbiased: bool) -> CentredKernel:
    matrix, unit = centred_kernels([x], kernel, sigma, scale, unbiased)
    return CentredKernel(matrix[0], unit[0])
