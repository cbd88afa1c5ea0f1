"""`whitened` and `auto`, the default head. The support set decides all their settings, by leave-one-out.

1. whitening.py: on one kind of feature, take the cosine to each centroid after whitening by the within-class scatter.
2. views.py: do that for the final feature and for several of the backbone's earlier stages, and weigh their cosines.
3. unlabelled.py: spread the labels to any unlabelled rows, and fit again with those too.

`whitened` leaves out the earlier stages.
"""

from url_models.methods.auto.unlabelled import heads_with_unlabelled
from url_models.methods.auto.views import Views, blended
from url_models.methods.base import Method, Scorer, Task


class Whitening(Method):
    name = "whitened"
    uses_unlabelled = True
    transductive: bool = False  # in `evaluate`, each episode's queries are its unlabelled rows

    def fit(self, task: Task) -> Scorer:
        views = Views(task)
        if task.unlabelled is None or not len(task.unlabelled):
            return blended(views.heads())
        return blended(heads_with_unlabelled(views, task.unlabelled))


class Auto(Whitening):
    name = "auto"
    uses_views = True
