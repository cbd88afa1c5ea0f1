"""`logistic`: unpenalised logistic regression."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from url_models.methods.base import Method
from url_models.methods.heads.scikit import arrays_of, quietly_fit, votes
from url_models.methods.task import ENTRIES_AT_ONCE, Scorer, Task


@dataclass
class Hyperplanes(Scorer, kind="hyperplanes"):
    """A hyperplane for each class or, in an svm of format 1, one for each pair of classes, which then vote."""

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
            scores.append(votes(table))
        return torch.cat(scores).to(query.dtype)


class Logistic(Method):
    name = "logistic"
    steps: int = 1000

    def fit(self, task: Task) -> Hyperplanes:
        from sklearn.linear_model import LogisticRegression

        # scikit-learn 1.10 replaces C with alpha = 1 / C.
        no_penalty = {"alpha": 0} if hasattr(LogisticRegression(), "alpha") else {"C": np.inf}
        model = quietly_fit(LogisticRegression(**no_penalty, max_iter=self.steps), *arrays_of(task))
        normals, offsets = (torch.tensor(array, device=task.labels.device) for array in (model.coef_, model.intercept_))
        if task.classes == 2:  # one hyperplane, for the second class
            normals, offsets = (torch.cat([0 * values, values]) for values in (normals, offsets))
        return Hyperplanes(normals, offsets)
