"""What the tests share: their bandwidths, draws from the null, and one p-value from several statistics."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import WITH_BANDWIDTH, Problem, Request, Sigma, positive_number, sigma_pair
from fastkernels._native import contracts, reductions
from fastkernels._native.engine import Listener
from fastkernels._progress import part_of

TEST_SCALES = (0.01, 0.1, 1.0, 4.0)
_VECTORS_AT_ONCE = 1024
# In null standard deviations. Draws that tie with the observed one, as discrete data gives, count however they round.
_TIE = 1e-4


class Draws(NamedTuple):
    """The statistics of the observed data, and then of each resample."""

    alignments: Tensor  # (scales, 1 + resamples): unbiased CKA
    sizes: Tensor  # (scales,): what turns that into HSIC


def chosen_scales(
    kernel: str, sigma: Sigma, scale: float | None, scales: Sequence[float] | None, method: str
) -> list[float]:
    if scales is not None:
        listed = scales.tolist() if isinstance(scales, Tensor) else scales
        if not hasattr(listed, "__len__") or not 1 <= len(listed) <= contracts.MAX_TERMS:
            raise ValueError(f"scales: expected a list of 1 to {contracts.MAX_TERMS} numbers, but got {scales!r}")
        if method == "gamma" and len(listed) > 1:
            raise ValueError('scales: method="gamma" takes one bandwidth; give scale, or leave the method out')
        return [positive_number("scales", value) for value in listed]
    if scale is not None:
        return [positive_number("scale", scale)]
    is_free = (
        kernel in WITH_BANDWIDTH and method != "gamma" and any(bandwidth is None for bandwidth in sigma_pair(sigma))
    )
    return list(TEST_SCALES) if is_free else [1.0]


def plain_sigma(sigma: Any) -> Any:
    """Return `sigma` with numbers in place of tensors, since a test has no gradient."""
    return (
        [plain_sigma(bandwidth) for bandwidth in sigma]
        if isinstance(sigma, tuple | list)
        else sigma.item()
        if isinstance(sigma, Tensor)
        else sigma
    )


def key_of(seed: int | None) -> int:
    """Return the number that all of a test's draws are hashed from, so that a seed gives the same on every device."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return int(torch.randint(1 << 62, (), generator=generator, device="cpu"))


def smaller_class(labels: Tensor) -> Tensor:
    """Flag the rows of the smaller of two classes."""
    is_first = labels == labels[0]
    return is_first == (2 * is_first.sum() <= len(labels))


def relabelled(problem: Problem, count: int, key: int, listener: Listener) -> Draws:
    """Resample two classes' labels.

    For a y of two classes, in random orders. The centred K has rows that sum to zero, so Σ K∘[same class] is twice
    its sum within either class. The smaller one loses fewer digits."""
    x, labels, _, request, _ = problem
    smaller = smaller_class(labels)
    n, size = len(x), int(smaller.sum())
    forms, sizes = _forms(problem.request, x, None, smaller, size, count, key, listener)
    same_class = 4 * size * (size - 1) * (n - size) * (n - size - 1) / ((n - 1) * (n - 2))  # its squared norm, centred
    if not same_class:
        return Draws(0 * forms, 0 * sizes)
    return Draws(
        2 * forms / math.sqrt(same_class), sizes * label_gaps(request).to(sizes) * math.sqrt(same_class / (n * (n - 3)))
    )


def sign_flipped(problem: Problem, count: int, key: int, listener: Listener) -> Draws:
    """The wild bootstrap: with random signs ε, εᵀ(K∘L)ε of the centred kernels is a draw from the null, as n grows."""
    x, y, _, request, _ = problem
    alignments, sizes = _forms(request, x, y, x.new_ones(len(x)), None, count, key, listener)
    return Draws(with_least_spread(alignments, _null_deviation(len(x))), sizes)


