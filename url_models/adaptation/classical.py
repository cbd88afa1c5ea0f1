"""The baselines of URL's head comparison: mahalanobis, logistic, svm and knn."""

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.adaptation.task import Scorer, Task, cosine_logits


@dataclass
class Neighbours(Scorer, kind="neighbours"):
    support: Tensor
    labels: Tensor
    classes: int

    def __call__(self, query: Tensor) -> Tensor:
        similarity = cosine_logits(query, self.support)
        nearest = similarity.new_empty(len(query), self.classes)
        return nearest.scatter_reduce(1, self.labels.expand_as(similarity), similarity, "amax", include_self=False)


def knn(task: Task) -> Neighbours:
    return Neighbours(task.features.clone(), task.labels, task.classes)


@dataclass
class Gaussians(Scorer, kind="gaussians"):
    """In the eigenbasis of Σ_task, a class's Q⁻¹ is diag(precisions) − correctionsᵀ corrections (Woodbury)."""

    basis: Tensor  # (d, d)
    means: Tensor  # (classes, d)
    precisions: Tensor  # (classes, d)
    corrections: Tensor  # (n, d), class by class
    counts: list[int]

    def __call__(self, query: Tensor) -> Tensor:
        rotated, columns = query.double() @ self.basis, []
        for mean, precision, rows in zip(self.means, self.precisions, self.corrections.split(self.counts), strict=True):
            offsets = rotated - mean
            columns.append((offsets @ rows.T).square().sum(1) - offsets.square() @ precision)
        return torch.stack(columns, 1).to(query.dtype)


def mahalanobis(task: Task) -> Gaussians:
    """Simple CNAPS (Bateni et al. 2020): Q = λΣ_class + (1 − λ)Σ_task + I, with λ = n_c / (n_c + 1)."""
    x = task.features.double()
    variances, basis = torch.linalg.eigh(torch.atleast_2d(x.T.cov()))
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
    return Gaussians(basis, torch.stack(means), torch.stack(precisions), torch.cat(corrections), counts)


@dataclass
class Hyperplanes(Scorer, kind="hyperplanes"):
    """One for each class, or one for each pair of classes, which then vote."""

    normals: Tensor
    offsets: Tensor
    voters: int = 0  # the number of classes, where pairs vote

    def __call__(self, query: Tensor) -> Tensor:
        margins = query.double() @ self.normals.T + self.offsets
        if not self.voters:
            return margins.to(query.dtype)
        first, second = torch.triu_indices(self.voters, self.voters, 1, device=query.device)
        table = margins.new_zeros(len(query), self.voters, self.voters)
        table[:, first, second], table[:, second, first] = margins, -margins
        total = table.sum(2)  # squashed to under half a vote, it breaks ties as scikit-learn's scores do
        return ((table > 0).sum(2) + total / (3 * (total.abs() + 1))).to(query.dtype)


def _arrays(task: Task) -> tuple[np.ndarray, np.ndarray]:
    return task.features.double().numpy(force=True), task.labels.numpy(force=True)


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _quietly_fit(model: Any, x: np.ndarray, labels: np.ndarray) -> Any:
    # On problems this small, NumPy's and SciPy's threads only fight for the cores.
    with warnings.catch_warnings(), _thread_pools().limit(limits=1):
        warnings.simplefilter("ignore", UserWarning)  # few examples of many classes are taken for a regression
        return model.fit(x, labels)


def logistic(task: Task, *, steps: int = 1000) -> Hyperplanes:
    from sklearn.linear_model import LogisticRegression

    # scikit-learn 1.10 replaces C with alpha = 1 / C.
    no_penalty = {"alpha": 0} if hasattr(LogisticRegression(), "alpha") else {"C": np.inf}
    model = _quietly_fit(LogisticRegression(**no_penalty, max_iter=steps), *_arrays(task))
    normals, offsets = (torch.tensor(each, device=task.labels.device) for each in (model.coef_, model.intercept_))
    if task.classes == 2:  # one hyperplane, for the second class
        normals, offsets = (torch.cat([0 * each, each]) for each in (normals, offsets))
    return Hyperplanes(normals, offsets)


def svm(task: Task) -> Hyperplanes:
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    x, labels = _arrays(task)
    scaler = StandardScaler().fit(x)
    model = _quietly_fit(SVC(kernel="linear", C=1), scaler.transform(x), labels)
    sign = -1 if task.classes == 2 else 1  # with two classes, a positive margin means the second
    normals = sign * model.coef_ / scaler.scale_
    offsets = sign * model.intercept_ - normals @ scaler.mean_
    return Hyperplanes(
        task.features.double().new_tensor(normals), task.features.double().new_tensor(offsets), task.classes
    )
