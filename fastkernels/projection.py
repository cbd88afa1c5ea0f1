"""The few-shot papers' finetuning loop as one native call."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from fastkernels import reference
from fastkernels._inputs.arguments import (
    WITH_BANDWIDTH,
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
from fastkernels._native import choice, ops, torch_state
from fastkernels.functional import distinct_scales

LOSSES = ("mokd", "ssl-hsic", "centroid")


class ProjectionFit(NamedTuple):
    """What `fit_projection` and `fit_copa` learned.

    Attributes:
        weight: (..., d, d), or (..., steps + 1, d, d) with history.
        losses: (..., steps): the loss before each step.

    Examples:
        >>> import torch, fastkernels as fk
        >>> fk.fit_projection(torch.randn(20, 8), torch.arange(20) % 4, steps=3, history=True).weight.shape
        torch.Size([4, 8, 8])
    """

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
    """Fit a d×d matrix W by Adadelta from the identity, with Z = normalise(x Wᵀ), in one native call.

    Args:
        x: (n, d) or (batch, n, d) features.
        labels: Integer classes, (n,) or (batch, n).
        loss: `"mokd"` is `mokd_loss`. `"ssl-hsic"` is the biased n · (−HSIC(Z, Y) + gamma · √HSIC(Z, Z)). `"centroid"`
            is the cross-entropy of ten times the cosine to each class's centroid.
        steps: Of the optimiser.
        lr: Its rate.
        weight_decay: Its decay.
        gamma: The weight of the term in HSIC(Z, Z).
        scale_zy: Multiplies sigma² in HSIC(Z, Y): a number, or a tensor with one value for each problem.
        scale_zz: The same for HSIC(Z, Z) in `"mokd"`. By default, `scale_zy`.
        kernel: `"rbf"`, `"imq"` or `"linear"`, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median squared distance.
        sizes: Splits the rows of 2-D inputs into problems of these sizes, which run in one call and give one result
            each.
        history: Keep the weights before every step too.

    Returns:
        A `ProjectionFit`, which is not differentiable.

    Examples:
        >>> import torch, fastkernels as fk
        >>> fit = fk.fit_projection(torch.randn(20, 8), torch.arange(20) % 4)
        >>> bool(fit.losses[-1] < fit.losses[0])
        True
    """
    require_choice("loss", loss, LOSSES)
    require_choice("kernel", kernel, (*WITH_BANDWIDTH, "linear"))
    scales = distinct_scales(scale_zy, scale_zz) if loss == "mokd" and scale_zz is not None else [scale_zy]
    problem = make_problem(
        loss, x, labels, kernel=kernel, sigma=sigma, scales=scales, unbiased=loss == "mokd", sizes=sizes, gamma=gamma
    )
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

    The loss is the symmetric cross-entropy of the n×n logits e² · cos(A x_i, B p_j), where p_j is the centroid of row
    j's class.

    Args:
        x: (n, d) or (batch, n, d) features.
        labels: Integer classes, (n,) or (batch, n).
        steps: Of the optimiser.
        lr: Its rate.
        weight_decay: Its decay.
        sizes: Splits the rows of 2-D inputs into problems of these sizes, which run in one call and give one result
            each.
        history: Keep the weights before every step too.

    Returns:
        A `ProjectionFit` whose `weight` is (..., 2, d, d), or (..., steps + 1, 2, d, d) with `history`. It is not
        differentiable.

    Examples:
        >>> import torch, fastkernels as fk
        >>> a, b = fk.fit_copa(torch.randn(20, 8), torch.arange(20) % 4).weight
    """
    return _fit(
        make_problem("copa", x, labels, kernel="rbf", sigma=None, scales=[1.0], unbiased=False, sizes=sizes),
        steps,
        lr,
        weight_decay,
        history,
    )


def copa_loss(x: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The loss that `fit_copa` descends, in plain PyTorch, for training the features too.

    Args:
        x: (n, d) features.
        labels: (n,) integer classes.
        weights: (2, d, d): A, for the rows, and B, for the class centroids.

    Returns:
        A scalar, differentiable in `x` and `weights`.

    Examples:
        >>> import torch, fastkernels as fk
        >>> x = torch.randn(20, 8, requires_grad=True)
        >>> fk.copa_loss(x, torch.arange(20) % 4, torch.eye(8).repeat(2, 1, 1)).backward()
    """
    if x.ndim != 2 or labels.shape != x.shape[:1] or weights.shape != (2, x.shape[1], x.shape[1]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, labels, weights))
        raise ValueError(f"copa_loss takes (n, d) rows, (n,) labels and (2, d, d) weights, but got {shapes}.")
    if not (labels.is_cpu and torch_state.is_plain_eager(labels)):  # where the number of classes can't be read
        return reference.copa_loss(x, labels, weights)
    # The n×n logits repeat a class's column for each of its rows, so one for each class is enough.
    _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
    sums = x.new_zeros(len(sizes), x.shape[1]).index_add(0, classes, x)
    logits = math.exp(2) * functional.normalize(x @ weights[0].T) @ functional.normalize(sums @ weights[1].T).T
    logits = logits.to(result_dtype(x))
    totals = (logits + sizes.to(logits.dtype).log()).logsumexp(1) + logits.logsumexp(0)[classes]
    return (totals / 2 - logits.gather(1, classes[:, None])[:, 0]).mean()


def _fit(problem: Problem, steps: int, lr: float, weight_decay: float, history: bool) -> ProjectionFit:
    x, labels, factors, request, _ = problem
    if labels.is_floating_point():
        raise ValueError(f"labels: expected integer class labels, but got {labels.dtype}")
    steps, history = whole_number("steps", steps, 0), bool(history)
    lr = positive_number("lr", lr, or_zero=True)
    weight_decay = positive_number("weight_decay", weight_decay, or_zero=True)
    x, factors = x.detach().to(result_dtype(x)), None if factors is None else factors.detach()
    if not choice.is_native(x.device):
        problem = Problem(x, labels, factors, request)
        return ProjectionFit(
            *reference.fit_projection(problem, steps=steps, lr=lr, decay=weight_decay, history=history)
        )
    weight, losses = ops.fit_projection(
        x, labels, factors, steps=steps, lr=lr, weight_decay=weight_decay, history=history, **request.keywords()
    )
    return ProjectionFit(weight, losses)
