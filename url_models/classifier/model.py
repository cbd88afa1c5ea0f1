"""FewShotClassifier."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from url_models.adaptation.head import numbered_labels, require_no_hindsight, require_use_for_unlabelled
from url_models.adaptation.method import Support
from url_models.adaptation.methods import MethodLike, as_method
from url_models.backbones.backbone import Backbone
from url_models.backbones.loading import BackboneLike, Transform, as_backbones
from url_models.backbones.loading import listed as listed_backbones
from url_models.backbones.stages import Viewing, viewing
from url_models.choices import DEFAULT_BACKBONE, RESIZES, THRESHOLD
from url_models.classifier import export, storage
from url_models.classifier.estimate import AccuracyEstimate
from url_models.classifier.examples import Examples, embed, embed_examples, framed
from url_models.classifier.fitted import Fitted
from url_models.classifier.learned import Learned
from url_models.classifier.review import Review, reviewed
from url_models.classifier.sources import ImagesLike, each_image, labelled, paths_among, read_pile
from url_models.data.images import read_image
from url_models.devices import DeviceLike
from url_models.errors import UserError, require_choice, some_of, warn
from url_models.files import PathLike, user_path
from url_models.limits import require_at_least
from url_models.outputs import claim
from url_models.progress import progress


class FewShotClassifier:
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
        classes_: After `fit`, the labels, in the order of `predict_proba`'s columns.
        estimate_: After `fit`, the cross-validated `accuracy` in percent, with its interval from `low` to `high`.
            None where the support set is too small, or the method adapts the backbone.

    Examples:
        >>> import url_models as um
        >>> model = um.FewShotClassifier().fit("support/")
        >>> model.predict("new/photo.png").shape, model.predict_proba("new/photo.png").sum().round(4).item()
        ((1,), 1.0)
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
        chosen, self.batch_size, self.bit_depth = as_method(method, **options), batch_size, bit_depth
        require_no_hindsight(chosen)
        sources = listed_backbones(backbone)
        is_own = transform or any(isinstance(each, Backbone) and not each.origin for each in sources)  # preprocessing
        self.resize = "backbone" if is_own and not (resize or image_size) else resize
        self.image_size = image_size
        self.backbone, *self._other_backbones = as_backbones(sources, transform, device)
        self.method = chosen.ready_for(self._framed())
        self._learned: Learned | None = None
        self._input_files: list[str] = []

    @property
    def backbones(self) -> list[Backbone]:
        """`backbone`, and any other teachers."""
        return [self.backbone, *self._other_backbones]

    @property
    def files(self) -> list[str]:
        """Those that it was made from, which no output may replace."""
        return [*(file for each in self.backbones for file in each.files), *self._input_files]

    def fit(
        self,
        images: ImagesLike,
        labels: Any = None,
        *,
        unlabelled: ImagesLike | None = None,
        skip_unreadable: bool = False,
    ) -> Self:
        """Learn the classes, in place of any learned before.

        Args:
            images: A folder with one folder for each class, a CSV of `path,label`, or the images themselves: paths,
                Pillow images, arrays, tensors, encoded bytes or open files.
            labels: One string or number for each image, where the images themselves are given.
            unlabelled: More images, of these classes or others, for `auto` and `whitened` to learn from too. Of more
                than 2,000, that many evenly spaced ones are used.
            skip_unreadable: Count and leave out the files of a folder or CSV that don't decode.

        Returns:
            The classifier itself.
        """
        if unlabelled is not None:
            require_use_for_unlabelled(self.method)
        listed, values = labelled(images, labels, skip_unreadable, self.bit_depth)
        numbered_labels(values, len(listed), self.backbone.device)  # to refuse bad ones before the work
        pile = [] if unlabelled is None else read_pile(unlabelled, skip_unreadable, self.bit_depth)
        viewers = [viewing(each, self.method.uses_views) for each in self._framed()]
        examples, pile_rows = embed_examples(viewers, listed, self.batch_size, self.bit_depth), None
        if pile:
            embedded = embed_examples(viewers, pile, self.batch_size, self.bit_depth)
            pile_rows = self.method.rows_of(embedded.features, embedded.views)
        self._learn(viewers, examples, values, pile_rows, listed)
        self._input_files = paths_among([images, *listed, *pile])
        return self

    def add(self, images: ImagesLike, labels: Any = None, *, skip_unreadable: bool = False) -> Self:
        """Learn from more examples, of known classes or new ones. Only the new images are embedded.

        Args:
            images: As in `fit`.
            labels: As in `fit`.
            skip_unreadable: As in `fit`.

        Returns:
            The classifier itself, as `fit` on the old and the new images together would leave it.
        """
        learned = self._fitted()
        if learned.tuned:
            raise UserError(f"{self.method.name} tuned the backbone on the old images. Fit again, on all the images.")
        old, old_labels = learned.support("take more examples")
        listed, values = labelled(images, labels, skip_unreadable, self.bit_depth)
        if listed:
            new = embed_examples(learned.viewers, listed, self.batch_size, self.bit_depth, first=len(old))
            all_labels = np.concatenate([self.classes_[old_labels.numpy(force=True)], self._like_classes(values)])
            self._learn(learned.viewers, Examples.joined([old, new]), all_labels, learned.pile)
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
        fitted = self._fitted().fitted
        if unknown is None:
            return self.classes_[
                np.concatenate([np.empty(0, int), *(each.argmax(1) for each in self.stream_proba(images))])
            ]
        fitted.require_free(unknown, threshold)
        parts = [
            fitted.or_unknown(probabilities.argmax(1), familiarity < threshold, unknown)
            for probabilities, familiarity in self.stream_with_familiarity(images)
        ]
        return np.concatenate(parts) if parts else self.classes_[:0]

    def predict_proba(self, images: ImagesLike) -> np.ndarray:
        """Each class's probability, given that the image is of one of them.

        Args:
            images: As in `predict`.

        Returns:
            (images, classes), with columns in the order of `classes_`.
        """
        rows = list(self.stream_proba(images))
        return np.concatenate([np.empty((0, len(self.classes_))), *rows])

    def familiarity(self, images: ImagesLike) -> np.ndarray:
        """How typical each image is of the known classes.

        Args:
            images: As in `predict`.

        Returns:
            (images,) from 0 to 1: about uniform on new images of the known classes, and small on others.
        """
        return np.concatenate([np.empty(0), *(each for _, each in self.stream_with_familiarity(images))])

    def score(self, images: ImagesLike, labels: Any = None, *, skip_unreadable: bool = False) -> float:
        """Measure the accuracy on labelled images that `fit` has not seen.

        Args:
            images: As in `fit`. Those of a class that it doesn't know count as wrong, with a warning.
            labels: As in `fit`.
            skip_unreadable: As in `fit`.

        Returns:
            The share that it labels rightly, from 0 to 1.
        """
        self._fitted()
        listed, values = labelled(images, labels, skip_unreadable, self.bit_depth)
        if not listed:
            raise UserError("There are no images to score.")
        values = self._like_classes(values)
        if strangers := set(values.tolist()) - set(self.classes_.tolist()):
            warn(f"The classifier doesn't know {some_of(sorted(strangers))}, whose images count as wrong.")
        return float(np.mean(self.predict(progress(listed, "predicting", unit="image")) == values))

    def review(self, unlabelled: ImagesLike | None = None, *, skip_unreadable: bool = False) -> Review:
        """Find what would improve the classifier.

        Args:
            unlabelled: Images from which to pick those most worth labelling next.
            skip_unreadable: Count and leave out those that don't decode.

        Returns:
            A `Review`, whose `save` writes a page.
        """
        learned = self._fitted()
        learned.support("be reviewed")
        listed = [] if unlabelled is None else read_pile(unlabelled, skip_unreadable, self.bit_depth)
        pile = embed_examples(learned.viewers, listed, self.batch_size, self.bit_depth) if listed else None
        return reviewed(learned, self.method, pile, [*self.files, *paths_among(listed)])

    def stream_proba(self, images: ImagesLike) -> Iterator[np.ndarray]:
        """`predict_proba` of `images`, a batch at a time. Each image is shrunk before the next is read."""
        learned = self._fitted()
        for (rows,) in self._stream_rows(images, [learned.predicting()]):
            yield learned.fitted.probabilities(rows)

    def stream_with_familiarity(self, images: ImagesLike) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`predict_proba` and `familiarity` of `images`, a batch at a time, from one reading of each image."""
        learned = self._fitted()
        familiarity = learned.fitted.calibrated()
        # A tuned backbone flatters its own support set, so familiarity comes from the untuned one.
        for rows in self._stream_rows(images, [learned.predicting(), *([learned.viewers] if learned.tuned else [])]):
            yield learned.fitted.probabilities(rows[0]), familiarity(rows[-1]).double().numpy(force=True)

    def to_module(self) -> nn.Module:
        """The preprocessing, backbone and head as one module of its own, in eval mode.

        Returns:
            A module from (n, height, width, 3) uint8 RGB pixels, of any height and width, to (n, classes)
            probabilities and (n,) familiarity.
        """
        return export.Graph(self._fitted(), self.method)

    def export(self, path: PathLike) -> Path:
        """Write `to_module` as one graph, with the class names in its metadata, and check it against `predict_proba`.

        Args:
            path: Ends in `.onnx`, which needs the `onnx` extra, or in `.pt2`, for `torch.export.load`.

        Returns:
            The file's path.
        """
        out = claim(path, "export", self.files)
        export.write(out, self.to_module(), self.classes_.tolist(), self.method.name, self.predict_proba)
        return out

    def save(self, path: PathLike, *, with_backbone: bool = False) -> None:
        """Store the classifier, with its support set's features, names and thumbnails.

        Args:
            path: The file to write.
            with_backbone: Also store a timm or Hugging Face backbone, so that the file loads offline. One from
                `train` or `distill` is always stored.
        """
        stored = storage.Stored(
            self.backbones, self.method, self._fitted(), self.bit_depth, self.resize, self.image_size
        )
        storage.write(claim(path, "classifier", self.files), stored, with_backbone)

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
        stored = storage.read(user_path(path), backbone, transform, method, device)
        model = cls(stored.backbones[0], bit_depth=stored.bit_depth, resize="backbone")
        model._other_backbones, model.method = stored.backbones[1:], stored.method
        model.resize, model.image_size = stored.resize, stored.image_size
        model._keep(stored.learned)
        return model

    def _framed(self) -> list[Backbone]:
        return [framed(each, self.resize, self.image_size) for each in self.backbones]

    def _fitted(self) -> Learned:
        if self._learned is None:
            raise UserError("The classifier is not fitted yet. Call fit first.")
        return self._learned

    def _keep(self, learned: Learned) -> None:
        self._learned, self.classes_, self.estimate_ = learned, learned.fitted.classes, learned.fitted.estimate

    def _learn(
        self,
        viewers: list[Viewing],
        examples: Examples,
        values: np.ndarray,
        pile: Tensor | None,
        images: Sequence[Any] = (),
    ) -> None:
        classes, numbers = numbered_labels(values, len(examples), self.backbone.device)
        support = Support(examples.features, numbers, len(classes), views=examples.views, unlabelled=pile)
        tuned, scorer = None, None
        if self.method.needs_images:
            support = support._replace(read=lambda: (read_image(each, self.bit_depth) for each in images))
            ((tuned, scorer),) = self.method.adapt([each.whole for each in viewers], [support])
        fitted = Fitted.of(self.method, self.method.task_of(support), examples.originals(numbers), classes, scorer)
        self._keep(Learned(viewers, tuned, fitted, examples, numbers, pile))

    def _like_classes(self, labels: np.ndarray) -> np.ndarray:
        known, given = self.classes_.tolist()[0], labels.tolist()[0]
        if isinstance(known, str) != isinstance(given, str):
            raise UserError(
                f"The classes are such as {known!r}, but these labels such as {given!r}. "
                "Give text for text, and numbers for numbers."
            )
        return labels

    def _stream_rows(self, images: ImagesLike, embedders: list[list[Viewing]]) -> Iterator[list[Tensor]]:
        """For each batch, the rows that each list of backbones makes of it."""
        remaining = each_image(images)
        for first in remaining:
            batch = chain([first], islice(remaining, self.batch_size - 1))
            if len(embedders) == 1:
                yield [self.method.rows_of(*embed(embedders[0], batch, self.bit_depth))]
            else:  # a tuned backbone and its original, neither of which has views
                yield embed([viewer for each in embedders for viewer in each], batch, self.bit_depth)[0]
