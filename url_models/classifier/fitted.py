"""The one fitted state under `Head`, `FeatureClassifier` and `FewShotClassifier`."""

from collections.abc import Sequence, Set
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field, InstanceOf, PlainSerializer, model_validator
from torch import Tensor

from url_models.backbones.backbone import Backbone
from url_models.backbones.embedder import Embedding
from url_models.classifier.duplicates import with_groups
from url_models.classifier.estimate import AccuracyEstimate, cross_validate
from url_models.classifier.examples import Examples
from url_models.classifier.familiarity import Familiarity
from url_models.classifier.labels import clean, label_sets
from url_models.classifier.naming import ClassNames, Declared
from url_models.classifier.previews import SIDE, Previews
from url_models.errors import UserError, require_choice, warn
from url_models.limits import require_within
from url_models.methods.auto.multi_label import MultiLabel, PerLabel
from url_models.methods.auto.names import WithNames
from url_models.methods.base import Method, Scorer, Task
from url_models.methods.external import Refitted
from url_models.methods.fitting import check_fit, fit_scorer, rows_for
from url_models.methods.scorers import StoredScorer
from url_models.storage.formats import Record

Labels = Annotated[
    np.ndarray | Tensor,
    BeforeValidator(lambda labels: np.array(labels) if isinstance(labels, list) else labels),
    PlainSerializer(lambda labels: labels.tolist()),
]


