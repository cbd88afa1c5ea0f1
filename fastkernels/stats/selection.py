"""Choosing a table's columns by HSIC Lasso (Yamada et al. 2014).

Non-negative weights fit y's normalised centred kernel by the columns'. All that this needs is CKA: of each column with
y, and with each column that has been chosen.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs import columns
from fastkernels._inputs.arguments import as_rows, paired_inputs, whole_number
from fastkernels._inputs.arrays import feature_blocks, paired_tensors
from fastkernels._inputs.columns import Data, is_array
from fastkernels._inputs.samples import require_finite
from fastkernels._native.engine import Listener
from fastkernels._progress import bar
from fastkernels.functional import cka

_ROUNDING = 1e-5  # of a CKA


class FeatureSelection(NamedTuple):
    """What `select_features` found.

    Attributes:
        columns: The chosen ones, in order of choice: a frame's names, and otherwise their places.
        scores: Every column's own CKA with y, in the table's order.
        weights: Each chosen column's weight in the fit.

    Examples:
        >>> import torch, fastkernels as fk
        >>> fk.select_features(torch.randn(30, 5), torch.arange(30) % 2, k=2).scores.shape
        torch.Size([5])
    """

    columns: list[Any]
    scores: Tensor
    weights: Tensor


def select_features(
    x: Data, y: Data, k: int | None = None, *, kernel: str = "rbf", standardize: bool = True, progress: bool = True
) -> FeatureSelection:
    """Rank a table's columns by their dependence with y, and choose those that add most to each other.

    Each column is judged alone, so a dependence that only shows in two columns together is missed.

    Args:
        x: (n, columns), as a tensor, an array or a frame, whose columns may be classes.
        y: The same rows of a measurement, or (n,) class labels.
        k: How many to choose. By default 10, or as many as there are. Fewer come back if no other adds anything, as a
            copy of a chosen column doesn't.
        kernel: Its name, as in `cka`. Each column has its own median bandwidth.
        standardize: Scale each of a data frame's columns to unit variance.
        progress: Show a bar in a long run, where standard error is a terminal or a notebook.

    Returns:
        A `FeatureSelection`.

    Examples:
        >>> import torch, fastkernels as fk
        >>> x = torch.randn(300, 20)
        >>> sorted(fk.select_features(x, x[:, 3].square() + x[:, 7], k=2).columns)
        [3, 7]
    """
    rows, y = paired_inputs(*paired_tensors([x], [y], [False, standardize]))
    if rows.ndim != 2:
        raise ValueError(f"x: expected (n, columns), but got {tuple(rows.shape)}")
    require_finite(x=rows, y=y)
    names, blocks = _blocks(x, rows, standardize)
    count = min(10, len(blocks)) if k is None else whole_number("k", k, 1)
    if count > len(blocks):
        raise ValueError(f"k: expected at most the {len(blocks)} columns, but got {count}")
    places_by_width = defaultdict(list)
    for place, block in enumerate(blocks):
        places_by_width[block.shape[1]].append(place)
    batches = [(places, torch.stack([blocks[place] for place in places])) for places in places_by_width.values()]

    def alignments(other: Tensor) -> Tensor:
        found = torch.zeros(len(blocks), dtype=torch.float64, device="cpu")
        for places, batch in batches:
            found[places] = cka(batch, other.detach().expand(len(batch), *other.shape), kernel=kernel).cpu().double()
        return found

    with bar("choosing", progress) as listener:
        scores = alignments(y)
        weights = _least_angle_path(scores, lambda place: alignments(blocks[place]), count, listener)
    return FeatureSelection(
        [names[place] for place in weights], scores.float(), torch.tensor(list(weights.values()), device="cpu")
    )


def _blocks(x: Data, rows: Tensor, standardize: bool) -> tuple[list[Any], list[Tensor]]:
    """Return each column's name, and its (n, 1) numbers or one-hot rows."""
    table = columns.read("x", x) if is_array(x) else None
    if table and (table.is_frame or any(column.is_classes for column in table.columns)):
        blocks = [as_rows("x", block).to(rows.device) for block in feature_blocks(table, standardize)]
        return [0 if column.name is None else column.name for column in table.columns], blocks
    return list(range(rows.shape[1])), list(rows.detach().split(1, 1))


def _least_angle_path(
    scores: Tensor, alignments_with: Callable[[int], Tensor], count: int, listener: Listener
) -> dict[int, float]:
    """The chosen columns' weights, in order of choice, by non-negative least angle regression (Efron et al. 2004).

    The chosen columns are equally aligned with what is left of y's kernel. Their weights grow until another column is
    as aligned, which then joins them, or until one of them has fallen to zero, which then leaves.
    """
    left, weights, known = scores.clone(), dict[int, float](), dict[int, Tensor]()
    joining: int | None = int(left.argmax())
    while (level := float(left.max())) > _ROUNDING:
        if joining is not None:
            if len(weights) == count:
                break
            weights[joining] = 0.0
            known[joining] = known[joining] if joining in known else alignments_with(joining)
            listener(len(weights) / count)
        chosen = list(weights)
        gram = torch.stack([known[place] for place in chosen], 1)
        direction = torch.linalg.solve(gram[chosen], gram.new_ones(len(chosen)))
        fall = gram @ direction  # of each column's alignment, where the chosen ones' is 1
        # A column that falls as fast as the chosen ones is a mixture of them, such as a copy, and never catches up.
        to_join = ((level - left).clamp_min(0) / (1 - fall)).where(fall < 1 - 10 * _ROUNDING, torch.inf)
        to_leave = (-gram.new_tensor(list(weights.values())) / direction).where(direction < 0, torch.inf)
        step = min(level, float(to_join.min()), float(to_leave.min()))
        left -= step * fall
        weights = {place: weights[place] + step * rate for place, rate in zip(chosen, direction.tolist(), strict=True)}
        joining = int(to_join.argmin())
        if step == float(to_leave.min()):
            del weights[chosen[int(to_leave.argmin())]]
            joining = None
        elif step == level:
            break
    return weights
