"""Everything that a fit finds, and the one way to make it."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from url_models.backbones.embedder import Embedding
from url_models.classifier.fit.estimate import AccuracyEstimate, cross_validate
from url_models.classifier.fit.examples import Examples
from url_models.classifier.fit.familiarity import Familiarity
from url_models.classifier.fit.names import ClassNames, Declared, Naming
from url_models.classifier.fit.near_duplicates import example_groups, with_groups
from url_models.classifier.labels.spelling import Label, clean
from url_models.classifier.labels.targets import OneLabel, SeveralLabels, Targets
from url_models.errors import UserError, require_choice, warn
from url_models.limits import require_within
from url_models.methods.auto.multi_label import PerLabel
from url_models.methods.auto.names import WithNames
from url_models.methods.base import Method
from url_models.methods.fitting import check_fit, fit_scorer, is_transductive, rows_for
from url_models.methods.task import Scorer


class Tuned(NamedTuple):
    """What a method that adapts the backbone has made of the examples."""

    network: nn.Module  # which embeds the queries
    scorer: Scorer


class Answers(NamedTuple):
    """For a batch of queries."""

    probabilities: np.ndarray  # (n, classes)
    given: Tensor  # (n, classes) booleans
    familiarity: np.ndarray | None  # (n,), if it was asked for


class Unknown(NamedTuple):
    """The label for what is of no class, and the familiarity below which it is given."""

    label: Label
    threshold: float


@dataclass(frozen=True)
class Fitted:
    """It is replaced whole, and never changed, so a prediction uses one fit from start to end."""

    method: Method
    scorer: Scorer
    classes: np.ndarray
    estimate: AccuracyEstimate | None = None
    familiarity: Familiarity | None = None
    names: ClassNames | None = None
    examples: Examples | None = None
    tuned: nn.Module | None = None

    @staticmethod
    def of(method: Method, examples: Examples, naming: Naming | None = None, tuned: Tuned | None = None) -> "Fitted":
        """Fit the method, with an accuracy estimate and a familiarity."""
        examples = examples.tidied()
        classes, task = examples.task(naming.declared if naming else ())
        names = naming and naming.of(classes.tolist(), task.features.device)
        task = with_groups(task, example_groups(task, examples.keys, examples.sketches))
        fitter = fitter_for(method, examples.targets, names)
        check_fit(method, scorer := tuned.scorer if tuned else fit_scorer(fitter, task))
        task = task._replace(unlabelled=None)
        estimate = None if tuned else cross_validate(fitter, task, examples.targets, classes.tolist())
        distinct, familiarity = task.rows(task.distinct()), None
        if isinstance(examples.targets, OneLabel):
            familiarity = Familiarity.with_names(distinct, names.logits) if names else Familiarity.of(distinct)
        return Fitted(method, scorer, classes, estimate, familiarity, names, examples, tuned.network if tuned else None)

    @property
    def targets(self) -> Targets:
        return SeveralLabels() if isinstance(self.scorer, PerLabel) else OneLabel()

    @property
    def thresholds(self) -> np.ndarray | None:
        """With several labels each, the probability from which each label is given."""
        return self.scorer.thresholds.double().numpy(force=True) if isinstance(self.scorer, PerLabel) else None

    @property
    def declared(self) -> Declared | None:
        return None if self.names is None else dict(self.names.declared)

    def examples_to(self, purpose: str) -> Examples:
        if self.examples is None:
            raise UserError(f"This classifier was saved without its support set, so it can't {purpose}. Fit it again.")
        return self.examples

    def classes_among(self, labels: Any) -> set[Label]:
        """Return the classes that these labels, or this one, stand for. A command gives numbers as text."""
        known = {clean(str(label)): label for label in self.classes.tolist()}
        wanted = [clean(str(label)) for label in np.atleast_1d(list(labels) if isinstance(labels, Set) else labels)]
        for label in wanted:
            require_choice("class", label, known)
        return {known[label] for label in wanted}

    def rows(self, embeddings: Sequence[Embedding]) -> Tensor:
        """Return what the scorer takes. It gets views only if its examples had them."""
        if self.examples is None or not self.examples.views:
            embeddings = [Embedding(embedding.final) for embedding in embeddings]
        return rows_for(self.method, embeddings)

    def answers(self, rows: Tensor, familiar_rows: Tensor | None = None) -> Answers:
        """Answer for these rows, with the familiarity of `familiar_rows` if they are given."""
        probabilities = self.targets.probabilities(self.scorer.logits(rows).double())
        familiarity = None
        if familiar_rows is not None and self.familiarity:
            familiarity = self.familiarity(familiar_rows).double().numpy(force=True)
        return Answers(probabilities.numpy(force=True), self.targets.decided(probabilities, self.scorer), familiarity)

    def labels(self, answers: Answers, unknown: Unknown | None = None) -> np.ndarray:
        """Return the labels that are given, with any `unknown` one where the familiarity is too low."""
        if unknown is None or answers.familiarity is None:
            return self.targets.from_table(answers.given, self.classes)
        kind = self.classes.dtype.kind
        is_alike = isinstance(unknown.label, str) == (kind == "U") and kind != "b"  # so that numbers stay numbers
        labels = np.array([*self.classes.tolist(), unknown.label], None if is_alike else object)
        return labels[np.where(answers.familiarity < unknown.threshold, -1, answers.probabilities.argmax(1))]

    def unknown(self, label: Label | None, threshold: float) -> Unknown | None:
        """Check the arguments of that name."""
        if label is None:
            return None
        require_within("threshold", threshold, 0, 1)
        if label in self.classes.tolist():
            raise UserError(f"{label!r} is one of the classes, so it can't stand for none of them. Give another.")
        self.require_familiarity()
        return Unknown(label, threshold)

    def require_familiarity(self) -> None:
        """Refuse if there is none, and warn if it can't be relied on."""
        if isinstance(self.targets, SeveralLabels):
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


def fitter_for(method: Method, targets: Targets, names: ClassNames | None) -> Method:
    """Return the method itself, or its form for names, or for several labels each."""
    return WithNames(names.logits) if names else targets.fitter(method)


def require_no_hindsight(method: Method) -> None:
    if method.teachers == "best":
        raise UserError("teachers=best compares query accuracies, so only evaluate has it.")
    if is_transductive(method):
        raise UserError("transductive=true is for evaluate's queries. Here, give those rows as unlabelled.")


def require_use_for_unlabelled(method: Method) -> None:
    if not method.uses_unlabelled:
        raise UserError(f"{method.name} can't learn from unlabelled examples. Leave them out, or use auto or whitened.")
