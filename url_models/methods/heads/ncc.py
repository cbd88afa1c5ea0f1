"""`ncc`: the nearest centroid by cosine."""

from url_models.methods.base import Method, Task
from url_models.methods.scorers import Centroids


class Ncc(Method):
    name = "ncc"

    def fit(self, task: Task) -> Centroids:
        return Centroids(task.means())
