"""A fitted head on the caller's own features and label values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.adaptation.method import Method, Support
from url_models.adaptation.methods import MethodLike, as_method
from url_models.adaptation.projection import Centroids
from url_models.adaptation.task import Scorer, widened
from url_models.adaptation.teachers import combined
from url_models.backbones.loading import BackboneLike, as_backbones
from url_models.errors import UserError, some_of

Features = Tensor | np.ndarray | Sequence[Tensor]  # (n, d), or one such matrix for each teacher


@dataclass
class Head:
    """Column c of `logits` belongs to `classes[c]`. `scorer` holds what the method learned."""

    scorer: Scorer = field(repr=False)
    classes: Tensor | np.ndarray
    widths: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    teachers: str = "concat"

    def logits(self, query: Features) -> Tensor:
        """(n, classes). The row of a query that holds NaN or infinity is NaN."""
        parts = [part.to(self.device, self.dtype) for part in feature_matrices(query)]
        if (widths := tuple(part.shape[1] for part in parts)) != self.widths:
            raise UserError(f"The head was fitted on features of width {self.widths}, but the query has {widths}.")
        with torch.autocast(self.device.type, enabled=False):
            usable = torch.stack([usable_rows(part) for part in parts]).all(0)
            return self.scorer.logits(combined(parts, self.teachers)).where(usable[:, None], torch.nan)

    def predict_proba(self, query: Features) -> Tensor:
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
        """W, for ncc, pa, mokd and ssl-hsic. For copa, it is A and B, as (2, d, d)."""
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


def numbered_labels(labels: Any, rows: int, device: torch.device) -> tuple[Any, Tensor]:
    """The distinct label values in order, and each row's place among them."""
    labels = labels.to(device) if isinstance(labels, Tensor) else np.asarray(labels)
    if tuple(labels.shape) != (rows,):
        raise UserError(
            f"Give one label for each of the {rows} examples, but the labels have shape {tuple(labels.shape)}."
        )
    if (labels != labels).any():
        raise UserError("Some labels are NaN. Leave those examples out.")
    classes, numbers = (torch.unique if isinstance(labels, Tensor) else np.unique)(labels, return_inverse=True)
    if len(classes) < 2:
        raise UserError(f"A classifier needs examples of at least 2 classes, but got {len(classes)}.")
    return classes, torch.as_tensor(numbers, device=device)


def usable_rows(features: Tensor) -> Tensor:
    """By row. One whose norm overflows would be normalised to zeros, and tie with every class."""
    return features.detach().norm(dim=1).isfinite()  # type: ignore[no-any-return]


def require_finite(features: Tensor, owner: str) -> None:
    if rows := int((~usable_rows(features)).sum()):
        raise UserError(
            f"{owner} hold NaN or infinity, or are too large to square, in {rows} of {len(features)} rows. "
            "Check the backbone's weights."
        )


def fit_head(
    features: Features, labels: Any, method: MethodLike = "auto", *, trained: BackboneLike | None = None, **options: Any
) -> Head:
    """Fit a method on a support set.

    `features` are (n, d), or one such matrix for each teacher, and `labels` any n integers or strings. `method` is a
    name with any options, a `Method`, a function of (features, labels), or a scikit-learn estimator. `trained` is the
    run or backbone that holds its learned state, if it has one. The other keywords are the method's options.

    >>> import torch, url_models as um
    >>> um.fit_head(torch.eye(3), [7, 8, 9], "ncc").predict(torch.eye(3)[1:]).tolist()
    [8, 9]
    """
    chosen = as_method(method, **options)
    require_no_hindsight(chosen)
    _require_features_suffice(chosen)
    parts = [part.detach() for part in feature_matrices(features)]
    widths, device = tuple(part.shape[1] for part in parts), parts[0].device
    chosen.require_widths(widths)
    classes, numbers = numbered_labels(labels, len(parts[0]), device)
    for part in parts:
        require_finite(part, "The features")
    if trained is not None:
        backbones = as_backbones(trained, device=device)
        if (expected := tuple(each.width() for each in backbones)) != widths:
            raise UserError(f"{chosen.name} was trained on features of width {expected}, but these have {widths}.")
        _require_features_suffice(chosen := chosen.ready_for(backbones))  # its training may have set options
    elif chosen.has_state and chosen.state is None:
        raise UserError(f"{chosen.name} needs its learned state. Give the run that has it, as trained=RUN.")
    dtype = combined([part[:1] for part in parts]).dtype
    if trained is not None and chosen.state is not None:
        chosen.state.to(dtype)
    with torch.autocast(device.type, enabled=False):
        scorer = chosen.vetted(chosen.adapt([], [Support(parts, numbers, len(classes))])[0].scorer)
    return Head(scorer, classes, widths, dtype, device, chosen.teachers)


def _require_features_suffice(method: Method) -> None:
    if method.needs_images:
        raise UserError(f"{method.name} adapts the backbone, so it needs images. Use FewShotClassifier or evaluate.")


def require_no_hindsight(method: Method) -> None:
    if method.teachers == "best":
        raise UserError("teachers=best compares query accuracies, so only evaluate has it.")
