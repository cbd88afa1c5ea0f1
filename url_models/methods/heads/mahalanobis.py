"""`mahalanobis`: Simple CNAPS's class covariances, on a backbone's own features."""

from dataclasses import dataclass

import torch
from torch import Tensor

from url_models.methods.base import Method
from url_models.methods.task import Scorer, Task


@dataclass
class Gaussians(Scorer, kind="gaussians"):
    """A Gaussian for each class.

    In the eigenbasis of Σ_task, a class's Q⁻¹ is diag(precisions) − correctionsᵀ corrections (Woodbury).
    """

    basis: Tensor  # (d, k), with k = min(n, d)
    means: Tensor  # (classes, k)
    precisions: Tensor  # (classes, k)
    corrections: Tensor  # (n, k), class by class
    counts: list[int]
    centre: Tensor | None = None  # (d,), where k < d. Outside the basis, every class has this mean, and Q is I

    def __call__(self, query: Tensor) -> Tensor:
        rotated, columns = query.double() @ self.basis, []
        for mean, precision, rows in zip(self.means, self.precisions, self.corrections.split(self.counts), strict=True):
            offsets = rotated - mean
            columns.append((offsets @ rows.T).square().sum(1) - offsets.square() @ precision)
        logits = torch.stack(columns, 1)
        if self.centre is not None:
            offsets = query.double() - self.centre
            logits = logits - (offsets - offsets @ self.basis @ self.basis.T).square().sum(1, keepdim=True)
        return logits.to(query.dtype)


class Mahalanobis(Method):
    name = "mahalanobis"

    def fit(self, task: Task) -> Gaussians:
        """Simple CNAPS (Bateni et al. 2020): Q = λΣ_class + (1 − λ)Σ_task + I, with λ = n_c / (n_c + 1)."""
        x = task.features.double()
        centre = x.mean(0) if len(x) < x.shape[1] else None
        if centre is None:
            variances, basis = torch.linalg.eigh(torch.atleast_2d(x.T.cov()))
        else:  # the rows span few of the d directions, so no d×d matrix is needed
            span, coordinates = torch.linalg.qr((x - centre).T)
            variances, rotation = torch.linalg.eigh(coordinates @ coordinates.T / (len(x) - 1))
            basis = span @ rotation
        counts = task.labels.bincount().tolist()
        means, precisions, corrections = [], [], []
        for rows in (x @ basis)[task.labels.argsort(stable=True)].split(counts):
            share = len(rows) / (len(rows) + 1)
            means.append(rows.mean(0))
            precisions.append(1 / ((1 - share) * variances.clamp_min(0) + 1))
            factor = (rows - means[-1]) * (share / max(1, len(rows) - 1)) ** 0.5
            inner = (factor * precisions[-1]) @ factor.T + torch.eye(len(rows)).to(x)
            corrections.append(
                torch.linalg.solve_triangular(torch.linalg.cholesky(inner), factor * precisions[-1], upper=False)
            )
        return Gaussians(basis, torch.stack(means), torch.stack(precisions), torch.cat(corrections), counts, centre)
