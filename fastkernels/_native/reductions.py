"""The tile pipeline's reductions that have no gradient, on one problem of finite rows. Memory is linear in the rows."""

import math

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import Request, result_dtype
from fastkernels._native import choice, engine
from fastkernels._native.engine import Listener

_LEAST_BAND = 64  # rows, of which each band writes its own part of a form


def quadratic_forms(
    x: Tensor, y: Tensor | None, vectors: Tensor, request: Request, listener: Listener | None = None
) -> tuple[Tensor, Tensor]:
    """vᵀMv, (scales, count), for each column v of `vectors`, whose entries bfloat16 holds exactly.

    M is x's U-centred kernel over its norm, times the same of y's, entry by entry, if there is a y. The second result
    is the product of those norms, (scales,), in units in which a norm's square is the kernel's HSIC with itself.
    """
    if not choice.is_native(x.device):
        return reference.quadratic_forms(x, y, vectors, request)
    vectors = vectors.to(torch.float64 if x.dtype == torch.float64 else torch.bfloat16)
    parts = x.new_zeros(math.ceil(len(x) / _LEAST_BAND), len(request.scales), vectors.shape[1], dtype=result_dtype(x))
    sizes = _multiply(x, y, vectors, parts, request._replace(statistic="forms", unbiased=True), listener)
    return parts.sum(0, dtype=torch.float64), sizes


def kernel_products(
    x: Tensor, vectors: Tensor, request: Request, listener: Listener | None = None
) -> tuple[Tensor, Tensor]:
    """KV, in the precision of x, for a kernel of distances less some constant and without its diagonal. Then the value
    that the diagonal would have."""
    if not choice.is_native(x.device):
        return reference.kernel_products(x, vectors, request)
    products = x.new_zeros(vectors.shape, dtype=result_dtype(x))
    return products, _multiply(
        x, None, vectors.to(products), products, request._replace(statistic="products"), listener
    )[0]


def _multiply(
    x: Tensor, y: Tensor | None, vectors: Tensor, out: Tensor, request: Request, listener: Listener | None
) -> Tensor:
    sizes = out.new_full([len(request.scales)], math.nan, dtype=torch.float64)
    is_rows = y is not None and y.is_floating_point()
    engine.run(
        "multiply_vectors",
        x.device,
        listener,
        plan=engine.Plan.of(request, x.shape[:-1]),
        x=[engine.Layer(x)],
        y=[engine.Layer(y)] if y is not None and is_rows else [],
        labels=None if is_rows else y,
        vectors=engine.Layer(vectors, out),
        sizes=sizes,
        result=out.new_empty(()),
    )
    return sizes


def resamples(like: Tensor, count: int, chosen: int | None, seed: int, first: int) -> Tensor:
    """Draw (n, count) bfloat16 columns for the rows of `like`: so many ones among zeros or, without `chosen`, signs.

    They are those from number `first` on in the seed's sequence, which is the same on every device.
    """
    if not choice.is_native(like.device):
        return reference.resamples(len(like), count, chosen, seed, first).to(like.device)
    out, chosen = like.new_empty((len(like), count), dtype=torch.bfloat16), -1 if chosen is None else chosen
    engine.run("draw_resamples", like.device, out=out, n=len(like), count=count, chosen=chosen, seed=seed, first=first)
    return out


def neighbours(x: Tensor, count: int, split: int = 0, listener: Listener | None = None) -> tuple[Tensor, Tensor]:
    """Find each row's nearest others, (n, count), among the rows on its own side of `split`.

    A row's radius is its distance to the last of them. The second result, (n, 2), counts the other side's rows that are
    strictly within this row's radius or are copies of this row, and those of which the reverse holds.
    """
    if not choice.is_native(x.device):
        return reference.neighbours(x, count, split)
    rows, inside = x.new_zeros(len(x), count, dtype=torch.int64), x.new_zeros(len(x), 2, dtype=torch.int64)
    distances = x.new_full(rows.shape, math.inf, dtype=result_dtype(x))
    request = Request("neighbours", "energy", False, [1.0], [1.0, 1.0], 0.0, None, False)  # distances, and no median
    plan = engine.Plan.of(request, x.shape[:-1])
    engine.run(
        "neighbours",
        x.device,
        listener,
        plan=plan,
        x=[engine.Layer(x)],
        count=count,
        split=split,
        distances=distances,
        rows=rows,
        inside=inside,
    )
    return rows, inside
