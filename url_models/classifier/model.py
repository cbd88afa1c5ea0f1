"""FewShotClassifier."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from url_models.adaptation.head import numbered_labels, require_finite, require_no_hindsight
from url_models.adaptation.method import Predictor, Support
from url_models.adaptation.methods import MethodLike, as_method
from url_models.adaptation.teachers import combined
from url_models.backbones.backbone import Backbone, embed_each
from url_models.backbones.loading import BackboneLike, Transform, as_backbones
from url_models.classifier import storage
from url_models.classifier.estimate import AccuracyEstimate, cross_validate
from url_models.data.folders import class_folders, scan
from url_models.data.images import ImageLike, read_image, readable_only
from url_models.data.preprocessing import batched
from url_models.devices import DeviceLike
from url_models.errors import UserError, some_of
from url_models.files import PathLike, user_path
from url_models.limits import require_at_least
from url_models.outputs import claim
from url_models.progress import progress

DEFAULT_BACKBONE = "facebook/dinov2-small"
ImagesLike = ImageLike | Iterable[ImageLike]


class FewShotClassifier:
    """A backbone's features and a few-shot head.

    `backbone` is anything that `load_backbone` takes, or the caller's own module, whose input `transform` makes from
    a Pillow image, or a list of several teachers. `method` is as in `fit_head`, and the other keywords are its
    options. After `fit`, `classes_` names the columns of `predict_proba`, and `estimate_` is a cross-validated
    accuracy, or None where the support set is too small or the method adapts the backbone. `bit_depth` says how many
    bits of 16-bit files are in use, and is stored with the classifier.
    """

    classes_: np.ndarray
    estimate_: AccuracyEstimate | None

    def __init__(
        self,
        backbone: BackboneLike | Sequence[BackboneLike] = DEFAULT_BACKBONE,
        method: MethodLike = "auto",
        transform: Transform | None = None,
        *,
        device: DeviceLike = None,
        batch_size: int = 32,
        bit_depth: int | None = None,
        **options: Any,
    ) -> None:
        require_at_least(1, batch_size=batch_size)
        require_at_least(8, bit_depth=bit_depth)
        chosen, self.batch_size, self.bit_depth = as_method(method, **options), batch_size, bit_depth
        require_no_hindsight(chosen)
        self.backbone, *self._other_backbones = as_backbones(backbone, transform, device)
        self.method = chosen.ready_for(self.backbones)
        self._fitted: Predictor | None = None
        self._support_files: list[str] = []

    @property
    def backbones(self) -> list[Backbone]:
        """`backbone`, and any other teachers."""
        return [self.backbone, *self._other_backbones]

    @property
    def files(self) -> list[str]:
        """Those that it was made from, which no output may replace."""
        return [*(file for each in self.backbones for file in each.files), *self._support_files]

    def fit(self, images: ImagesLike, labels: Any = None, *, skip_unreadable: bool = False) -> "FewShotClassifier":
        """From a folder with one folder per class, or from images and their labels."""
        if labels is None:
            if not isinstance(images, str | os.PathLike):
                raise UserError("Give a folder with one folder per class, or images together with their labels.")
            images, labels = read_support_folder(images, skip_unreadable, self.bit_depth)
        listed = list(each_image(images))
        values = labels.numpy(force=True) if isinstance(labels, Tensor) else labels
        classes, numbers = numbered_labels(values, len(listed), self.backbone.device)
        features = []
        if not self.method.needs_images:
            groups = progress(list(batched(listed, self.batch_size)), "embedding")
            by_group = [self._embed(self.backbones, group) for group in groups]
            features = [torch.cat(parts) for parts in zip(*by_group, strict=True)]
        support = Support(
            features, numbers, len(classes), lambda: (read_image(each, self.bit_depth) for each in listed)
        )
        (predictor,) = self.method.adapt(self.backbones, [support])
        self.method.vetted(predictor.scorer)
        estimate = cross_validate(self.method, self.method.task_of(support)) if features else None
        self._fitted, self.estimate_, self.classes_ = predictor, estimate, classes
        self._support_files = [os.path.abspath(each) for each in listed if isinstance(each, str | os.PathLike)]
        return self

    def predict_proba(self, images: ImagesLike) -> np.ndarray:
        """(images, classes). A folder stands for the images below it, in the order of their names."""
        rows = list(self.stream_proba(images))
        return np.concatenate([np.empty((0, len(self.classes_))), *rows])

    def predict(self, images: ImagesLike) -> np.ndarray:
        best = [rows.argmax(1) for rows in self.stream_proba(images)]
        return self.classes_[np.concatenate([np.empty(0, int), *best])]

    def stream_proba(self, images: ImagesLike) -> Iterator[np.ndarray]:
        """`predict_proba` a batch at a time. Each image is shrunk to the backbone's size before the next is read."""
        tuned, scorer = self._predictor()
        backbones, remaining = [tuned] if tuned else self.backbones, each_image(images)
        for first in remaining:
            features = self._embed(backbones, chain([first], islice(remaining, self.batch_size - 1)))
            yield scorer(combined(features, self.method.teachers)).double().softmax(1).numpy(force=True)

    def save(self, path: PathLike) -> None:
        parts = self.backbones, self._predictor(), self.method, self.classes_, self.estimate_, self.bit_depth
        storage.write(claim(path, "classifier", self.files), storage.Stored(*parts))

    @classmethod
    def load(
        cls,
        path: PathLike,
        backbone: BackboneLike | Sequence[BackboneLike] | None = None,
        transform: Transform | None = None,
        *,
        method: MethodLike | None = None,
        device: DeviceLike = None,
    ) -> "FewShotClassifier":
        """The caller's own `backbone`, `transform` and `method` are not stored. They are given again, and checked."""
        stored = storage.read(user_path(path), backbone, transform, method, device)
        model = cls(stored.backbones[0], bit_depth=stored.bit_depth)
        model._other_backbones, model.method, model._fitted = stored.backbones[1:], stored.method, stored.predictor
        model.classes_, model.estimate_ = stored.classes, stored.estimate
        return model

    def _predictor(self) -> Predictor:
        if self._fitted is None:
            raise UserError("The classifier is not fitted yet. Call fit first.")
        return self._fitted

    def _embed(self, backbones: list[Backbone], images: Iterable[ImageLike]) -> list[Tensor]:
        features = embed_each(backbones, images, self.bit_depth)
        for each in features:
            require_finite(each, "The images' features")
        return features


