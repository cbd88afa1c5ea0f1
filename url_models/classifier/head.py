"""`fit_head`: a method alone, on the caller's own features, with no estimate, familiarity or file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.backbones.checks import require_finite, usable_rows
from url_models.backbones.embedder import Embedding
from url_models.backbones.loading import BackboneLike, as_backbones
from url_models.classifier.fit.fitted import require_no_hindsight, require_use_for_unlabelled
from url_models.classifier.labels.targets import numbered_labels
from url_models.errors import UserError, some_of
from url_models.methods.auto.unlabelled import evenly_thinned
from url_models.methods.base import Method
from url_models.methods.fitting import check_fit, combined, fit_scorer, task_for
from url_models.methods.learned_state import needs_state, ready_for
from url_models.methods.parsing import MethodLike, as_method
from url_models.methods.scorers import Centroids
from url_models.methods.task import Scorer, Task, widened

Features = Tensor | np.ndarray | Sequence[Tensor]  # (n, d), or one such matrix for each teacher


@dataclass
class Head:
    """A fitted few-shot head, as `fit_head` gives it. Each method takes queries as `fit_head` takes features.

    Attributes:
        scorer: What the method learned.
        classes: The labels, in the order of the columns of `logits` and `predict_proba`.
        teachers: How several teachers' features are combined.
        widths: Of each teacher's features.
        dtype: Queries are brought to it.
        device: And to this.

    Examples:
        >>> import torch, url_models as um
        >>> head = um.fit_head(torch.eye(3), ["a", "b", "c"])
        >>> head.predict_proba(torch.ones(5, 3)).shape
        torch.Size([5, 3])
    """

    scorer: Scorer = field(repr=False)
    classes: Tensor | np.ndarray = field(repr=False)
    teachers: str = field(repr=False)
    widths: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def logits(self, query: Features) -> Tensor:
        """Return (n, classes) logits. The row of a query that holds NaN or infinity is NaN."""
        parts = [part.to(self.device, self.dtype) for part in feature_matrices(query)]
        if (widths := tuple(part.shape[1] for part in parts)) != self.widths:
            raise UserError(f"The head was fitted on features of width {self.widths}, but the query has {widths}.")
        with torch.autocast(self.device.type, enabled=False):
            usable = torch.stack([usable_rows(part) for part in parts]).all(0)
            return self.scorer.logits(combined(parts, self.teachers)).where(usable[:, None], torch.nan)

    def predict_proba(self, query: Features) -> Tensor:
        """Return (n, classes) probabilities: the softmax of `logits`."""
        return self.logits(query).softmax(1)

    def predict(self, query: Features) -> Any:
        """The caller's label values: a tensor if they were one, and otherwise an array. NaN features are refused."""
        logits = self.logits(query)
        if spoiled := logits.isnan().any(1).nonzero()[:, 0].tolist():
            raise UserError(f"These rows of the query hold NaN or infinity, and get no label: {some_of(spoiled)}.")
        best = logits.argmax(1)
        return self.classes[best] if isinstance(self.classes, Tensor) else self.classes[best.numpy(force=True)]

    @property
    def weight(self) -> Tensor:
        """The learned matrix W of ncc, pa, mokd or ssl-hsic. For copa, it is A and B, as (2, d, d)."""
        if not isinstance(self.scorer, Centroids):
            raise AttributeError("Only ncc, pa, mokd, ssl-hsic and copa heads have a weight.")
        weight, means = self.scorer.weight, self.scorer.means
        return torch.eye(means.shape[1]).to(means) if weight is None else weight


def feature_matrices(features: Features) -> list[Tensor]:
    several = isinstance(features, list | tuple) and features and getattr(features[0], "ndim", 0) == 2
    parts = [_as_tensor(part) for part in (features if several else [features])]
    if any(part.ndim != 2 or len(part) != len(parts[0]) or not part.shape[1] for part in parts):
        raise UserError(f"Features are (n, d), but got {', '.join(str(tuple(part.shape)) for part in parts)}.")
    return [widened(part) for part in parts]


def _as_tensor(values: Any) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def fit_head(
    features: Features,
    labels: Any,
    method: MethodLike = "auto",
    *,
    unlabelled: Features | None = None,
    trained: BackboneLike | None = None,
    **options: Any,
) -> Head:
    """Fit a few-shot method on a support set's features.

    Args:
        features: (n, d), or a list with one such matrix for each teacher.
        labels: Any n integers or strings, of at least two classes.
        method: A name with any options, as in `"mokd:gamma=1"`, a `Method`, a function of (features, labels), or a
            scikit-learn estimator.
        unlabelled: (m, d) features without labels, for `auto` and `whitened` to learn from too. Of more than 2,000
            rows, that many evenly spaced ones are used.
        trained: The run or backbone that holds the method's learned state, if it has one.
        **options: The method's own.

    Returns:
        A `Head`, on the features' device.

    Examples:
        >>> import torch, url_models as um
        >>> um.fit_head(torch.eye(3), [7, 8, 9], "ncc").predict(torch.eye(3)[1:]).tolist()
        [8, 9]
    """
    chosen, task = prepared(features, as_method(method, **options), unlabelled, trained)
    classes, numbers = numbered_labels(labels, len(task.features), task.features.device)
    task = task._replace(labels=numbers, classes=len(classes))
    with torch.autocast(task.features.device.type, enabled=False):
        check_fit(chosen, scorer := fit_scorer(chosen, task))
    return Head(scorer, classes, chosen.teachers, task.widths, task.features.dtype, task.features.device)


def prepared(
    features: Features, chosen: Method, unlabelled: Features | None, trained: BackboneLike | None
) -> tuple[Method, Task]:
    """Return the method with any learned state, and the checked rows as a task that has no labels yet."""
    require_no_hindsight(chosen)
    _require_features_suffice(chosen)
    parts = [part.detach() for part in feature_matrices(features)]
    widths, device = tuple(part.shape[1] for part in parts), parts[0].device
    chosen._require_widths(widths)
    for part in parts:
        require_finite(part, "The features")
    if trained is not None:
        backbones = as_backbones(trained, device=device)
        if (expected := tuple(backbone.width() for backbone in backbones)) != widths:
            raise UserError(f"{chosen.name} was trained on features of width {expected}, but these have {widths}.")
        _require_features_suffice(chosen := ready_for(chosen, backbones))  # its training may have set options
    elif needs_state(chosen) and chosen.state is None:
        raise UserError(f"{chosen.name} needs its learned state. Give the run that has it, as trained=RUN.")
    with torch.autocast(device.type, enabled=False):
        task = task_for(chosen, list(map(Embedding, parts)), torch.empty(0), 0)
    if trained is not None and chosen.state is not None:
        chosen.state.to(task.features.dtype)
    if unlabelled is not None:
        task = task._replace(unlabelled=_unlabelled_rows(unlabelled, chosen, widths).to(task.features))
    return chosen, task


def _unlabelled_rows(unlabelled: Features, method: Method, widths: tuple[int, ...]) -> Tensor:
    require_use_for_unlabelled(method)
    parts = [part.detach()[evenly_thinned(len(part))] for part in feature_matrices(unlabelled)]
    if (found := tuple(part.shape[1] for part in parts)) != widths:
        raise UserError(f"The features have width {widths}, but the unlabelled ones have {found}.")
    for part in parts:
        require_finite(part, "The unlabelled features")
    return combined(parts, method.teachers)


def _require_features_suffice(method: Method) -> None:
    if method.needs_images:
        raise UserError(f"{method.name} adapts the backbone, so it needs images. Use FewShotClassifier or evaluate.")
