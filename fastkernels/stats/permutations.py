"""CKA of two whole kernel matrices, under random orders of one's rows."""

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import Problem, Sigma, sigma_pair
from fastkernels._inputs.arrays import one_hot
from fastkernels._native import choice, engine
from fastkernels._native.engine import Listener
from fastkernels._native.paths import centred_kernel
from fastkernels.stats.resampling import Draws, label_gaps

MAX_ROWS = 10_000  # since both kernels are held whole
_ENTRIES_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 25}  # what stays in a processor's cache, and what fills a GPU
_ORDERS_AT_ONCE = 128  # for each thread, in one native call, between which Ctrl-C is heard


def permuted(problem: Problem, sigma: Sigma, count: int, key: int, listener: Listener) -> Draws:
    """Permute y's rows against x's, one scale at a time, each with the same orders."""
    x, y, _, request, _ = problem
    n, sigmas, alignments, sizes = len(x), sigma_pair(sigma), [], []
    orders = x.new_empty((1 + count, n), dtype=torch.int16)
    for number, some in enumerate(orders.split(_ORDERS_AT_ONCE)):
        some.copy_(reference.random_bits(n, len(some), key, number * _ORDERS_AT_ONCE, x.device).T.argsort(1))
    orders[0] = torch.arange(n, device=x.device)
    groups = orders.split(_ORDERS_AT_ONCE * torch.get_num_threads())
    for number, (scale, gap) in enumerate(zip(request.scales, label_gaps(request).tolist(), strict=True)):
        k, k_size = _unit_kernel(x, request.kernel, sigmas[0], scale)
        if y.is_floating_point():
            l, l_size = _unit_kernel(y, request.kernel, sigmas[1], scale)
        else:
            l, l_size = _unit_kernel(one_hot("y", y), "linear", None, 1.0)
            l_size *= gap
        parts = []
        for group in groups:
            parts.append(_sums(k, l, group))
            listener((number + len(parts) / len(groups)) / len(request.scales))
        alignments.append(torch.cat(parts))
        sizes.append(k_size * l_size)
    return Draws(torch.stack(alignments), torch.tensor(sizes, dtype=torch.float64, device="cpu"))


def _unit_kernel(rows: Tensor, kernel: str, sigma: float | None, scale: float) -> tuple[Tensor, float]:
    """The U-centred kernel over its norm, and that norm. Centring commutes with an order."""
    matrix, unit = centred_kernel(rows.double(), kernel, sigma, scale, True)
    norm = float(matrix.norm()) if unit else 0.0
    matrix *= 1 / norm if norm else 0
    return matrix.float() if matrix.is_cpu else matrix, norm * float(
        unit
    )  # float32 halves a processor's memory traffic


def _sums(k: Tensor, l: Tensor, orders: Tensor) -> Tensor:
    """Σ K_ij L_πi,πj for each order π, in float64 on the CPU."""
    if k.is_cpu and choice.is_native(k.device):
        return 2 * engine.permuted_sums(k, l, orders)
    n, at_once, found = len(k), _ENTRIES_AT_ONCE["cpu" if k.is_cpu else "cuda"], []
    for some in orders.long().split(max(1, at_once // (n * n))):
        sums, rows_at_once = k.new_zeros(len(some), dtype=torch.float64), max(1, at_once // n)
        for start in range(0, n, rows_at_once):
            rows = l.index_select(0, some[:, start : start + rows_at_once].flatten()).view(len(some), -1, n)
            sums += (
                rows.gather(2, some[:, None, :].expand_as(rows)).flatten(1) @ k[start : start + rows_at_once].flatten()
            )
        found.append(sums)
    return torch.cat(found).cpu()
