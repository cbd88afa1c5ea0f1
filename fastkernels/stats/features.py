"""A few columns of features whose products stand for an RBF kernel (Williams and Seeger 2001)."""

import math

import torch
from torch import Tensor

_MOST_KNOTS = 256  # along one column


def rbf(rows: Tensor, others: Tensor) -> Tensor:
    """Return the kernel of unit bandwidth."""
    return torch.addmm(rows.square().sum(1, keepdim=True) + others.square().sum(1), rows, others.T, beta=-0.5).exp_()


def _features(rows: Tensor, knots: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(rbf(knots, knots))
    kept = values > 1e-8 * values[-1]
    return rbf(rows, knots) @ (vectors[:, kept] / values[kept].sqrt())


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
    import numpy as np  # whose small operations are several times as quick as torch's

    rows = points.numpy()
    norms = np.square(rows).sum(1)
    places, distances, rounding = [int(norms.argmin())], np.full(len(rows), math.inf), 1e-12 * norms.max()
    while len(places) < most:
        np.minimum(distances, norms + norms[places[-1]] - 2 * np.einsum("ij,j", rows, rows[places[-1]]), out=distances)
        if distances[farthest := int(distances.argmax())] <= rounding:
            break
        places.append(farthest)
    return torch.tensor(places)


def principal_components(columns: Tensor, most: int, least_share: float = 1e-9) -> Tensor:
    """Return up to `most` leading components, without those under `least_share` of the first one's variance."""
    vectors, values, _ = torch.linalg.svd(columns - columns.mean(0), full_matrices=False)
    count = min(most, int((values.square() >= least_share * values[0].square()).sum()))
    return vectors[:, :count] * values[:count]


def with_unit_spread(points: Tensor) -> Tensor:
    """Scale the rows to a total variance of one."""
    return points / points.var(0).sum().sqrt().clamp_min(1e-300)
