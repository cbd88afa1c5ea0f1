"""FeatureClassifier."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from url_models.backbones.checks import require_finite
from url_models.backbones.loading import BackboneLike
from url_models.classifier import THRESHOLD
from url_models.classifier.duplicates import feature_groups
from url_models.classifier.estimate import AccuracyEstimate
from url_models.classifier.fitted import Fitted
from url_models.classifier.head import prepared
from url_models.classifier.labels import require_present
from url_models.classifier.saving import (
    described,
    for_pickle,
    pickled_method,
    rebuilding,
    require_storable,
    restored_method,
)
from url_models.errors import UserError
from url_models.methods.base import widened
from url_models.methods.parsing import MethodLike, as_method
from url_models.storage.formats import FeatureClassifierFile
from url_models.storage.reader import PathLike, user_path
from url_models.storage.writer import claim, write_tensors

_ROWS_AT_ONCE = 512


class FeatureClassifier(ClassifierMixin, BaseEstimator):
    """A few-shot head on any embeddings, of images, text or anything else, as a scikit-learn classifier.

    Args:
        method: As in `fit_head`, with any options in its text, such as `"mokd:gamma=1"`.
        trained: The run or backbone that holds the method's learned state, if it has one.

    Attributes:
        classes_: After `fit`, the labels, in the order of `predict_proba`'s columns.
        estimate_: After `fit`, the cross-validated accuracy, as in `FewShotClassifier`.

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
            y: Their n labels.
            unlabelled: (m, d) embeddings without labels, as in `fit_head`.

        Returns:
            The classifier itself.
        """
        y = _on_host(y)
        if y is not None and np.asarray(y).dtype.kind in "OU":  # before a NaN among texts becomes the text "nan"
            require_present(y)
        X, y = validate_data(self, _on_host(X), y, dtype=[np.float64, np.float32])
        check_classification_targets(y)
        if len(np.unique(y)) < 2:
            raise UserError("A classifier needs examples of at least 2 classes, but got 1 class.")
        rows = torch.from_numpy(np.array(X))
        more = None if unlabelled is None else self._rows(unlabelled, rows.dtype)
        method, task, classes = prepared(rows, y, as_method(self.method), more, self.trained)
        self._keep(Fitted.of(method, task, feature_groups(task), classes=classes), rows.dtype)
        return self

    def predict(self, X: Any, *, unknown: Any = None, threshold: float = THRESHOLD) -> np.ndarray:
        """Label embeddings.

        Args:
            X: (n, d).
            unknown: A label for rows that look like none of the classes.
            threshold: The `familiarity` below which a row is `unknown`.

        Returns:
            (n,) labels.
        """
        probabilities = self.predict_proba(X)
        if unknown is not None:
            self._fitted.require_free(unknown, threshold)
        return self._fitted.labels(probabilities, None if unknown is None else self.familiarity(X), unknown, threshold)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (n, classes) probabilities for `X`, (n, d), with columns in the order of `classes_`."""
        check_is_fitted(self)
        return self._fitted.probabilities(self._rows(X, self._dtype))

    def familiarity(self, X: Any) -> np.ndarray:
        """Score each row of `X` from 0 to 1: about uniform on new rows of the known classes, and small on others."""
        check_is_fitted(self)
        parts = self._rows(X, self._dtype).split(_ROWS_AT_ONCE)
        return torch.cat(list(map(self._fitted.calibrated(), parts))).double().numpy(force=True)

    def save(self, path: PathLike) -> None:
        """Store it at `path`, in a file that loads without running pickled code."""
        check_is_fitted(self)
        require_storable(self._fitted)
        write_tensors(claim(path, FeatureClassifierFile.KIND), self._content())

    @classmethod
    def load(cls, path: PathLike, *, method: MethodLike | None = None) -> Self:
        """Read the file that `save` wrote at `path`. A `method` of your own is not stored, so give it again."""
        model = cls()
        model._restore(FeatureClassifierFile.read(user_path(path)), method, path)
        model.method = repr(model._fitted.method) if method is None else model._fitted.method
        return model

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if fitted := state.pop("_fitted", None):
            state["_fitted"] = for_pickle(self._content(), fitted.method, fitted)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if stored := state.get("_fitted"):
            self._restore(
                FeatureClassifierFile.parse(stored["file"], "The pickle"), pickled_method(stored), "The pickle"
            )

    @property
    def estimate_(self) -> AccuracyEstimate | None:
        return self._fitted.estimate

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def _keep(self, fitted: Fitted, dtype: torch.dtype) -> None:
        self._fitted, self._dtype, self.classes_ = fitted, dtype, np.asarray(fitted.classes)

    def _content(self) -> dict[str, Any]:
        columns = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        inputs = {"width": self.n_features_in_, "double": self._dtype == torch.float64, "columns": columns}
        return FeatureClassifierFile.header() | inputs | described(self._fitted.method, self._fitted)

    def _restore(self, file: FeatureClassifierFile, own: MethodLike | None, path: PathLike) -> None:
        method, dtype = restored_method(file, own, path), torch.float64 if file.double else torch.float32
        with rebuilding(file, method, path):
            fitted = Fitted.restored(file.fitted, method, torch.device("cpu"))
            fitted.require_answers(torch.ones(1, file.width, dtype=dtype))
        self._keep(fitted, dtype)
        self.n_features_in_ = file.width
        if file.columns:
            self.feature_names_in_ = np.array(file.columns, object)

    def _rows(self, X: Any, dtype: torch.dtype) -> Tensor:
        rows = torch.from_numpy(np.array(validate_data(self, _on_host(X), reset=False, dtype=[np.float64, np.float32])))
        require_finite(rows.to(dtype), "The embeddings")
        return rows.to(dtype)


def _on_host(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    return (widened(values) if values.is_floating_point() else values).numpy(force=True)
