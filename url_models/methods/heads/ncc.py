"""`ncc`: the nearest centroid by cosine."""

from url_models.methods.base import Method
from url_models.methods.scorers import Centroids
from url_models.methods.task import Task


class Ncc(Method):
    name = "ncc"

    def fit(self, task: Task) -> Centroids:
        return Centroids(task.means())
