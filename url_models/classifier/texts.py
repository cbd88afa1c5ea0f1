"""TextClassifier."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from url_models.backbones.backbone import fingerprint
from url_models.backbones.sentences import SentenceEmbedder
from url_models.backbones.text_side import NameFeatures
from url_models.classifier import DEFAULT_TEXT_BACKBONE, THRESHOLD
from url_models.classifier.core import Core
from url_models.classifier.fitted import Fitted
from url_models.classifier.head import require_no_hindsight
from url_models.classifier.naming import NamesLike
from url_models.classifier.review import Review
from url_models.classifier.saving import described, for_pickle, pickled_method, rebuilding, restored_method
from url_models.classifier.text_source import TextsLike, TextSource
from url_models.devices import DeviceLike
from url_models.errors import UserError
from url_models.limits import require_at_least
from url_models.methods.base import Method
from url_models.methods.learned_state import needs_state
from url_models.methods.parsing import MethodLike, as_method
from url_models.storage.formats import TextClassifierFile
from url_models.storage.reader import PathLike, user_path


class TextClassifier(Core):
    """A classifier of short texts from a few examples of each class. It works as `FewShotClassifier` does.

    Its methods take one text, several, or the `pathlib.Path` of a file: a CSV with a column headed `text`, or else a
    text on each line. It needs the `text` extra.

    Args:
        backbone: A sentence-transformers model's name or folder.
        method: As in `fit_head`, except those that tune a backbone or are trained with one.
        names: As in `FewShotClassifier`. The same model reads them.
        device: By default the best one present.
        batch_size: Texts embedded at once.
        amp: Embed in bfloat16.
        **options: The method's own.

    Attributes:
        classes_: As in `FewShotClassifier`.
        estimate_: As in `FewShotClassifier`.
        thresholds_: As in `FewShotClassifier`.

    Examples:
        >>> import url_models as um
        >>> model = um.TextClassifier().fit(["I was charged twice", "My parcel is late"], ["billing", "delivery"])
        >>> model.predict("Where is my parcel?").tolist()
        ['delivery']
    """

    __module__ = "url_models"  # so that a pickle names no private module

    def __init__(
        self,
        backbone: PathLike = DEFAULT_TEXT_BACKBONE,
        method: MethodLike = "auto",
        *,
        names: NamesLike = False,
        device: DeviceLike = None,
        batch_size: int = 32,
        amp: bool = False,
        **options: Any,
    ) -> None:
        require_at_least(1, batch_size=batch_size)
        require_no_hindsight(chosen := as_method(method, **options))
        if chosen.needs_images or chosen.needs_teachers or needs_state(chosen):
            raise UserError(f"{chosen.name} works only with backbones of images. Use another method, such as auto.")
        self._declare(names, chosen)
        self._assemble(backbone, chosen, device)
        self.batch_size, self.amp = batch_size, amp

    @classmethod
    def from_names(
        cls, names: Iterable[str] | Mapping[Any, str], *, unlabelled: TextsLike | None = None, **options: Any
    ) -> Self:
        """Make a fitted classifier from the classes' `names`, with any `unlabelled` texts and no example."""
        return cls(names=names, **options).fit([], [], unlabelled=unlabelled)

    def fit(
        self,
        texts: TextsLike,
        labels: Any = None,
        *,
        unlabelled: TextsLike | None = None,
        multi_label: bool = False,
        literal_labels: bool = False,
    ) -> Self:
        """Learn the classes, in place of any learned before.

        Args:
            texts: The texts or, with no `labels`, a CSV of `text,label`.
            labels: One string or number for each text. Or a list of them for each, which may be empty.
            unlabelled: More texts to learn from, or a file of them.
            multi_label: A text may be in several of the CSV's rows. A blank label means none.
            literal_labels: Take a table's `a` and `A`, or `1` and `01`, as two classes, and `NA` or `nan` as one.

        Returns:
            The classifier itself.
        """
        self._fit(self._source(), texts, labels, unlabelled, literal_labels, multi_label)
        return self

    def add(self, texts: TextsLike, labels: Any = None, *, literal_labels: bool = False) -> Self:
        """Learn from more examples, given as to `fit`, or from a review's corrections. Return the classifier."""
        self._add(self._source(), texts, labels, literal_labels)
        return self

    def remove(self, texts: TextsLike | None = None, *, classes: Any = None) -> Self:
        """Take out these examples, or whole `classes`, with no embedding. Return the classifier."""
        self._remove(self._source(), texts, classes)
        return self

    def predict(self, texts: TextsLike, *, unknown: Any = None, threshold: float = THRESHOLD) -> Any:
        """Return (texts,) labels, with any `unknown` where `familiarity` is below `threshold`. Or a list for each."""
        return self._predict(texts, unknown, threshold)

    def predict_proba(self, texts: TextsLike) -> np.ndarray:
        """Return (texts, classes) probabilities, with columns in the order of `classes_`."""
        return self._probabilities(texts)

    def familiarity(self, texts: TextsLike) -> np.ndarray:
        """Return (texts,) scores from 0 to 1: about uniform on new texts of the known classes, and small on others."""
        return self._familiarity(texts)

    def score(self, texts: TextsLike, labels: Any = None, *, literal_labels: bool = False) -> float:
        """Return the share of these examples, given as to `fit`, that it labels rightly."""
        return float(np.mean(self._right_answers(self._source(), texts, labels, literal_labels)))

    def review(self, unlabelled: TextsLike | None = None) -> Review:
        """Return a `Review` of the labels to check, and of the `unlabelled` texts that are most worth labelling."""
        return self._review(self._source(), unlabelled)

    def save(self, path: PathLike) -> None:
        """Store it at `path`, with the backbone's name. The texts go apart, to `PATH.private`, for `review` alone."""
        self._save(path, TextClassifierFile.KIND, self._content)

    @classmethod
    def load(
        cls,
        path: PathLike,
        backbone: PathLike | None = None,
        *,
        method: MethodLike | None = None,
        device: DeviceLike = None,
        amp: bool = False,
    ) -> Self:
        """Read the file that `save` wrote at `path`. Give a `backbone` that has moved, and a `method` of your own."""
        model, file = cls.__new__(cls), TextClassifierFile.read(path := user_path(path))
        model._restore(file, path, backbone, method, device)
        if model._state is None:
            raise file.damaged(path, "it holds no fit")
        model._take_previews(path)
        model.amp = amp
        return model

    def __getstate__(self) -> dict[str, Any]:
        attributes = {"batch_size": self.batch_size, "amp": self.amp, "_declared": self._declared}
        fitted = self._state
        return for_pickle(self._content(fitted), self.method, fitted) | {
            "device": self._device,
            "attributes": attributes,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        file = TextClassifierFile.parse(state["file"], "The pickle")
        self._restore(file, "The pickle", None, pickled_method(state), state["device"])
        vars(self).update(state["attributes"])

    def _assemble(self, backbone: PathLike, method: Method, device: DeviceLike) -> None:
        embedder = SentenceEmbedder(backbone, device)
        self._begin(method, embedder, embedder.device, embedder.files)

    def _content(self, fitted: Fitted | None) -> dict[str, Any]:
        backbone = {"backbone": self._embedder.name, "fingerprint": fingerprint(self._embedder.network)}
        return TextClassifierFile.header() | backbone | described(self.method, fitted)

    def _restore(
        self,
        file: TextClassifierFile,
        path: PathLike,
        backbone: PathLike | None,
        own_method: MethodLike | None,
        device: DeviceLike,
    ) -> None:
        self._assemble(backbone or file.backbone, restored_method(file, own_method, path), device)
        if fingerprint(self._embedder.network) != file.fingerprint:
            raise UserError(f"{path} was fitted on other weights: the backbone's fingerprint differs. Fit it again.")
        if file.fitted:
            with rebuilding(file, self.method, path):
                self._state = fitted = Fitted.restored(file.fitted, self.method, self._device)
                fitted.require_answers(fitted.rows(self._embedder.embed([self._source().sample()])))
            self._declared = fitted.declared

    def _source(self, skip_unreadable: bool = False) -> TextSource:
        return TextSource()

    def _read_names(self, words: list[str]) -> NameFeatures:
        return self._embedder.read_names(words)
