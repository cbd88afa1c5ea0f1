"""The classes' names as one more view, whose weight the support set decides.

A name was fitted to no example, so even one example of each class shows whether the names point the right way. The
constants were chosen on validation classes.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from url_models.methods.auto.unlabelled import Capped, guessed_labels
from url_models.methods.auto.views import Views, blended, heads_for
from url_models.methods.auto.whitening import RIDGE_PRIOR, Prior, Scatter
from url_models.methods.base import Method
from url_models.methods.task import Scorer, Task

# What multiplies the names' own logits, and how likely each value is before any example is seen. 0 means useless names.
_SHARPNESSES = (0.0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0, 1.2)
_CHANCES = (4.0, 1.0, 1.0, 1.0, 1.0, 1.0, 2.0, 3.0, 3.0, 1.0)
_SHARPNESS_ALONE, _LEAST_SHARPNESS_ALONE = 0.9, 0.5  # for classes that have no example
_HEAD_PRIOR = Prior(0.8, 0.4, points=3, step=0.8)  # what multiplies the head's logits, beside useful names
_NAMES_PRIOR = Prior(0.75, 0.7, points=3, step=0.8)  # times the names' sharpness, over the examples in a class
_CHANCE_DEVIATIONS = 2.2
_EVENING = 0.3  # this share of what a name gives its own examples is taken off its logit, so that no name dominates
# A new image's usual cosine to its class, and the share of that above which it is taken for a classmate.
_USUAL_COSINE, _CLASSMATE_SHARE = 0.55, 0.72
# In log-odds: for each unit of cosine, and for a class's usual image. Each is for one example, and for very many. One
# example can't show where its class ends, and with more weight it would take in a sibling that has only a name.
_LEAST_SLOPES, _LEAST_MARGINS = (2.0, 5.75), (0.0, 2.5)
# A class whose examples fit the other names within this many log-odds may have a sibling, and gets this usual cosine.
_SIBLING_MARGIN, _USUAL_BESIDE_A_SIBLING = 4.0, 0.75
_MOST_AGAINST = 0.7  # log-odds. A few examples may not show all of their class, so they can do little to rule it out
_PROMOTED = 3  # unlabelled rows that stand in for a class's missing examples


@dataclass
class NameLogits(Scorer, kind="name logits"):
    """The logits of a model that matches examples with names. They read the first backbone's final feature."""

    vectors: Tensor  # (classes, e)
    projection: Tensor | None  # (e, d). None stands for the identity
    bias: Tensor | float = 0.0

    def __call__(self, query: Tensor) -> Tensor:
        return self.embedded(query) @ self.vectors.T + self.bias

    def embedded(self, query: Tensor) -> Tensor:
        """Return (n, e) unit rows in the names' own space."""
        if self.projection is None:
            return functional.normalize(query[:, : self.vectors.shape[1]])
        return functional.normalize(query[:, : self.projection.shape[1]] @ self.projection.T)

    def of(self, classes: Tensor, weight: Tensor | float = 1.0, bias: Tensor | float = 0.0) -> "NameLogits":
        return NameLogits(weight * self.vectors[classes], self.projection, weight * bias)


@dataclass
class Summed(Scorer, kind="summed"):
    head: Scorer
    weight: Tensor
    names: Scorer

    def __call__(self, query: Tensor) -> Tensor:
        return self.weight * self.head(query) + self.names(query)


@dataclass
class PartlyShown(Scorer, kind="partly shown"):
    """For classes of which only some have examples.

    The names, and the cosines to the examples, decide how likely those classes are together. `within` shares that out.
    """

    within: Scorer
    shown_names: Scorer
    other_names: Scorer
    cosines: Scorer  # of the first `width` columns, to the classes that have examples
    width: int
    bar: Tensor  # for each class with examples, the cosine at which the examples say nothing
    slopes: Tensor  # (classes with examples,)
    order: Tensor  # each class's place, where those with examples come first

    def __call__(self, query: Tensor) -> Tensor:
        evidence = (self.slopes * (self.cosines(query[:, : self.width]) - self.bar)).clamp_min(-_MOST_AGAINST)
        together = (self.shown_names(query) + evidence).logsumexp(1, keepdim=True)
        return torch.cat([together + self.within(query).log_softmax(1), self.other_names(query)], 1)[:, self.order]


def with_examples(task: Task) -> tuple[Task, Tensor, Tensor]:
    """Return the task of only the classes that have examples, their numbers, and the other classes' numbers."""
    shown, labels = task.labels.unique(return_inverse=True)
    others = (task.labels.bincount(minlength=task.classes) == 0).nonzero()[:, 0]
    return task._replace(labels=labels, classes=len(shown)), shown, others


class WithNames(Method):
    """`auto` or `whitened`, with names. Its tasks may have classes with no example, or no example at all."""

    def __init__(self, names: NameLogits) -> None:
        self.names = names

    def fit(self, task: Task) -> Scorer:
        scorer = self._fit(task._replace(unlabelled=None))
        if task.unlabelled is None or not len(task.unlabelled):
            return scorer
        return Capped(self._fit(_with_stand_ins(task, task.unlabelled, scorer)), scorer)

    def _fit(self, task: Task) -> Scorer:
        own, shown, others = with_examples(task)
        if not len(shown):
            return self.names.of(others, _SHARPNESS_ALONE)
        within = _beside_head(own, self.names.of(shown)) if len(shown) > 1 else self.names.of(shown)
        if not len(others):
            return within
        distinct = task.rows(task.distinct())
        sharpness = names_sharpness(self.names(distinct.features), distinct.labels).clamp_min(_LEAST_SHARPNESS_ALONE)
        names = self.names.of(shown, sharpness), self.names.of(others, sharpness)
        return _partly_shown(own.rows(own.distinct()), within, *names, torch.cat([shown, others]).argsort())


