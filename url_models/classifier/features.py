"""FeatureClassifier."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from url_models.adaptation.head import prepared, require_finite
from url_models.adaptation.methods import MethodLike, as_method
from url_models.adaptation.task import widened
from url_models.backbones.loading import BackboneLike
from url_models.choices import THRESHOLD
from url_models.classifier import fitted, stored_method
from url_models.classifier.duplicates import NEAR_IN_FEATURES, originals
from url_models.classifier.fitted import Fitted
from url_models.errors import UserError
from url_models.files import Format, PathLike, user_path
from url_models.outputs import claim, write_tensors
from url_models.schema import whole

FEATURE_CLASSIFIER = Format(
    "feature classifier",
    1,
    {**fitted.SCHEMA, "method": stored_method.SCHEMA, "width": whole(1), "double": bool, "columns": list | None},
    "Copy it again, or fit it again.",
)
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
        X, y = validate_data(self, _on_host(X), _on_host(y), dtype=[np.float64, np.float32])
        check_classification_targets(y)
        if len(np.unique(y)) < 2:
            raise UserError("A classifier needs examples of at least 2 classes, but got 1 class.")
        rows = torch.from_numpy(np.array(X))
        pile = None if unlabelled is None else self._rows(unlabelled, rows.dtype)
        method, support, classes = prepared(rows, y, as_method(self.method), pile, self.trained)
        copies = originals(rows, support.labels, NEAR_IN_FEATURES)
        self._keep(Fitted.of(method, method.task_of(support), copies, classes), method, rows.dtype)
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
        best = self.predict_proba(X).argmax(1)
        if unknown is None:
            return self.classes_[best]
        self._fitted.require_free(unknown, threshold)
        return self._fitted.or_unknown(best, self.familiarity(X) < threshold, unknown)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, classes) probabilities for `X`, (n, d), with columns in the order of `classes_`."""
        check_is_fitted(self)
        return self._fitted.probabilities(self._rows(X, self._dtype))

    def familiarity(self, X: Any) -> np.ndarray:
        """(n,) from 0 to 1 for `X`, (n, d): about uniform on new rows of the known classes, and small on others."""
        check_is_fitted(self)
        parts = self._rows(X, self._dtype).split(_ROWS_AT_ONCE)
        return torch.cat(list(map(self._fitted.calibrated(), parts))).double().numpy(force=True)

    def save(self, path: PathLike) -> None:
        """Store it at `path`, in a file that loads without running pickled code."""
        check_is_fitted(self)
        content = {
            "format": FEATURE_CLASSIFIER.newest,
            "kind": FEATURE_CLASSIFIER.kind,
            "method": stored_method.described(self._method),
            "width": self.n_features_in_,
            "double": self._dtype == torch.float64,
            "columns": self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None,
        }
        write_tensors(claim(path, FEATURE_CLASSIFIER.kind), content | self._fitted.state(self._method))

    @classmethod
    def load(cls, path: PathLike, *, method: MethodLike | None = None) -> Self:
        """Read the file that `save` wrote at `path`. A `method` of your own is not stored, so give it again."""
        content = FEATURE_CLASSIFIER.read_tensors(path := user_path(path))
        chosen = stored_method.restored(content["method"], method, FEATURE_CLASSIFIER, path)
        model, dtype = cls(chosen), torch.float64 if content["double"] else torch.float32
        with stored_method.as_damage(chosen, FEATURE_CLASSIFIER, path):
            found = Fitted.from_state(content, chosen, torch.device("cpu"))
            found.require_answers(torch.ones(1, content["width"], dtype=dtype))
        model._keep(found, chosen, dtype)
        model.n_features_in_ = content["width"]
        if content["columns"]:
            model.feature_names_in_ = np.array(content["columns"], object)
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def _keep(self, found: Fitted, method: Any, dtype: torch.dtype) -> None:
        self._fitted, self._method, self._dtype = found, method, dtype
        self.classes_, self.estimate_ = found.classes, found.estimate

    def _rows(self, X: Any, dtype: torch.dtype) -> Tensor:
        rows = torch.from_numpy(np.array(validate_data(self, _on_host(X), reset=False, dtype=[np.float64, np.float32])))
        require_finite(rows.to(dtype), "The embeddings")
        return rows.to(dtype)


def _on_host(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    return (widened(values) if values.is_floating_point() else values).numpy(force=True)
