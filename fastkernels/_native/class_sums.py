"""Linear HSIC with labels from each class's sum of rows: O(n·d) work where the tiles would take O(n²·d).

With S_c the sum of class c's n_c rows, A_c the sum of their squared norms, and S and A the totals, the Gram matrix
less its diagonal has Σ K∘L = Σ|S_c|² − A and 1ᵀK1 = |S|² − A, and (K1)·(L1) = Σ (n_c − 1)(S_c·S − A_c).
These cancel where classes are very unequal, so all of it is in float64.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fastkernels import reference
from fastkernels._inputs.arguments import Problem, result_dtype
from fastkernels._native import torch_state

_CHUNK_ENTRIES = 1 << 20  # what stays in a processor's cache
_MOST_ONE_HOT = 64  # classes, up to which feature space is faster on their one-hot rows


def applies(problem: Problem) -> bool:
    x, y, factors, request, keep = problem
    if request.kernel != "linear" or request.statistic not in ("cka", "hsic") or y.is_floating_point():
        return False
    # Below this, torch's several passes cost more than the fused tiles do.
    smallest = x.shape[-2] if request.sizes is None else min(request.sizes)
    return (
        factors is None and keep is None and smallest >= 1024 + (4 * x.shape[-1] if request.statistic == "cka" else 0)
    )


def dependence(problem: Problem, solve: Callable[[Problem], Tensor]) -> Tensor:
    """`solve` finds the HSIC of x with itself, which CKA needs, or that of a few classes as one-hot rows."""
    x, labels, _, request, _ = problem
    if request.sizes is not None:
        return torch.stack([dependence(part, solve) for part in reference.split(problem)])
    if labels.is_cpu and torch_state.is_plain_eager(labels):  # where counting the classes waits for nothing
        classes, numbers = labels.unique(return_inverse=True)
        if len(classes) <= _MOST_ONE_HOT:
            return solve(problem._replace(y=functional.one_hot(numbers, len(classes)).to(x.dtype)))
    sample = x.detach()[..., :: x.shape[-2] // 36, :].to(result_dtype(x))
    centre = sample.sort(-2).values[..., sample.shape[-2] // 2, None, :]
    with torch.autocast(x.device.type, enabled=False):
        cross, label_self = _hsics(x, labels, centre, max(2048, _CHUNK_ENTRIES // x.shape[-1]), request.unbiased)
        if request.statistic == "hsic":
            return (len(request.scales) * cross).to(result_dtype(x))
        # That HSIC is a fourth power, so the rows are brought to a size at which it stays in range.
        largest = (x.detach() - centre).abs().amax((-2, -1), keepdim=True)
        unit = torch.where(largest > 0, largest, 1).log2().round().clamp(-120, 120).exp2()
        rows = (x - centre) / unit
        own = solve(Problem(rows, rows, None, request._replace(statistic="hsic"))).double().clamp_min(0)
        return reference.normalised(cross / unit[..., 0, 0].double().square(), own, label_self).to(result_dtype(x))


def _hsics(x: Tensor, labels: Tensor, centre: Tensor, chunk_rows: int, unbiased: bool) -> tuple[Tensor, Tensor]:
    """HSIC of x with the labels, and of the labels with themselves. `centre`, (..., 1, d), is any point among x."""
    n, is_eager = x.shape[-2], torch_state.is_plain_eager(x, labels)
    ordered, order = labels.sort(-1)
    ranks = (ordered.diff(dim=-1, prepend=ordered[..., :1]) != 0).cumsum(-1)
    classes = torch.zeros_like(ranks).scatter(-1, order, ranks)
    if is_eager and x.device.type == "cpu" and x.numel():
        room = int(classes.max()) + 1
    else:  # counting the classes would wait for the device, so there is room for one in each row
        room = chunk_rows = n
    totals = x.new_zeros((), dtype=torch.float64)
    for chunk in zip(x.split(max(chunk_rows, room), -2), classes.split(max(chunk_rows, room), -1), strict=True):
        if is_eager and chunk_rows < n and torch.is_grad_enabled():  # or backward would keep a float64 copy of x
            totals = totals + checkpoint(
                _sum_classes, *chunk, centre, room, use_reentrant=False, preserve_rng_state=False
            )
        else:
            totals = totals + _sum_classes(*chunk, centre, room)
    sums, squares, sizes = totals[..., :-2], totals[..., -2], totals[..., -1].detach()
    total = sums.sum(-2, keepdim=True)

    classmates = sizes - 1 if unbiased else sizes
    pairs = (sizes * classmates).sum(-1)
    label_self = reference.hsic_from_sums(pairs, pairs**2, (sizes * classmates**2).sum(-1), n, unbiased)
    varies = label_self > 64 * torch.finfo(torch.float64).eps * pairs / n**2
    if unbiased:
        entries, everything = (summed.square().sum((-2, -1)) - squares.sum(-1) for summed in (sums, total))
        cross = reference.hsic_from_sums(
            entries, everything * pairs, (classmates * ((sums * total).sum(-1) - squares)).sum(-1), n, True
        )
    else:
        cross = (sums - sizes[..., None] * total / n).square().sum((-2, -1)) / (n - 1) ** 2
    return cross * varies, label_self * varies


def _sum_classes(x: Tensor, classes: Tensor, centre: Tensor, room: int) -> Tensor:
    """Return each class's S_c, A_c and n_c, as (..., room, d + 2)."""
    rows, batch = x.double() - centre, x.shape[:-2]
    places = (classes + room * torch.arange(math.prod(batch), device=x.device).reshape(*batch, 1)).flatten()
    norms = (rows * rows).sum(-1, keepdim=True)
    parts = []
    for part in (rows.flatten(0, -2), torch.cat([norms, torch.ones_like(norms)], -1).flatten(0, -2)):
        zeros = part.new_zeros(math.prod(batch) * room, part.shape[1])
        # On a GPU, `index_add` sums in an order that varies from run to run.
        parts.append(
            zeros.index_add(0, places, part) if x.is_cpu else zeros.index_put((places,), part, accumulate=True)
        )
    return torch.cat(parts, -1).unflatten(0, (*batch, room))
