"""How typical an example is of the known classes: the rank of its best cosine among the support set's own."""

import torch
from torch import Tensor

from url_models.methods.auto.names import NameLogits, with_examples
from url_models.methods.auto.views import Views, blended
from url_models.methods.scorers import StoredScorer
from url_models.methods.task import Task
from url_models.storage.formats import Record

_LEAST_WITH_CLASSMATES = 4


class Familiarity(Record):
    """A conformal p-value, interpolated between the left-out scores, and with exponential tails beyond them."""

    scorer: StoredScorer  # `auto`'s head on the support set, whatever method predicts
    scores: Tensor  # sorted: each example's best logit, from a head fitted without it
    is_calibrated: bool
    by_name: "Familiarity | None" = None  # for the classes that have no example

    @staticmethod
    def with_names(task: Task, names: NameLogits) -> "Familiarity | None":
        """A class with no example is judged by its name's logit, against what the examples get from their own names."""
        own, shown, others = with_examples(task)
        if len(shown) < 2 or (len(others) and len(task.labels) < _LEAST_WITH_CLASSMATES):
            return None
        if not len(others):
            return Familiarity.of(task)
        scores = names(task.features).gather(1, task.labels[:, None])[:, 0].sort()[0]
        by_name = Familiarity(scorer=names.of(others), scores=scores, is_calibrated=True)
        return Familiarity.of(own).model_copy(update={"by_name": by_name})

    @staticmethod
    def of(task: Task) -> "Familiarity":
        views, parts = Views(task), []
        final = views.scatters[0]
        for rows in final.in_parts():
            logits = views.left_out_cosines(rows) @ views.weights
            vanished = (final.own_class(rows) > 0) & (final.class_sizes[rows, None] == 1)
            parts.append(logits.masked_fill(vanished, -torch.inf).amax(1))
        scores, has_classmate = torch.cat(parts), final.class_sizes > 1
        # A class's only example scores as a stranger would. Such scores set the bar too low, which is the safe side.
        is_calibrated = int(has_classmate.sum()) >= _LEAST_WITH_CLASSMATES
        scores = (scores[has_classmate] if is_calibrated else scores).sort()[0]
        return Familiarity(scorer=blended(views.heads()), scores=scores, is_calibrated=is_calibrated)

    def __call__(self, query: Tensor) -> Tensor:
        """Return each query's familiarity, from 0 to 1."""
        best, scores, count = self.scorer(query).amax(1), self.scores, self.scores.shape[0]
        spread = (scores - scores.mean()).square().mean().sqrt().clamp_min(1e-2)
        gaps = (scores[1:] - scores[:-1]).clamp_min(spread / (2 * count))
        passed = ((best[:, None] - scores[:-1]) / gaps).clamp(0, 1).sum(1)
        below = ((best - scores[0]).clamp_max(0) / spread).exp()
        above = 1 - ((scores[-1] - best).clamp_max(0) / spread).exp()
        rank = (below + passed + above) / (count + 1)
        return rank if self.by_name is None else torch.maximum(rank, self.by_name(query))