def names_sharpness(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the posterior mean of what should multiply the names' (n, classes) logits, were they alone."""
    values = logits.new_tensor(_SHARPNESSES)
    losses = torch.stack([functional.cross_entropy(value * logits, labels, reduction="sum") for value in values])
    return (logits.new_tensor(_CHANCES).log() - losses).softmax(0) @ values


def _beside_head(task: Task, names: NameLogits) -> Scorer:
    """Add the names' logits, less their means over the support set, to a head on classes that all have examples."""
    views = Views(distinct := task.rows(task.distinct()))
    logits = names(distinct.features)
    by_class = distinct._replace(features=logits).means()  # (examples' class, name)
    centre = by_class.mean(0)
    head_weight, weight = _weights(views, logits - centre, _relevance(distinct, names))
    term = names.of(torch.arange(task.classes), weight, -centre - _EVENING * (by_class.diag() - centre))
    guesses = None
    if task.unlabelled is not None and len(task.unlabelled):
        guesses = guessed_labels(views, task.unlabelled, term(task.unlabelled).softmax(1))
    return Summed(blended(heads_for(task, views, guesses)), head_weight, term)


def _relevance(task: Task, names: NameLogits) -> Tensor:
    """Say, from 0 to 1, whether the names differ from each other as the classes' examples do, beyond chance.

    Meaningless names can rank two or three classes rightly by luck, but their cosine with the centroids stays near 0.
    """
    means = task._replace(features=names.embedded(task.features)).means()
    examples, words = (functional.normalize((rows - rows.mean(0)).flatten(), dim=0) for rows in (means, names.vectors))
    deviations = examples @ words * math.sqrt(means.shape[1] * (task.classes - 1))  # the cosine's, under chance
    return (2 * (deviations - _CHANCE_DEVIATIONS)).sigmoid()


def _weights(views: Views, logits: Tensor, relevance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights of the head's logits and the names', under which the left-out examples are most probable."""
    task, final = views.task, views.scatters[0]
    sharpness = relevance * names_sharpness(logits, task.labels)
    (head_weights, head_prior), (weights, prior) = _HEAD_PRIOR.grid(logits), _NAMES_PRIOR.grid(logits)
    head_weights = head_weights ** sharpness.clamp_max(1)  # useless names leave the head as it is
    weights = weights * sharpness * task.classes / len(task.labels)
    posterior = head_prior[:, None] + prior
    if not final.is_one_shot:
        rows = final.sampled_rows()
        left_out, targets = views.left_out_cosines(rows) @ views.weights, final.targets(rows)
        for place, head_weight in enumerate(head_weights):
            both = head_weight * left_out + weights[:, None, None] * logits[rows]
            posterior[place] += (targets * both.log_softmax(2)).sum((1, 2))
    posterior = posterior.flatten().softmax(0).view_as(posterior)
    return posterior.sum(1) @ head_weights, posterior.sum(0) @ weights


def _partly_shown(task: Task, within: Scorer, shown: NameLogits, others: NameLogits, order: Tensor) -> PartlyShown:
    """Where the names take a class's examples for another class, its cosines count enough to overrule them."""
    width = task.features.shape[1] - sum(task.views)
    (scatter,) = Scatter.of_views([Task(task.features[:, :width], task.labels, task.classes)])
    ridge, has_classmate = task.features.new_full((1,), RIDGE_PRIOR.median), scatter.class_sizes > 1
    cosines = task.features[:0, 0]
    if has_classmate.any():
        rows = scatter.sampled_rows()
        left_out = scatter.left_out_cosines(ridge, rows)[0].gather(1, task.labels[rows, None])[:, 0]
        cosines = left_out[has_classmate[rows]]
    usual = ((cosines.sum() + _USUAL_COSINE) / (len(cosines) + 1)).clamp_min(0.1)
    margins = shown(task.features) - others(task.features).logsumexp(1, keepdim=True)
    maturity = 1 - 1 / task.labels.bincount().to(margins)
    least_slope, least_margin = (one + (many - one) * maturity for one, many in (_LEAST_SLOPES, _LEAST_MARGINS))
    own_margins = task._replace(features=margins).means().diag()
    # A name that fits its example about as well as another does has a sibling, whose images are near the example too.
    has_sibling = (own_margins + _SIBLING_MARGIN).sigmoid() * (1 - maturity)
    usual = usual + has_sibling * (_USUAL_BESIDE_A_SIBLING - usual).clamp_min(0)
    lacking = least_margin - own_margins
    slopes = (lacking / (usual * (1 - _CLASSMATE_SHARE))).maximum(least_slope)
    head = scatter.head(ridge, torch.ones_like(usual[0]))
    return PartlyShown(within, shown, others, head, width, _CLASSMATE_SHARE * usual, slopes, order)


def _with_stand_ins(task: Task, unlabelled: Tensor, scorer: Scorer) -> Task:
    """Give each class that has no example the unlabelled rows that are most surely of it, if any probably is."""
    confidence, predicted = scorer.logits(unlabelled).softmax(1).max(1)
    order = confidence.argsort(descending=True, stable=True)[: int((confidence > 0.5).sum())]
    chosen = torch.cat([order[:0], *(order[predicted[order] == label][:_PROMOTED] for label in with_examples(task)[2])])
    if not len(chosen):
        return task
    task = task.rows(task.distinct())._replace(groups=None, crops=None)
    features, labels = torch.cat([task.features, unlabelled[chosen]]), torch.cat([task.labels, predicted[chosen]])
    return task._replace(features=features, labels=labels)
