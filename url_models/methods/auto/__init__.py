"""`whitened` and `auto`, the default head. The support set decides all their settings, by leave-one-out.

1. whitening.py: on one kind of feature, take the cosine to each centroid after whitening by the within-class scatter.
2. views.py: do that for the final feature and for several of the backbone's earlier stages, and weigh their cosines.
3. unlabelled.py: spread the labels to any unlabelled rows, and fit again with those too.

`whitened` leaves out the earlier stages. A classifier turns either into names.py's form, where the classes' names
help, or into multi_label.py's.
"""

from torch import Tensor

from url_models.methods.auto.unlabelled import Capped, guessed_labels
from url_models.methods.auto.views import Views, blended, heads_for
from url_models.methods.base import Method
from url_models.methods.task import Scorer, Task


class Whitening(Method):
    name = "whitened"
    uses_unlabelled = True
    transductive: bool = False  # in `evaluate`, each episode's queries are its unlabelled rows

    def fit(self, task: Task) -> Scorer:
        """One row of each group of near-duplicates chooses the settings. The heads then learn from all the rows."""
        views = Views(task if task.groups is None else task.rows(task.distinct()))
        sureness: Tensor | float = 1.0
        if views.task.crops is not None and views.scatters[0].is_one_shot:
            sureness = views.one_shot_gain(views.task.crops)
        labelled = blended(heads_for(task, views, sureness=sureness))
        if task.unlabelled is None or not len(task.unlabelled):
            return labelled
        return Capped(blended(heads_for(task, views, guessed_labels(views, task.unlabelled), sureness)), labelled)


class Auto(Whitening):
    name = "auto"
    uses_views = True