def each_image(images: ImagesLike) -> Iterator[Any]:
    """One image, or those in a folder or a collection. An array of three dimensions is one image if it has channels."""
    if isinstance(images, str | os.PathLike):
        yield from scan(Path(images)).all_images() if Path(images).is_dir() else [images]
    elif isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3):
        single = images.ndim == 2 or images.shape[0 if isinstance(images, Tensor) else 2] in (1, 3, 4)
        yield from [images] if single else images
    elif isinstance(images, Image.Image) or not isinstance(images, Iterable):
        yield images
    else:
        for each in images:
            yield from each_image(each) if isinstance(each, str | os.PathLike) else [each]


def read_support_folder(
    path: PathLike, skip_unreadable: bool = False, bit_depth: int | None = None
) -> tuple[list[Path], list[str]]:
    """Each top-level folder is a class, whatever is nested in it."""
    folders = class_folders(scan(user_path(path)))
    if len(folders) < 2:
        raise UserError(f"{path} has only the class folder {folders[0].name!r}, and a classifier needs at least 2.")
    pairs = [(image, folder.name) for folder in folders for image in folder.all_images()]
    if skip_unreadable:
        readable = readable_only([image for image, _ in pairs], bit_depth)
        pairs = [pair for pair in pairs if pair[0] in readable]
        if lost := {folder.name for folder in folders} - {label for _, label in pairs}:
            raise UserError(f"No image of {some_of(sorted(lost))} is readable. Add one, or remove the folder.")
    return [image for image, _ in pairs], [label for _, label in pairs]