def with_least_spread(draws: Tensor, under_permutations: float) -> Tensor:
    """Scale the wild bootstrap's draws up to the statistic's standard deviation under permutations, if they fall short.

    Where two rare events never meet, they vary far less than the statistic does. `draws` is (..., 1 + resamples).
    """
    spreads = draws[..., 1:].square().mean(-1, keepdim=True).sqrt() / under_permutations
    return torch.cat([draws[..., :1], draws[..., 1:] / spreads.clamp_max(1).where(spreads > 0, 1)], -1)


def _null_deviation(n: int) -> float:
    """Return the standard deviation of unbiased CKA over all the orders of one side's rows."""
    return math.sqrt(2 / (n * (n - 3)))


def drawn_vectors(
    like: Tensor, observed: Tensor, chosen: int | None, count: int, key: int
) -> Iterator[tuple[int, Tensor]]:
    """Yield the observed vector and then `count` resamples, as blocks of columns, each with the number of its first."""
    for done in range(0, count + 1, _VECTORS_AT_ONCE):
        drawn = reductions.resamples(like, min(_VECTORS_AT_ONCE, count + 1 - done), chosen, key, done)
        if not done:
            drawn[:, 0] = observed
        yield done, drawn


def _forms(
    request: Request,
    x: Tensor,
    y: Tensor | None,
    observed: Tensor,
    chosen: int | None,
    count: int,
    key: int,
    listener: Listener,
) -> tuple[Tensor, Tensor]:
    """Return the quadratic forms of the observed vector, and of `count` that are drawn where the rows are."""
    parts = []
    for done, drawn in drawn_vectors(x, observed, chosen, count, key):
        own_listener = part_of(listener, done / (count + 1), drawn.shape[1] / (count + 1))
        forms, sizes = reductions.quadratic_forms(x, y, drawn, request, own_listener)
        parts.append(forms)
    return torch.cat(parts, 1).cpu(), sizes.cpu()


def label_gaps(request: Request) -> Tensor:
    """Return, for each scale, by how much the labels' kernel is greater within a class than between two."""
    scales, two_classes = torch.tensor(request.scales, dtype=torch.float64, device="cpu"), torch.arange(2, device="cpu")
    kernels = reference.kernel_matrices(two_classes, True, scales, request.bases[1], request)
    return kernels[:, 0, 0] - kernels[:, 0, 1]


def joined_scales(draws: Draws, n: int) -> tuple[Tensor, int]:
    """Return one statistic for the observed data and each resample, and the place of the scale that spoke loudest.

    Each scale's statistic is divided by its null standard deviation, which no resample changes, and the scales are
    joined by the log of their summed exponentials (Biggs, Schrab and Gretton 2023). So the rank stays exact.
    """
    scores = draws.alignments / _null_deviation(n)
    informative = draws.sizes > 0
    if not informative.any():
        return torch.zeros_like(scores[0]), 0
    scores = scores.masked_fill(~informative[:, None], -math.inf)
    return scores.logsumexp(0), int(scores[:, 0].argmax())


def as_evidence(statistics: Tensor) -> Tensor:
    """Return about −log p for (..., 1 + resamples) statistics of any kind, so that several kinds can be joined.

    Each row's tail is taken as exponential, through its median and its top tenth. The observed value is treated as any
    other, so its rank stays exact.
    """
    ordered, last = statistics.sort().values, statistics.shape[-1] - 1
    median, top_tenth, largest = (ordered[..., int(share * last), None] for share in (0.5, 0.9, 1))
    step = torch.maximum(top_tenth - median, (largest - median) / 20)  # which serves where nearly all the draws tie
    return math.log(2) + math.log(5) * (statistics - median) / step.where(step > 0, math.inf)


def pvalue_of(statistics: Tensor, observed: Tensor | None = None) -> float:
    """Return the share of the statistics that reach the observed one, which by default is the first."""
    return int((statistics >= (statistics[0] if observed is None else observed) - _TIE).sum()) / len(statistics)
