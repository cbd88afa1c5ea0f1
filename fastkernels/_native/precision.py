"""The problems whose digits float32 would lose, and their rows in a form that keeps them.

The polynomial kernel's rows can't be centred, so it loses its digits to their mean. The energy kernel, and a very wide
RBF or IMQ, lose theirs to a far row: its entries dwarf the others, and centring cancels nearly all of each.
"""

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import WITH_BANDWIDTH, Problem, Request
from fastkernels._native import torch_state

_WIDEST_SAFE_SCALE = 16
# float32's error is about 1e-6 · (how far a row is beyond the others, over their radius)² · width / rows.
_MOST_SQUARED_EXCESS = 10
_FARTHEST = 3e4  # times the next row's distance, where float64's rounding and the error of moving a row are both small


def in_precision_needed(problem: Problem) -> Problem:
    """Return the problem itself, or an equivalent one in float64."""
    x, y, factors, request, keep = problem
    if not needs_float64(request, [x, y]):
        return problem
    x, y = (in_float64(rows, request, keep) for rows in (x, y))
    return Problem(x, y, None if factors is None else reference.widened(factors), request, keep)


def may_need_float64(request: Request) -> bool:
    is_very_wide = request.kernel in WITH_BANDWIDTH and max(request.scales) > _WIDEST_SAFE_SCALE
    return is_very_wide or request.kernel in ("energy", "polynomial")


def needs_float64(request: Request, inputs: list[Tensor]) -> bool:
    """This may read the device. In compiled or captured code, which can't, a far row is assumed."""
    if not may_need_float64(request):
        return False
    if request.kernel == "polynomial" or not torch_state.is_plain_eager(*inputs) or torch_state.is_captured(inputs[0]):
        return True
    return any(_has_far_row(rows.detach()) for rows in inputs if rows.is_floating_point() and rows.numel())


def _has_far_row(rows: Tensor) -> bool:
    n, width = rows.shape[-2:]
    centre = rows[..., :: max(1, n // 5), :].nanmedian(-2, keepdim=True).values
    radii = torch.linalg.vector_norm(rows - centre, dim=-1, dtype=torch.promote_types(rows.dtype, torch.float32))
    if not radii.isfinite().all():  # A norm that overflows is far, and a row with NaN or infinity is not.
        radii = radii.where(rows.isfinite().all(-1) & centre.isfinite().all(-1), 0)
    # The rows at the centre, which most of a flag's are, say nothing of the others' radius.
    excess = radii.amax(-1) / radii.where(radii > 0, torch.nan).nanmedian(-1).values.nan_to_num(1) - 1
    return not bool((excess.clamp_min(0).square() * max(width / n, 0.01) < _MOST_SQUARED_EXCESS).all())


def in_float64(rows: Tensor, request: Request, keep: Tensor | None = None) -> Tensor:
    """Widen (..., n, d) rows. For the unbiased energy kernel, one that is too far even for float64 is also drawn in.

    Moving such a row along its direction adds the same to each of its distances, and U-centring removes that.
    """
    rows = reference.widened(rows)
    if request.kernel != "energy" or not (request.unbiased and rows.is_floating_point() and rows.shape[-2] > 2):
        return rows
    fixed = rows.detach()
    is_kept = fixed.new_ones((), dtype=torch.bool) if keep is None else keep
    # If only one row is far, the second shortest is not.
    second_shortest = fixed.norm(dim=-1).where(is_kept, torch.inf).topk(2, largest=False).indices[..., 1:, None]
    centre = fixed.take_along_dim(second_shortest, -2)
    radii = (fixed - centre).norm(dim=-1).where(is_kept, 0)
    factors = (_FARTHEST * radii.topk(2).values[..., 1:] / radii)[..., None]
    is_moved = (factors > 0) & (factors < 1)
    return torch.where(is_moved, centre + factors.where(is_moved, 1) * (rows - centre), rows)
