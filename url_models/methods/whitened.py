"""`whitened`: the nearest centroid of the final feature, after whitening by the within-class scatter."""

from url_models.adaptation.method import Method
from url_models.adaptation.pile import heads_with_pile
from url_models.adaptation.task import Scorer, Task
from url_models.adaptation.views import Views, blended


class Whitening(Method):
    name = "whitened"
    uses_unlabelled = True
    transductive: bool = False  # in `evaluate`, each episode's queries are its unlabelled pile

    def fit(self, task: Task) -> Scorer:
        views = Views(task)
        if task.unlabelled is None or not len(task.unlabelled):
            return blended(views.heads())
        return blended(heads_with_pile(views, task.unlabelled))
