"""A few columns of features whose products stand for an RBF kernel (Williams and Seeger 2001)."""

import math

import torch
from torch import Tensor

ROWS_AT_ONCE = 512
_MOST_KNOTS = 256  # along one column


def rbf(rows: Tensor, others: Tensor) -> Tensor:
    """Return the kernel of unit bandwidth."""
    return torch.addmm(rows.square().sum(1, keepdim=True) + others.square().sum(1), rows, others.T, beta=-0.5).exp_()


def _features(rows: Tensor, knots: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(rbf(knots, knots))
    kept = values > 1e-8 * values[-1]
    whitening, features = vectors[:, kept] / values[kept].sqrt(), rows.new_empty(len(rows), int(kept.sum()))
    for some, out in zip(rows.split(ROWS_AT_ONCE), features.split(ROWS_AT_ONCE), strict=True):
        torch.mm(rbf(some, knots), whitening, out=out)
    return features


def curves(column: Tensor, bandwidth: float) -> Tensor:
    """Return features for the smooth functions of one column."""
    least, most = map(float, column.aminmax())
    knots = torch.linspace(least, most, min(_MOST_KNOTS, 3 + int((most - least) / bandwidth)), dtype=column.dtype)
    return _features(column[:, None] / bandwidth, knots[:, None] / bandwidth)


def surfaces(points: Tensor, bandwidths: list[float], most: int) -> list[Tensor]:
    """Return up to `most` features for each bandwidth, which is in units of the points' spread."""
    points = with_unit_spread(points)
    knots = points[spread_out(points, most)]
    return [_features(points / bandwidth, knots / bandwidth) for bandwidth in bandwidths]


def spread_out(points: Tensor, most: int) -> Tensor:
    """Return the places of up to `most` distinct rows, each the farthest from those before it."""
    norms = points.square().sum(1)
    places, distances, rounding = [int(norms.argmin())], torch.full_like(norms, math.inf), 1e-12 * float(norms.max())
    while len(places) < most:
        latest = places[-1]
        distances = distances.minimum(torch.addmv(norms, points, points[latest], alpha=-2).add_(norms[latest]))
        largest, farthest = distances.max(0)
        if float(largest) <= rounding:
            break
        places.append(int(farthest))
    return torch.tensor(places)


def principal_components(columns: Tensor, most: int, least_share: float = 1e-9) -> Tensor:
    """Return up to `most` leading components, without those under `least_share` of the first one's variance."""
    vectors, values, _ = torch.linalg.svd(columns - columns.mean(0), full_matrices=False)
    count = min(most, int((values.square() >= least_share * values[0].square()).sum()))
    return vectors[:, :count] * values[:count]


def with_unit_spread(points: Tensor) -> Tensor:
    """Scale the rows to a total variance of one."""
    return points / points.var(0).sum().sqrt().clamp_min(1e-300)
