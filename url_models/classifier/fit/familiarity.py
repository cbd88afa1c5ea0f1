"""How typical an example is of the known classes: the rank of its best cosine among the support set's own."""

import torch
from torch import Tensor

from url_models.methods.auto.names import NameLogits, with_examples
from url_models.methods.auto.views import Views, blended
from url_models.methods.scorers import StoredScorer
from url_models.methods.task import Task
from url_models.storage.formats import Record

_LEAST_WITH_CLASSMATES = 4
# The formula in `_gains` has ½. But one example may be an odd one, and its class's variation is not whitened, so small
# classes need more. This was chosen on validation classes.
_SIZE_EXPONENT = 1.6


class Familiarity(Record):
    """A conformal p-value, interpolated between the left-out scores, and with exponential tails beyond them."""

    scorer: StoredScorer  # `auto`'s head on the support set, whatever method predicts
    scores: Tensor  # sorted: each example's best logit, from a head fitted without it
    is_calibrated: bool
    gains: Tensor | None = None  # (classes,): what multiplies each class's logit, to allow for its size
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
        gains = _gains(views)
        for rows in final.in_parts():
            logits = views.left_out_cosines(rows) @ views.weights * gains
            vanished = (final.own_class(rows) > 0) & (final.class_sizes[rows, None] == 1)
            parts.append(logits.masked_fill(vanished, -torch.inf).amax(1))
        scores, has_classmate = torch.cat(parts), final.class_sizes > 1
        # A class's only example scores as a stranger would. Such scores set the bar too low, which is the safe side.
        is_calibrated = int(has_classmate.sum()) >= _LEAST_WITH_CLASSMATES
        scores = (scores[has_classmate] if is_calibrated else scores).sort()[0]
        return Familiarity(scorer=blended(views.heads()), scores=scores, is_calibrated=is_calibrated, gains=gains)

    def __call__(self, query: Tensor) -> Tensor:
        """Return each query's familiarity, from 0 to 1."""
        logits = self.scorer(query) if self.gains is None else self.scorer(query) * self.gains
        best, scores, count = logits.amax(1), self.scores, self.scores.shape[0]
        spread = (scores - scores.mean()).square().mean().sqrt().clamp_min(1e-2)
        gaps = (scores[1:] - scores[:-1]).clamp_min(spread / (2 * count))
        passed = ((best[:, None] - scores[:-1]) / gaps).clamp(0, 1).sum(1)
        below = ((best - scores[0]).clamp_max(0) / spread).exp()
        above = 1 - ((scores[-1] - best).clamp_max(0) / spread).exp()
        rank = (below + passed + above) / (count + 1)
        return rank if self.by_name is None else torch.maximum(rank, self.by_name(query))


def _gains(views: Views) -> Tensor:
    """A centroid of few examples is noisy, so its class's new examples have a lower cosine to it.

    With noise ρ beside a signal of 1, that is 1 / √((1 + ρ)(1 + ρ / examples)). The left-out cosines give ρ.
    """
    final = views.scatters[0]
    rows, sizes = final.sampled_rows(), final.labels.bincount().to(final.rows)
    own = (views.left_out_cosines(rows) @ views.weights / views.weights.sum() * final.own_class(rows)).sum(1)
    classmates = final.class_sizes[rows] - 1
    if not classmates.any():
        return torch.ones_like(sizes)
    cosine, share = own[classmates > 0].mean().clamp(0.1, 1), (1 / classmates[classmates > 0]).mean()
    noise = (((1 - share).square() + 4 * share / cosine.square()).sqrt() - 1 - share) / (2 * share)
    return ((1 + noise / sizes) / (1 + noise / sizes.max())) ** _SIZE_EXPONENT
