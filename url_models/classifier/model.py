"""FewShotClassifier."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import require_finite
from url_models.backbones.embedder import Embedder, Embedding
from url_models.backbones.loading import BackboneLike, Transform, as_backbones
from url_models.backbones.loading import listed as listed_backbones
from url_models.classifier import DEFAULT_BACKBONE, RESIZES, THRESHOLD, export
from url_models.classifier.duplicates import image_groups, sketches_of
from url_models.classifier.estimate import AccuracyEstimate
from url_models.classifier.fitted import Fitted
from url_models.classifier.head import numbered_labels, require_no_hindsight, require_use_for_unlabelled
from url_models.classifier.parts import Parts
from url_models.classifier.previews import Previewer, private_path, read_previews
from url_models.classifier.review import Review, reviewed
from url_models.classifier.saving import (
    require_storable,
)
from url_models.classifier.sources import ImagesLike, each_image, labelled, paths_among, read_unlabelled
from url_models.data.domain import Pixels
from url_models.data.images import ImageReader
from url_models.devices import DeviceLike
from url_models.errors import UserError, require_choice, some_of, warn
from url_models.limits import require_at_least
from url_models.methods.base import Task
from url_models.methods.fitting import rows_for, task_for, tune_copy
from url_models.methods.parsing import MethodLike, as_method
from url_models.progress import progress
from url_models.storage.formats import ClassifierFile, ImageOptions, PreviewsFile
from url_models.storage.reader import PathLike, user_path
from url_models.storage.writer import claim, is_stream, write_tensors_together


class FewShotClassifier(Parts):
    """An image classifier from a few examples of each class: a pretrained backbone, and a few-shot head.

    Args:
        backbone: Anything that `load_backbone` takes, your own module, or a list of several teachers.
        method: As in `fit_head`.
        transform: Makes your own module's input from a Pillow image.
        device: By default the best one present.
        batch_size: Images embedded at once.
        bit_depth: How many bits of 16-bit files are in use.
        resize: How an image goes into the backbone's square. `"squash"` and `"pad"` keep all of it, and `"crop"` keeps
            its middle. `"backbone"` is the backbone's own preprocessing, or your `transform`. The default is
            `"squash"`, unless the preprocessing is your own.
        image_size: The square's side. By default, the one that the backbone was trained at.
        **options: The method's own.

    Attributes:
        backbones: The backbone, and any other teachers.
        classes_: After `fit`, the labels, in the order of `predict_proba`'s columns.
        estimate_: After `fit`, the cross-validated `accuracy` in percent, with its interval from `low` to `high`.
            None where the support set is too small, or the method adapts the backbone.

    Examples:
        >>> import url_models as um
        >>> model = um.FewShotClassifier().fit("support/")
        >>> model.predict("new/photo.png").shape, model.predict_proba("new/photo.png").sum().round(4).item()
        ((1,), 1.0)
    """

    __module__ = "url_models"  # so that a pickle names no private module

    def __init__(
        self,
        backbone: BackboneLike | Sequence[BackboneLike] = DEFAULT_BACKBONE,
        method: MethodLike = "auto",
        transform: Transform | None = None,
        *,
        device: DeviceLike = None,
        batch_size: int = 32,
        bit_depth: int | None = None,
        resize: str | None = None,
        image_size: int | None = None,
        **options: Any,
    ) -> None:
        require_at_least(1, batch_size=batch_size, image_size=image_size)
        require_at_least(8, bit_depth=bit_depth)
        if resize is not None:
            require_choice("resize", resize, RESIZES)
        if resize == "backbone" and image_size:
            raise UserError("The backbone's own preprocessing has its own size. Give another resize, or no image_size.")
        require_no_hindsight(chosen := as_method(method, **options))
        sources = listed_backbones(backbone)
        has_own_preprocessing = transform or any(
            isinstance(source, Backbone) and not source.origin for source in sources
        )
        if has_own_preprocessing and not (resize or image_size):
            resize = "backbone"
        images = ImageOptions.model_validate({"bit_depth": bit_depth, "resize": resize, "image_size": image_size})
        self._assemble(as_backbones(sources, transform, device), chosen, images)
        self.batch_size, self._own_networks, self._transform = batch_size, _modules_among(sources), transform

    @property
    def classes_(self) -> np.ndarray:
        return np.asarray(self._fitted(AttributeError).classes)

    @property
    def estimate_(self) -> AccuracyEstimate | None:
        return self._fitted(AttributeError).estimate

    @property
    def bit_depth(self) -> int | None:
        return self._images.bit_depth

    @property
    def files(self) -> list[str]:
        """The files that it was made from, which no output may replace."""
        return [*(file for backbone in self.backbones for file in backbone.files), *self._input_files]

    def fit(
        self,
        images: ImagesLike,
        labels: Any = None,
        *,
        unlabelled: ImagesLike | None = None,
        skip_unreadable: bool = False,
        literal_labels: bool = False,
    ) -> Self:
        """Learn the classes, in place of any learned before.

        Args:
            images: A folder with one folder for each class, a CSV of `path,label`, or the images themselves: paths,
                Pillow images, arrays, tensors, encoded bytes or open files.
            labels: One string or number for each image, where the images themselves are given.
            unlabelled: More images, of these classes or others, for `auto` and `whitened` to learn from too. Of more
                than 2,000, that many evenly spaced ones are used.
            skip_unreadable: Count and leave out the files of a folder or CSV that don't decode.
            literal_labels: Take a table's `a` and `A`, or `1` and `01`, as two classes, and `NA` or `nan` as one.

        Returns:
            The classifier itself.
        """
        if unlabelled is not None:
            require_use_for_unlabelled(self.method)
        reader = ImageReader(self.bit_depth, skip_unreadable)
        listed, values = labelled(images, labels, reader, literal=literal_labels)
        classes, numbers = numbered_labels(values, len(listed), self.backbone.device)
        more = [] if unlabelled is None else read_unlabelled(unlabelled, reader)
        task = task_for(self.method, self._embed_all(listed, previewer := Previewer(reader)), numbers, len(classes))
        if more:
            task = task._replace(unlabelled=rows_for(self.method, self._embed_all(more, reader)))
        tuned, scorer = None, None
        if self.method.needs_images:
            tuned, scorer = tune_copy(
                self.method, self._embedder.backbones[0], map(reader, listed), numbers, len(classes)
            )
        previews = previewer.previews()
        keys, sketches = torch.tensor(previewer.keys), sketches_of(previews.thumbnails)
        self._learn(task, keys, sketches, classes=classes, previews=previews, scorer=scorer, tuned=tuned)
        self._input_files = paths_among([images, *listed, *more])
        return self

    def add(
        self, images: ImagesLike, labels: Any = None, *, skip_unreadable: bool = False, literal_labels: bool = False
    ) -> Self:
        """Learn from more examples, of known classes or new ones. Only the new images are embedded.

        An image that it has already takes its new label.

        Args:
            images: As in `fit`.
            labels: As in `fit`.
            skip_unreadable: As in `fit`.
            literal_labels: As in `fit`.

        Returns:
            The classifier itself, as `fit` on the old and the new images together would leave it.
        """
        reader = ImageReader(self.bit_depth, skip_unreadable)
        with self._adding:  # or one of two threads' examples would be lost
            fitted = self._fitted()
            if fitted.tuned:
                raise UserError(
                    f"{self.method.name} tuned the backbone on the old images. Fit again, on all the images."
                )
            old, keys, sketches, previews = fitted.examples("take more examples")
            listed, values = labelled(images, labels, reader, fitted.classes.tolist(), literal_labels)
            if not listed:
                return self
            rows = fitted.rows(self._embed_all(listed, previewer := Previewer(reader, first=len(keys))))
            new, kept = previewer.previews(), (~previewer.among(keys)[1]).nonzero()[:, 0].tolist()
            values = np.concatenate([fitted.classes[old.labels[kept].numpy(force=True)], values])
            classes, numbers = numbered_labels(values, len(values), old.labels.device)
            self._learn(
                old._replace(features=torch.cat([old.features[kept], rows]), labels=numbers, classes=len(classes)),
                torch.cat([keys.cpu()[kept], torch.tensor(previewer.keys)]),
                torch.cat([sketches.cpu()[kept], sketches_of(new.thumbnails)]),
                classes=classes,
                previews=previews.followed_by(new, kept),
            )
            self._input_files += paths_among([images, *listed])
        return self

    def predict(self, images: ImagesLike, *, unknown: Any = None, threshold: float = THRESHOLD) -> np.ndarray:
        """Label images.

        Args:
            images: One image, several, or a folder, which stands for those below it in the order of their names.
            unknown: A label for images that look like none of the classes. Without it, each gets the nearest class.
            threshold: The `familiarity` below which an image is `unknown`. About that share of the known classes'
                images is refused too.

        Returns:
            (images,) labels.
        """
        fitted = self._fitted()
        if unknown is not None:
            fitted.require_free(unknown, threshold)
        answers = self._answers(fitted, images, with_familiarity=unknown is not None)
        parts = [fitted.labels(*answer, unknown, threshold) for answer in answers]
        return np.concatenate(parts) if parts else self.classes_[:0]

    def predict_proba(self, images: ImagesLike) -> np.ndarray:
        """Return each class's probability, given that the image is of one of them.

        Args:
            images: As in `predict`.

        Returns:
            (images, classes), with columns in the order of `classes_`.
        """
        fitted = self._fitted()
        parts = (probabilities for probabilities, _ in self._answers(fitted, images))
        return np.concatenate([np.empty((0, len(fitted.classes))), *parts])

    def familiarity(self, images: ImagesLike) -> np.ndarray:
        """Measure how typical each image is of the known classes.

        Args:
            images: As in `predict`.

        Returns:
            (images,) from 0 to 1: about uniform on new images of the known classes, and small on others.
        """
        return np.concatenate([np.empty(0), *(scores for _, scores in self.stream_with_familiarity(images))])

    def score(
        self, images: ImagesLike, labels: Any = None, *, skip_unreadable: bool = False, literal_labels: bool = False
    ) -> float:
        """Measure the accuracy on labelled images that `fit` has not seen.

        Args:
            images: As in `fit`. Those of a class that it doesn't know count as wrong, with a warning.
            labels: As in `fit`.
            skip_unreadable: As in `fit`.
            literal_labels: As in `fit`.

        Returns:
            The share that it labels rightly, from 0 to 1.
        """
        fitted, reader = self._fitted(), ImageReader(self.bit_depth, skip_unreadable)
        listed, values = labelled(images, labels, reader, fitted.classes.tolist(), literal_labels)
        if not listed:
            raise UserError("There are no images to score.")
        if strangers := set(values.tolist()) - set(fitted.classes.tolist()):
            warn(f"The classifier doesn't know {some_of(sorted(strangers))}, whose images count as wrong.")
        seen = 0

        def read(image: Any) -> Pixels:
            nonlocal seen
            pixels = (previewer := Previewer(reader))(image)
            seen += fitted.keys is not None and int(previewer.among(fitted.keys)[0])
            return pixels

        answers = self._answers(fitted, progress(listed, "predicting", unit="image"), read=read)
        best = np.concatenate([probabilities.argmax(1) for probabilities, _ in answers])
        if seen:
            warn(f"The classifier was fitted on {seen} of these {len(listed)} images, so new ones will score lower.")
        return float(np.mean(np.asarray(fitted.classes)[best] == values))

    def review(self, unlabelled: ImagesLike | None = None, *, skip_unreadable: bool = False) -> Review:
        """Find what would improve the classifier.

        Args:
            unlabelled: Images from which to pick those most worth labelling next.
            skip_unreadable: Count and leave out those that don't decode.

        Returns:
            A `Review`, whose `save` writes a page.
        """
        fitted, reader = self._fitted(), ImageReader(self.bit_depth, skip_unreadable)
        fitted.examples("be reviewed")
        if not (listed := [] if unlabelled is None else read_unlabelled(unlabelled, reader)):
            return reviewed(fitted, self.files)
        rows = fitted.rows(self._embed_all(listed, previewer := Previewer(reader)))
        return reviewed(fitted, [*self.files, *paths_among(listed)], (rows, previewer.previews()))

    def stream_proba(self, images: ImagesLike) -> Iterator[np.ndarray]:
        """Yield `predict_proba` of `images`, a batch at a time. Each image is shrunk before the next is read."""
        for probabilities, _ in self._answers(self._fitted(), images):
            yield probabilities

    def stream_with_familiarity(self, images: ImagesLike) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `predict_proba` and `familiarity` of `images`, a batch at a time, from one reading of each image."""
        yield from self._answers(self._fitted(), images, with_familiarity=True)

    def to_module(self) -> nn.Module:
        """The preprocessing, backbone and head as one module of its own, in eval mode.

        Returns:
            A module from (n, height, width, 3) uint8 RGB pixels, of any height and width, to (n, classes)
            probabilities and (n,) familiarity.
        """
        return export.Graph(self._embedder, self._fitted())

    def export(self, path: PathLike) -> Path:
        """Write `to_module` as one graph, with the class names in its metadata, and check it against `predict_proba`.

        Args:
            path: Ends in `.onnx`, which needs the `onnx` extra, or in `.pt2`, for `torch.export.load`.

        Returns:
            The file's path.
        """
        out = claim(path, "export", self.files)
        export.write(out, self.to_module(), self.classes_.tolist(), self.method.name, self.predict_proba, self.files)
        return out

    def save(self, path: PathLike, *, with_backbone: bool = False) -> None:
        """Store the classifier. Its examples' names and thumbnails go apart, to `PATH.private`, for `review` alone.

        Args:
            path: The file to write.
            with_backbone: Also store a timm or Hugging Face backbone, so that the file loads offline. One from
                `train` or `distill` is always stored.
        """
        require_storable(fitted := self._fitted())
        files = {(path := claim(path, "classifier", self.files)): self._content(fitted, with_backbone)}
        if fitted.previews and any(fitted.previews.names) and not is_stream(path):
            private = PreviewsFile.header() | {"keys": fitted.keys, "previews": dict(fitted.previews)}
            files[claim(private_path(path), PreviewsFile.KIND, self.files)] = private
        write_tensors_together(files)

    @classmethod
    def load(
        cls,
        path: PathLike,
        backbone: BackboneLike | Sequence[BackboneLike] | None = None,
        transform: Transform | None = None,
        *,
        method: MethodLike | None = None,
        device: DeviceLike = None,
    ) -> Self:
        """Read a classifier that `save` wrote. No code in the file is run.

        Args:
            path: The file.
            backbone: Your own network again, if it was fitted on one. It is checked against a fingerprint.
            transform: Your own transform again, which is checked too.
            method: Your own method again.
            device: By default the best one present.

        Returns:
            The classifier.
        """
        file = ClassifierFile.read(path := user_path(path))
        sources = [] if backbone is None else listed_backbones(backbone)
        given = None if backbone is None else as_backbones(sources, transform, device)
        model = cls.__new__(cls)
        model._restore(file, path, given, transform, method, device)
        model._own_networks = _modules_among(sources)
        if model._state is None:
            raise file.damaged(path, "it holds no fit")
        if model._state.keys is not None and model._state.previews is None:
            model._state = model._state.model_copy(update={"previews": read_previews(path, model._state.keys)})
        return model

    def _fitted(self, error: type[Exception] = UserError) -> Fitted:
        if self._state is None:
            raise error("The classifier is not fitted yet. Call fit first.")
        return self._state

    def _learn(self, task: Task, keys: Tensor, sketches: Tensor, **fields: Any) -> None:
        groups = image_groups(task, keys, sketches)
        self._state = Fitted.of(self.method, task, groups, support=task, keys=keys, sketches=sketches, **fields)

    def _batches(
        self, embedder: Embedder, images: Iterable[Any], read: Callable[[Any], Pixels]
    ) -> Iterator[list[Embedding]]:
        remaining = map(read, images)
        for first in remaining:
            embeddings = embedder.embed(chain([first], islice(remaining, self.batch_size - 1)))
            for features in (part for embedding in embeddings for part in (embedding.final, *embedding.views)):
                require_finite(features, "The images' features")
            yield embeddings

    def _embed_all(self, images: Sequence[Any], read: Callable[[Any], Pixels]) -> list[Embedding]:
        batches = self._batches(self._embedder, progress(images, "embedding", unit="image"), read)
        return [Embedding.joined(parts) for parts in zip(*batches, strict=True)]

    def _answers(
        self,
        fitted: Fitted,
        images: ImagesLike,
        with_familiarity: bool = False,
        read: Callable[[Any], Pixels] | None = None,
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each batch's probabilities, and its familiarity or None."""
        familiarity, embedder = fitted.calibrated() if with_familiarity else None, self._embedder
        if fitted.tuned:  # it flatters its own support set, so familiarity comes from the untuned backbone
            embedder = Embedder([fitted.tuned, *(embedder.backbones if familiarity else [])])
        for embeddings in self._batches(embedder, each_image(images), read or ImageReader(self.bit_depth)):
            rows = [embedding.final for embedding in embeddings] if fitted.tuned else [fitted.rows(embeddings)]
            yield fitted.probabilities(rows[0]), familiarity and familiarity(rows[-1]).double().numpy(force=True)


def _modules_among(sources: Sequence[BackboneLike]) -> list[nn.Module]:
    return [source for source in sources if isinstance(source, nn.Module)]