class Fitted(Record):
    """Everything that a fit finds. It is replaced whole, and never changed.

    Each field is stored and loaded as it stands here. Give a new one a default, which older files then get.
    """

    method: InstanceOf[Method] = Field(exclude=True)
    tuned: Backbone | None = Field(default=None, exclude=True)  # embeds the queries, if the method adapted a backbone
    scorer: StoredScorer
    classes: Labels
    estimate: Annotated[AccuracyEstimate, PlainSerializer(tuple)] | None = None
    familiarity: Familiarity | None = None
    support: Annotated[Task, PlainSerializer(lambda task: task._asdict())] | None = None  # kept of images, for `add`
    keys: Tensor | None = None  # of those images, for finding one again
    sketches: Tensor | None = None  # and for finding near-duplicates
    names: ClassNames | None = None
    previews: Previews | None = Field(default=None, exclude=True)  # stored apart, so absent where only the model went

    @model_validator(mode="after")
    def _require_one_length(self) -> Self:
        parts = (
            [*self.support[:2], self.keys, self.sketches, *dict(self.previews or {}).values()] if self.support else []
        )
        parts += [self.support.crops] if self.support and self.support.crops is not None else []
        if len({-1 if part is None else len(part) for part in parts}) > 1:
            raise ValueError("the parts of its support set differ in length")
        return self

    @staticmethod
    def of(
        method: Method,
        task: Task,
        groups: Tensor,
        scorer: Scorer | None = None,
        names: ClassNames | None = None,
        **fields: Any,
    ) -> "Fitted":
        """Fit the method, with an accuracy estimate and a familiarity. A method that needs images brings a `scorer`."""
        task, fitter = with_groups(task, groups), fitter_for(method, task, names)
        check_fit(method, fit := scorer or fit_scorer(fitter, task))
        task = task._replace(unlabelled=None)
        estimate = None if scorer else cross_validate(fitter, task)
        distinct, familiarity = task.rows(task.distinct()), None
        if names:
            familiarity = Familiarity.with_names(distinct, names.logits)
        elif not isinstance(fit, PerLabel):
            familiarity = Familiarity.of(distinct)
        return Fitted(method=method, scorer=fit, estimate=estimate, familiarity=familiarity, names=names, **fields)

    @staticmethod
    def restored(
        stored: dict[str, Any], method: Method, device: torch.device, tuned: Backbone | None = None
    ) -> "Fitted":
        """Rebuild it from its `model_dump`. What a caller's own method fitted is never stored, so is fitted again."""
        fields = {
            name: _moved(stored[name], device) for name in Fitted.model_fields.keys() & stored.keys() - {"previews"}
        }
        fitted = Fitted.model_validate(stored | fields | {"method": method, "tuned": tuned})
        if isinstance(fitted.scorer, Refitted) and fitted.scorer.model is None:
            return fitted.model_copy(update={"scorer": fit_scorer(method, fitted.scorer.task())})
        return fitted

    @property
    def multi_label(self) -> bool:
        return isinstance(self.scorer, PerLabel)

    @property
    def thresholds(self) -> np.ndarray | None:
        """With several labels each, the probability from which each label is given."""
        return self.scorer.thresholds.double().numpy(force=True) if isinstance(self.scorer, PerLabel) else None

    @property
    def declared(self) -> Declared | None:
        return None if self.names is None else dict(self.names.declared)

    def rows(self, embeddings: Sequence[Embedding]) -> Tensor:
        """Return what the scorer takes. It gets views only if its support set had them."""
        if not (self.support and self.support.views):
            embeddings = [Embedding(embedding.final) for embedding in embeddings]
        return rows_for(self.method, embeddings)

    def probabilities(self, rows: Tensor) -> np.ndarray:
        logits = self.scorer.logits(rows).double()
        return (logits.sigmoid() if self.multi_label else logits.softmax(1)).numpy(force=True)

    def require_answers(self, row: Tensor) -> None:
        if self.scorer(row).shape != (1, len(self.classes)):
            raise ValueError("its head does not match its classes")

    def examples(self, purpose: str) -> Examples:
        """Return the support set with its keys, sketches and previews. Files of formats 1 to 3 have none."""
        if self.support is None or self.keys is None or self.sketches is None:
            raise UserError(f"This classifier was saved without its support set, so it can't {purpose}. Fit it again.")
        classes, numbers = np.asarray(self.classes), self.support.labels.numpy(force=True)
        labels = label_sets(classes[own].tolist() for own in numbers) if self.multi_label else classes[numbers]
        previews = self.previews or Previews.lost(len(self.keys), SIDE if self.sketches.shape[1] else 0)
        return Examples(
            self.support.features, labels, self.keys.cpu(), self.sketches.cpu(), previews, self.support.crops
        )

    def classes_among(self, labels: Any) -> set[Any]:
        """Return the classes that these labels, or this one, stand for. A command gives numbers as text."""
        known = {clean(str(label)): label for label in self.classes.tolist()}
        wanted = [clean(str(label)) for label in np.atleast_1d(list(labels) if isinstance(labels, Set) else labels)]
        for label in wanted:
            require_choice("class", label, known)
        return {known[label] for label in wanted}

    def calibrated(self) -> Familiarity:
        """Return the familiarity, with a warning if it can't be relied on."""
        if self.multi_label:
            raise UserError("With several labels each, an example of none of them gets none. So there is no unknown.")
        if self.familiarity is None and self.names:
            raise UserError(
                "Names alone can't tell what is of no class. That takes 4 different examples, of 2 or more classes. "
                "Add some, or name a class for the others."
            )
        if self.familiarity is None:
            raise UserError(
                "This classifier was saved without its support set, so it has no familiarity. Fit it again."
            )
        if not self.familiarity.is_calibrated:
            warn("Familiarity is too generous with one example of each class, or near-duplicates of one. Add others.")
        return self.familiarity

    def require_free(self, unknown: Any, threshold: float) -> None:
        require_within("threshold", threshold, 0, 1)
        if unknown in self.classes.tolist():
            raise UserError(f"{unknown!r} is one of the classes, so it can't stand for none of them. Give another.")

    def labels(self, probabilities: np.ndarray, familiarity: Any, unknown: Any, threshold: float) -> np.ndarray:
        """Return the likeliest labels, with any `unknown` where the familiarity is too low. Numbers stay numbers."""
        classes, best = np.asarray(self.classes), probabilities.argmax(1)
        if self.multi_label:
            return label_sets(classes[own].tolist() for own in probabilities >= self.thresholds)
        if unknown is None:
            return classes[best]
        alike = isinstance(unknown, str) == (classes.dtype.kind == "U") and classes.dtype.kind != "b"
        labels = np.append(classes, unknown) if alike else np.array([*self.classes.tolist(), unknown], object)
        return labels[np.where(familiarity < threshold, len(self.classes), best)]


def fitter_for(method: Method, task: Task, names: ClassNames | None) -> Method:
    """Return the method itself, or its form for several labels each, or for names."""
    if task.labels.ndim == 2:
        return MultiLabel()
    return WithNames(names.logits) if names else method


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _moved(inner, device) for name, inner in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value
