"""`ncc`: the nearest centroid by cosine."""

from url_models.adaptation.method import Method
from url_models.adaptation.projection import Centroids
from url_models.adaptation.task import Task


class Ncc(Method):
    name = "ncc"

    def fit(self, task: Task) -> Centroids:
        return Centroids(task.means())
