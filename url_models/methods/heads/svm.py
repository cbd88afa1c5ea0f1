"""`svm`: a linear SVM on standardised features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.methods.base import Method
from url_models.methods.heads.scikit import arrays_of, quietly_fit, votes
from url_models.methods.task import Scorer, Task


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
            scores.append(votes(own.T @ weights - against.T + offsets))
        return torch.stack(scores, 1).to(query.dtype)


class Svm(Method):
    name = "svm"

    def fit(self, task: Task) -> SupportVectors:
        from sklearn.preprocessing import StandardScaler
        from sklearn.svm import SVC

        x, labels = arrays_of(task)
        scaler = StandardScaler().fit(x)
        model = quietly_fit(SVC(kernel="linear", C=1), scaler.transform(x), labels)
        sign = -1 if task.classes == 2 else 1  # with two classes, a positive margin means the second
        # Row r of dual_coef_ is against class r, or r + 1 from a vector's own class on.
        # It is signed for the earlier of the two.
        owner, other = labels[model.support_, None], np.arange(task.classes)
        rows = np.minimum(other - (other > owner), task.classes - 2)
        weights = sign * np.sign(other - owner) * np.take_along_axis(model.dual_coef_.T, rows, 1)
        offsets = np.zeros((task.classes, task.classes))
        offsets[np.triu_indices(task.classes, 1)] = sign * model.intercept_
        arrays = scaler.mean_, model.support_vectors_ / scaler.scale_, weights, offsets - offsets.T
        tensors: list[Any] = [torch.as_tensor(array, device=task.labels.device) for array in arrays]
        return SupportVectors(*tensors, counts=model.n_support_.tolist())  # type: ignore[misc]
