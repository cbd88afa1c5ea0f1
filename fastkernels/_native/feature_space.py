"""Linear CKA and HSIC from d×d covariances: O(n·d²) work where the tiles would take O(n²·d).

Products are taken in float32 over chunks of rows, and the chunks are summed in float64. The unbiased estimate leaves
out the Gram matrix's diagonal, which one huge row would swamp. So the largest few rows are set apart, and their
entries are formed one by one in float64. docs/derivations.md has the formulas.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastkernels import reference
from fastkernels._inputs.arguments import HALVES, Problem, result_dtype
from fastkernels._native import class_sums, torch_state

_HEAVY_ROWS = 16
_CHUNK_ENTRIES = {"cpu": 1 << 21, "cuda": 1 << 25}  # what stays in a processor's cache, and what fills a GPU
_MOST_CHUNK_ROWS = 1 << 16  # that one float32 product sums over


def applies(problem: Problem) -> bool:
    x, y, factors, request, used = problem
    if request.kernel != "linear" or request.statistic not in ("cka", "hsic"):
        return False
    if factors is not None or (used is not None and not y.is_floating_point()):
        return False
    # Below this, torch's several passes cost more than the fused tiles do.
    smallest = x.shape[-2] if request.sizes is None else min(request.sizes)
    if not y.is_floating_point():
        return smallest >= 1024 + (4 * x.shape[-1] if request.statistic == "cka" else 0)
    return smallest >= 512 + 4 * (x.shape[-1] + y.shape[-1])


class _Frame(NamedTuple):
    """Rows are used as (x − centre) / unit. Both come from a sample, and no outlier moves the centre."""

    centre: Tensor  # (..., 1, d)
    unit: Tensor  # (..., 1, 1), a power of two that keeps products in range

    def apply(self, rows: Tensor) -> Tensor:
        return torch.addcmul(-self.centre / self.unit, rows, 1 / self.unit)


class _Moments(NamedTuple):
    """Sums over rows for two sides, p and q, with a = |p|² and b = |q|². The last five serve the unbiased estimate."""

    pq: Tensor  # (..., dp, dq)
    p: Tensor  # (..., 1, dp)
    q: Tensor  # (..., 1, dq)
    ab: Tensor  # (..., 1, 1), as are the sums of a and of b
    bp: Tensor
    aq: Tensor
    a: Tensor
    b: Tensor


def dependence(problem: Problem) -> Tensor:
    x, y, _, request, used = problem
    if request.sizes is not None:
        return torch.stack([dependence(part) for part in reference.split(problem)])
    is_cka = request.statistic == "cka"
    with torch.autocast(x.device.type, enabled=False):
        if y.is_floating_point():
            values = _hsics(x, y, [(0, 1), (0, 0), (1, 1)] if is_cka else [(0, 1)], request.unbiased, used)
        else:
            cross, label_self = class_sums.hsics(x, y, _find_frame(x).centre, _chunk_rows(x, x), request.unbiased)
            values = [cross, *_hsics(x, x[..., :1], [(0, 0)], request.unbiased), label_self] if is_cka else [cross]
    return (reference.normalised(*values) if is_cka else len(request.scales) * values[0]).to(result_dtype(x))


def _hsics(
    x: Tensor, y: Tensor, pairs: list[tuple[int, int]], unbiased: bool, used: Tensor | None = None
) -> list[Tensor]:
    """Return the HSIC of each pair of sides, where 0 is x and 1 is y."""
    n, is_used = x.new_full(x.shape[:-2], x.shape[-2], dtype=torch.float64), None
    if used is not None:
        used = used.clamp(4 if unbiased else 2, x.shape[-2])
        n, is_used = used.double(), torch.arange(x.shape[-2], device=x.device)[:, None] < used[..., None, None]
    frames = [_find_frame(x, used), _find_frame(y, used)]
    if unbiased:
        heavy, is_light = _set_apart([x, y], frames, is_used)
        sums = _sum_chunks(x, y, is_light, frames, pairs)
        values = [_unbiased(pair_sums, heavy[p], heavy[q], n) for pair_sums, (p, q) in zip(sums, pairs, strict=True)]
    else:
        values = [_biased(pair_sums, n) for pair_sums in _sum_chunks(x, y, is_used, frames, pairs)]
    squared_units = [frame.unit.double().square()[..., 0, 0] for frame in frames]
    return [value * squared_units[p] * squared_units[q] for value, (p, q) in zip(values, pairs, strict=True)]


def _find_frame(x: Tensor, used: Tensor | None = None) -> _Frame:
    places = torch.arange(0, x.shape[-2], x.shape[-2] // 256 + 1, device=x.device)[:, None]
    places = places.expand(*x.shape[:-2], -1, 1) if used is None else places * used[..., None, None] // x.shape[-2]
    sample = x.detach().take_along_dim(places, -2).to(result_dtype(x))
    few = sample[..., ::7, :]
    centre = few.sort(-2).values[..., few.shape[-2] // 2, None, :]
    largest = (sample - centre).abs().amax((-2, -1), keepdim=True)
    return _Frame(centre, torch.where(largest > 0, largest, 1).log2().round().clamp(-120, 120).exp2())


def _chunk_rows(x: Tensor, y: Tensor) -> int:
    entries = _CHUNK_ENTRIES["cpu" if x.device.type == "cpu" else "cuda"]
    return min(_MOST_CHUNK_ROWS, max(2048, entries // (x.shape[-1] + y.shape[-1])))


def _set_apart(sides: list[Tensor], frames: list[_Frame], is_used: Tensor | None) -> tuple[list[Tensor], Tensor]:
    """Return each side's heavy rows, (..., _HEAVY_ROWS, d) in float64, and a mask of the others, (..., n, 1)."""
    scores = []
    for rows, frame in zip(sides, frames, strict=True):
        chunks = rows.detach().split(_chunk_rows(*sides), -2)
        scores.append(torch.cat([frame.apply(chunk).abs_().amax(-1, keepdim=True) for chunk in chunks], -2))
    counts = torch.ones_like(scores[0]) if is_used is None else is_used.to(scores[0].dtype)
    scores = [score * counts for score in scores]
    # Half of the places go to each side, so that neither can crowd out the other's outliers.
    first = scores[0].topk(_HEAVY_ROWS // 2, -2).indices
    second = scores[1].scatter(-2, first, -torch.inf).topk(_HEAVY_ROWS // 2, -2).indices
    places = torch.cat([first, second], -2)
    heavy = [
        (_rows_at(rows, places).double() - frame.centre) / frame.unit * counts.take_along_dim(places, -2)
        for rows, frame in zip(sides, frames, strict=True)
    ]
    return heavy, counts.scatter(-2, places, 0.0)


def _rows_at(rows: Tensor, places: Tensor) -> Tensor:
    """Do as `take_along_dim` does, without the float32 copy of half input that its backward pass would make."""
    starts = torch.arange(0, rows.shape[:-1].numel(), rows.shape[-2], device=rows.device).view(*rows.shape[:-2], 1)
    return rows.flatten(0, -2)[places[..., 0] + starts]


def _sum_chunks(
    x: Tensor, y: Tensor, is_light: Tensor | None, frames: list[_Frame], pairs: list[tuple[int, int]]
) -> list[_Moments]:
    step = _chunk_rows(x, y)
    xs, ys = x.split(step, -2), y.split(step, -2)
    masks = [None] * len(xs) if is_light is None else is_light.split(step, -2)
    # Backward widens each chunk again, or the saved ones would add up to a float32 copy of half input.
    is_half = x.dtype in HALVES or y.dtype in HALVES
    recompute = is_half and len(xs) > 1 and torch.is_grad_enabled() and torch_state.is_plain_eager(x, y)
    totals: list[_Moments] = []
    for chunk in zip(xs, ys, masks, strict=True):
        if recompute:
            parts = checkpoint(_moments, *chunk, frames, pairs, use_reentrant=False, preserve_rng_state=False)
        else:
            parts = _moments(*chunk, frames, pairs)
        totals = [_Moments(*map(torch.add, *both)) for both in zip(totals, parts, strict=True)] if totals else parts
    return totals


def _moments(
    x: Tensor, y: Tensor, is_light: Tensor | None, frames: list[_Frame], pairs: list[tuple[int, int]]
) -> list[_Moments]:
    rows = [frames[0].apply(x), frames[1].apply(y)]
    if is_light is not None:
        rows = [row * is_light for row in rows]
    sums = [row.sum(-2, keepdim=True).double() for row in rows]
    norms = [] if is_light is None else [row.square().sum(-1, keepdim=True) for row in rows]
    found = []
    for p, q in pairs:
        for_unbiased = [x.new_zeros(())] * 5
        if norms:
            a, b = norms[p].double(), norms[q].double()
            weighted = [(norms[q].mT @ rows[p]).double(), (norms[p].mT @ rows[q]).double()]
            for_unbiased = [a.mT @ b, *weighted, a.sum(-2, keepdim=True), b.sum(-2, keepdim=True)]
        found.append(_Moments((rows[p].mT @ rows[q]).double(), sums[p], sums[q], *for_unbiased))
    return found


def _biased(sums: _Moments, n: Tensor) -> Tensor:
    return (sums.pq - sums.p.mT * sums.q / n[..., None, None]).square().sum((-2, -1)) / (n - 1) ** 2


def _unbiased(light: _Moments, heavy_p: Tensor, heavy_q: Tensor, n: Tensor) -> Tensor:
    """Return unbiased HSIC from sums of K = PPᵀ and L = QQᵀ, less their diagonals.

    They are Σ K∘L, the totals of K and L, and (K1)·(L1).
    """
    k, l = reference.without_diagonal(heavy_p @ heavy_p.mT), reference.without_diagonal(heavy_q @ heavy_q.mT)
    ab, dot = light.ab[..., 0, 0], reference.dot
    entries = dot(light.pq, light.pq) - ab + 2 * dot(heavy_p @ light.pq, heavy_q) + dot(k, l)
    all_p, all_q = light.p + heavy_p.sum(-2, keepdim=True), light.q + heavy_q.sum(-2, keepdim=True)
    # A light row's sum in K is p·all_p − a. A heavy row's is formed without its own square.
    k_rows, l_rows = heavy_p @ light.p.mT + k.sum(-1, keepdim=True), heavy_q @ light.q.mT + l.sum(-1, keepdim=True)
    k_total = dot(light.p, all_p) - light.a[..., 0, 0] + k_rows.sum((-2, -1))
    l_total = dot(light.q, all_q) - light.b[..., 0, 0] + l_rows.sum((-2, -1))
    rows = dot(all_p @ light.pq, all_q) - dot(light.bp, all_p) - dot(light.aq, all_q) + ab + dot(k_rows, l_rows)
    return (entries + k_total * l_total / ((n - 1) * (n - 2)) - 2 * rows / (n - 2)) / (n * (n - 3))
