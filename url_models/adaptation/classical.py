"""The baselines of URL's head comparison: mahalanobis, logistic, svm and knn."""

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.adaptation.task import ENTRIES_AT_ONCE, Scorer, Task, cosine_logits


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


def mahalanobis(task: Task) -> Gaussians:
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


@dataclass
class Hyperplanes(Scorer, kind="hyperplanes"):
    """One for each class or, in an svm of format 1, one for each pair of classes, which then vote."""

    normals: Tensor
    offsets: Tensor
    voters: int = 0  # the number of classes, where pairs vote

    def __call__(self, query: Tensor) -> Tensor:
        if not self.voters:
            return (query.double() @ self.normals.T + self.offsets).to(query.dtype)
        first, second = torch.triu_indices(self.voters, self.voters, 1, device=query.device)
        scores = []
        for rows in query.split(max(1, ENTRIES_AT_ONCE // self.voters**2)):
            margins = rows.double() @ self.normals.T + self.offsets
            table = margins.new_zeros(len(rows), self.voters, self.voters)
            table[:, first, second], table[:, second, first] = margins, -margins
            scores.append(_votes(table))
        return torch.cat(scores).to(query.dtype)


def _votes(margins: Tensor) -> Tensor:
    """A class's wins over the others, in the last dimension. Its total margin breaks ties, as in scikit-learn."""
    total = margins.sum(-1)
    return (margins > 0).sum(-1) + total / (3 * (total.abs() + 1))


@dataclass
class SupportVectors(Scorer, kind="support vectors"):
    """Each pair of classes votes. Their hyperplanes stay sums of support vectors, as there are classes² of them."""

    centre: Tensor  # (d,)
    vectors: Tensor  # (m, d), class by class, such that the kernel is (query − centre) · vector
    weights: Tensor  # (m, classes): a vector's weight for its own class, against each other one
    offsets: Tensor  # (classes, classes), antisymmetric
    counts: list[int]

    def __call__(self, query: Tensor) -> Tensor:
        kernel, scores = self.vectors @ (query.double() - self.centre).T, []
        counts = torch.tensor(self.counts, device=query.device)
        by_class = zip(kernel.split(self.counts), self.weights.split(self.counts), self.offsets, strict=True)
        for number, (own, weights, offsets) in enumerate(by_class):
            against = torch.segment_reduce(kernel * self.weights[:, number, None], "sum", lengths=counts, unsafe=True)
            scores.append(_votes(own.T @ weights - against.T + offsets))
        return torch.stack(scores, 1).to(query.dtype)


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


def svm(task: Task) -> SupportVectors:
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    x, labels = _arrays(task)
    scaler = StandardScaler().fit(x)
    model = _quietly_fit(SVC(kernel="linear", C=1), scaler.transform(x), labels)
    sign = -1 if task.classes == 2 else 1  # with two classes, a positive margin means the second
    # Row r of dual_coef_ is against class r, or r + 1 from a vector's own class on, and is signed for the earlier one.
    owner, other = labels[model.support_, None], np.arange(task.classes)
    rows = np.minimum(other - (other > owner), task.classes - 2)
    weights = sign * np.sign(other - owner) * np.take_along_axis(model.dual_coef_.T, rows, 1)
    offsets = np.zeros((task.classes, task.classes))
    offsets[np.triu_indices(task.classes, 1)] = sign * model.intercept_
    arrays = scaler.mean_, model.support_vectors_ / scaler.scale_, weights, offsets - offsets.T
    tensors: list[Any] = [torch.as_tensor(each, device=task.labels.device) for each in arrays]
    return SupportVectors(*tensors, counts=model.n_support_.tolist())  # type: ignore[misc]
