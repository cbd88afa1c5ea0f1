"""How often a random order of one kernel's rows matches another kernel as well as the observed order does."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastkernels import backend
from fastkernels._native import engine

_ENTRIES_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 25}  # what stays in a processor's cache, and what fills a card
_ORDERS_PER_THREAD = 64  # in one native call, between which Ctrl-C is heard
# Relative to ‖K‖‖L‖. Orders that tie with the observed one, as discrete data gives, count whichever way they round.
_TIE, _FLOAT32_ERROR = 1e-12, 1e-6


def count_reaching(k: Tensor, l: Tensor, permutations: int, generator: torch.Generator | None) -> int:
    """How many random orders π have Σ K_ij L_πi,πj at or above Σ K_ij L_ij.

    K and L are float64 and U-centred, which commutes with π and leaves their diagonals zero.
    """
    n, size = len(k), k.norm() * l.norm()
    threshold = k.flatten() @ l.flatten() - _TIE * size
    if k.device.type != "cpu" or not backend.is_native(k.device) or size == 0:
        at_once = max(1, _entries_at_once(k) // (n * n))
        groups = _orders(n, permutations, at_once, generator)
        return int(sum((_exact_sums(k, l, orders.to(k.device)) >= threshold).sum() for orders in groups))
    # Float32 halves the memory traffic. The few orders that it leaves in doubt are summed again.
    unit_k, unit_l = ((each / each.norm()).float().contiguous() for each in (k, l))
    reached = 0
    for orders in _orders(n, permutations, _ORDERS_PER_THREAD * torch.get_num_threads(), generator):
        margins = 2 * engine.permuted_sums(unit_k, unit_l, orders) - threshold / size
        reached += int((margins > _FLOAT32_ERROR).sum())
        for doubtful in orders[margins.abs() <= _FLOAT32_ERROR].split(max(1, _entries_at_once(k) // (n * n))):
            reached += int((_exact_sums(k, l, doubtful) >= threshold).sum()) if len(doubtful) else 0
    return reached


def _entries_at_once(like: Tensor) -> int:
    return _ENTRIES_AT_ONCE["cpu" if like.device.type == "cpu" else "cuda"]


def _orders(n: int, count: int, at_once: int, generator: torch.Generator | None) -> Iterator[Tensor]:
    """On the CPU, so that a seed gives the same ones for every device."""
    for done in range(0, count, at_once):
        keys = torch.rand(min(at_once, count - done), n, generator=generator, dtype=torch.float64, device="cpu")
        yield keys.argsort(1)


def _exact_sums(k: Tensor, l: Tensor, orders: Tensor) -> Tensor:
    count, n = orders.shape
    sums, rows_at_once = k.new_zeros(count), max(1, _entries_at_once(k) // n)
    for start in range(0, n, rows_at_once):
        rows = l.index_select(0, orders[:, start : start + rows_at_once].flatten()).view(count, -1, n)
        permuted = rows.gather(2, orders[:, None, :].expand_as(rows))
        sums += permuted.flatten(1) @ k[start : start + rows_at_once].flatten()
    return sums
