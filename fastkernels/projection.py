"""The few-shot papers' finetuning loop as one native call."""

from typing import NamedTuple

from torch import Tensor

from fastkernels import backend, ops, reference
from fastkernels.arguments import (
    Number,
    Problem,
    Sigma,
    Sizes,
    make_problem,
    positive_number,
    require_choice,
    result_dtype,
    whole_number,
)
from fastkernels.functional import distinct_scales

LOSSES = ("mokd", "ssl-hsic", "centroid")


class ProjectionFit(NamedTuple):
    """`weight` is (..., d, d), or (..., steps + 1, d, d) with history. `losses` has the loss before each step."""

    weight: Tensor
    losses: Tensor


def fit_projection(
    x: Tensor,
    labels: Tensor,
    *,
    loss: str = "mokd",
    steps: int = 40,
    lr: float = 0.25,
    weight_decay: float = 0.0,
    gamma: float = 3.0,
    scale_zy: Number = 1.0,
    scale_zz: Number | None = None,
    kernel: str = "rbf",
    sigma: Sigma = None,
    sizes: Sizes = None,
    history: bool = False,
) -> ProjectionFit:
    """Adadelta on a d×d matrix W from the identity, with Z = normalise(x Wᵀ). The result is not differentiable.

    `loss` is `"mokd"`, as `mokd_loss` with `scale_zz` defaulting to `scale_zy`; `"ssl-hsic"`, the biased
    n · (−HSIC(Z, Y) + gamma · √HSIC(Z, Z)); or `"centroid"`, the cross-entropy of ten times the cosine to each
    class's centroid.
    """
    require_choice("loss", loss, LOSSES)
    scales = distinct_scales(scale_zy, scale_zz) if loss == "mokd" and scale_zz is not None else [scale_zy]
    problem = make_problem(loss, x, labels, kernel, sigma, scales, loss == "mokd", sizes, False, gamma)
    return _fit(problem, steps, lr, weight_decay, history)


def fit_copa(
    x: Tensor,
    labels: Tensor,
    *,
    steps: int = 50,
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    sizes: Sizes = None,
    history: bool = False,
) -> ProjectionFit:
    """CoPA (Tian et al. 2024): Adam on two d×d matrices from the identity, A for rows and B for class centroids.

    The loss is the symmetric cross-entropy of the n×n logits e² · cos(A x_i, B p_j), where p_j is the centroid of
    row j's class. `x` is (..., n, d) and `labels` (..., n) integers, or `sizes` cuts them into several problems. The
    result's `weight` is (..., 2, d, d), or (..., steps + 1, 2, d, d) with `history`, and is not differentiable.

    >>> import torch, fastkernels as fk
    >>> a, b = fk.fit_copa(torch.randn(20, 8), torch.arange(20) % 4).weight
    """
    return _fit(
        make_problem("copa", x, labels, "rbf", None, [1.0], False, sizes, False), steps, lr, weight_decay, history
    )


def _fit(problem: Problem, steps: int, lr: float, weight_decay: float, history: bool) -> ProjectionFit:
    x, labels, factors, request, _ = problem
    if labels.is_floating_point():
        raise ValueError(f"labels: expected integer class labels, but got {labels.dtype}")
    settings = (
        whole_number("steps", steps, 0),
        positive_number("lr", lr, or_zero=True),
        positive_number("weight_decay", weight_decay, or_zero=True),
        bool(history),
    )
    problem = Problem(x.detach().to(result_dtype(x)), labels, None if factors is None else factors.detach(), request)
    if backend.is_native(x.device):
        return ProjectionFit(*ops.fit_projection(*problem[:3], *settings, *request))
    return ProjectionFit(*reference.fit_projection(problem, *settings))
