"""FeatureClassifier."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from torch import Tensor

from url_models.backbones.checks import require_finite
from url_models.backbones.loading import BackboneLike
from url_models.classifier import THRESHOLD
from url_models.classifier.fit.estimate import AccuracyEstimate
from url_models.classifier.fit.examples import Examples
from url_models.classifier.fit.fitted import Answers, Fitted
from url_models.classifier.fit.previews import Previews
from url_models.classifier.head import prepared
from url_models.classifier.labels.spelling import Label, has_several, require_present
from url_models.classifier.labels.targets import OneLabel, SeveralLabels, Targets
from url_models.classifier.outputs import saving
from url_models.errors import UserError
from url_models.methods.base import Method
from url_models.methods.parsing import MethodLike, as_method
from url_models.methods.task import widened
from url_models.storage.formats import FeatureClassifierFile
from url_models.storage.keys import key_of
from url_models.storage.reader import PathLike, user_path

_ROWS_AT_ONCE = 512
_DTYPES = [np.float64, np.float32]


class FeatureClassifier(ClassifierMixin, BaseEstimator):
    """A few-shot head on any embeddings, of images, text or anything else, as a scikit-learn classifier.

    Args:
        method: As in `fit_head`, with any options in its text, such as `"mokd:gamma=1"`.
        trained: The run or backbone that holds the method's learned state, if it has one.

    Attributes:
        classes_: After `fit`, the labels, in the order of `predict_proba`'s columns.
        estimate_: After `fit`, the cross-validated accuracy, as in `FewShotClassifier`.
        thresholds_: After `fit` with several labels each, the probability from which each is given. Otherwise None.

    Examples:
        >>> import url_models as um
        >>> model = um.FeatureClassifier().fit([[1.0, 0.1], [0.9, 0.0], [0.1, 1.0]], ["east", "east", "north"])
        >>> model.predict([[0.0, 2.0]]).tolist()
        ['north']
    """

    __module__ = "url_models"  # so that a pickle names no private module

    def __init__(self, method: MethodLike = "auto", *, trained: BackboneLike | None = None) -> None:
        self.method = method
        self.trained = trained

    def fit(self, X: Any, y: Any, unlabelled: Any = None) -> Self:
        """Learn the classes.

        Args:
            X: (n, d) embeddings: an array, a data frame or a tensor.
            y: Their n labels. Or a list of labels for each, which may be empty.
            unlabelled: (m, d) embeddings without labels, as in `fit_head`.

        Returns:
            The classifier itself.
        """
        targets = _targets_for(y := _on_host(y))
        if isinstance(targets, SeveralLabels):
            X, y = validate_data(self, _on_host(X), dtype=_DTYPES), targets.from_python(y, (), literal=False)
            check_consistent_length(X, y)
        else:
            if y is not None and np.asarray(y).dtype.kind in "OU":  # before a NaN among texts becomes the text "nan"
                require_present(y)
            X, y = validate_data(self, _on_host(X), y, dtype=_DTYPES)
            check_classification_targets(y)
            if len(np.unique(y)) < 2:
                raise UserError("A classifier needs examples of at least 2 classes, but got 1 class.")
        rows = torch.from_numpy(np.array(X))
        more = None if unlabelled is None else self._rows(unlabelled, rows.dtype)
        method, task = prepared(rows, as_method(self.method), more, self.trained)
        targets.fitter(method, with_extras=more is not None)
        keys = torch.tensor([key_of(row) for row in rows.numpy()], device="cpu")
        unseen = rows.new_empty(len(rows), 0), Previews.lost(len(rows), 0)
        examples = Examples(targets, y, task.features, keys, *unseen, task.widths, unlabelled=task.unlabelled)
        self._keep(replace(Fitted.of(method, examples), examples=None), rows.dtype)
        return self

    def predict(self, X: Any, *, unknown: Label | None = None, threshold: float = THRESHOLD) -> Any:
        """Label embeddings.

        Args:
            X: (n, d).
            unknown: A label for rows that look like none of the classes.
            threshold: The `familiarity` below which a row is `unknown`.

        Returns:
            (n,) labels. With several labels each, a list of lists.
        """
        check_is_fitted(self)
        refusal = self._fitted.unknown(unknown, threshold)
        parts = [self._fitted.labels(answers, refusal) for answers in self._answers(X, refusal is not None)]
        return self._fitted.targets.for_caller(np.concatenate(parts))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (n, classes) probabilities for `X`, (n, d), with columns in the order of `classes_`."""
        check_is_fitted(self)
        return np.concatenate([answers.probabilities for answers in self._answers(X)])

    def familiarity(self, X: Any) -> np.ndarray:
        """Score each row of `X` from 0 to 1: about uniform on new rows of the known classes, and small on others."""
        check_is_fitted(self)
        self._fitted.require_familiarity()
        return np.concatenate([np.empty(0), *(answers.familiarity for answers in self._answers(X, True))])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of `X` that gets its label in `y`, or all of its labels and no other."""
        check_is_fitted(self)
        if isinstance(targets := self._fitted.targets, OneLabel):
            return float(super().score(X, y, sample_weight))
        truths = targets.from_python(y, self.classes_.tolist(), literal=False)
        right = [set(found) == set(truth) for found, truth in zip(self.predict(X), truths, strict=True)]
        return float(np.average(right, weights=sample_weight))

    def save(self, path: PathLike) -> None:
        """Store it at `path`, in a file that loads without running pickled code."""
        check_is_fitted(self)
        saving.save(path, FeatureClassifierFile, self._stored(), self._fitted, [])

    @classmethod
    def load(cls, path: PathLike, *, method: MethodLike | None = None) -> Self:
        """Read the file that `save` wrote at `path`. A `method` of your own is not stored, so give it again."""
        model, file = cls(), FeatureClassifierFile.read(user_path(path))
        model._restore(file, saving.restored_method(file, method, path), path)
        model.method = repr(model._fitted.method) if method is None else model._fitted.method
        return model

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if fitted := state.pop("_fitted", None):
            state["_fitted"] = saving.pickled(FeatureClassifierFile, self._stored(), fitted.method, fitted)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if stored := state.get("_fitted"):
            self._restore(*saving.unpickled(FeatureClassifierFile, stored), saving.PICKLE)

    @property
    def estimate_(self) -> AccuracyEstimate | None:
        return self._fitted.estimate

    @property
    def thresholds_(self) -> np.ndarray | None:
        return self._fitted.thresholds

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def _keep(self, fitted: Fitted, dtype: torch.dtype) -> None:
        self._fitted, self._dtype, self.classes_ = fitted, dtype, fitted.classes

    def _answers(self, X: Any, with_familiarity: bool = False) -> Iterator[Answers]:
        for rows in self._rows(X, self._dtype).split(_ROWS_AT_ONCE):
            yield self._fitted.answers(rows, rows if with_familiarity else None)

    def _stored(self) -> dict[str, Any]:
        columns = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        return {"width": self.n_features_in_, "double": self._dtype == torch.float64, "columns": columns}

    def _restore(self, file: FeatureClassifierFile, method: Method, path: PathLike) -> None:
        dtype, device = torch.float64 if file.double else torch.float32, torch.device("cpu")
        with saving.rebuilding(file, method, path):
            fitted = saving.restored_fit(file, method, device, lambda _: torch.ones(1, file.width, dtype=dtype))
        if fitted is None:
            raise file.damaged(path, "it holds no fit")
        self._keep(fitted, dtype)
        self.n_features_in_ = file.width
        if file.columns:
            self.feature_names_in_ = np.array(file.columns, object)

    def _rows(self, X: Any, dtype: torch.dtype) -> Tensor:
        rows = torch.from_numpy(np.array(validate_data(self, _on_host(X), reset=False, dtype=_DTYPES)))
        require_finite(rows.to(dtype), "The embeddings")
        return rows.to(dtype)


def _targets_for(y: Any) -> Targets:
    """To scikit-learn, lists of one label each are a column."""
    is_column = has_several(y) and all(np.shape(own) == (1,) for own in y)
    return SeveralLabels() if has_several(y) and not is_column else OneLabel()


def _on_host(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    return (widened(values) if values.is_floating_point() else values).numpy(force=True)
