"""A classifier is an encoder and a fit. Data goes down once: from a source, through the encoder, to the fit."""

import functools
import os
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np

from url_models.classifier import THRESHOLD
from url_models.classifier.encoder import Batching, Encoder
from url_models.classifier.fit.estimate import AccuracyEstimate, with_interval
from url_models.classifier.fit.examples import Examples
from url_models.classifier.fit.fitted import Answers, Fitted, require_no_hindsight, require_use_for_unlabelled
from url_models.classifier.fit.names import Declared, NamesLike, Naming, declared_classes
from url_models.classifier.labels.corrections import KnownExample
from url_models.classifier.labels.spelling import Label
from url_models.classifier.labels.targets import OneLabel, require_own_head, targets_for
from url_models.classifier.outputs import predictions, saving
from url_models.classifier.review.findings import Pool, findings
from url_models.classifier.review.page import Review
from url_models.classifier.source import Content, Item, Labelled, Source, as_path
from url_models.devices import DeviceLike
from url_models.errors import UserError, some_of, warn
from url_models.limits import require_at_least
from url_models.methods.base import Method
from url_models.methods.parsing import MethodLike, as_method
from url_models.progress import note, progress
from url_models.storage.formats import FitFile
from url_models.storage.reader import PathLike, read_tensors, user_path

Inputs = TypeVar("Inputs")  # one example, several, or where they are
Verb = TypeVar("Verb", bound=Callable[..., Any])


def _with_own_keyword(verb: Verb) -> Verb:
    """Let the first argument go by its kind's name too, as `images=` or `texts=`."""

    @functools.wraps(verb)
    def call(self: "Classifier[Any, Any]", *arguments: Any, **options: Any) -> Any:
        if f"{self.noun}s" in options:
            options["inputs"] = options.pop(f"{self.noun}s")
        return verb(self, *arguments, **options)

    return cast(Verb, call)


class Classifier(ABC, Generic[Inputs, Content]):
    """The verbs of every classifier. A subclass has a constructor, and says how its encoder is restored."""

    _SOURCE: ClassVar[Callable[..., Source[Any]]]  # from the options for reading
    _FILE: ClassVar[type[FitFile]]
    _encoder: Encoder[Content]
    _fit: Fitted | None = None
    _declared: Declared | None = None  # None where names are not used
    _input_files: Sequence[str] = ()
    _origin: saving.Version | None = None  # of the file that the fit came from
    batch_size, amp = 32, False

    def _configure(
        self, method: MethodLike, options: dict[str, Any], names: NamesLike, batch_size: int, amp: bool
    ) -> Method:
        """Check and keep a constructor's common arguments, before any network is loaded."""
        require_at_least(1, batch_size=batch_size)
        require_no_hindsight(chosen := as_method(method, **options))
        self.batch_size, self.amp, self._declared = batch_size, amp, declared_classes(names)
        if self._declared is not None:
            require_own_head(chosen, "Names")
        self._changing = threading.Lock()  # without it, one of two threads' changes would be lost
        return chosen

    @classmethod
    def from_names(
        cls, names: Iterable[str] | Mapping[Any, str], *, unlabelled: Inputs | None = None, **options: Any
    ) -> Self:
        """Make a classifier with no example at all. `add` brings examples later.

        Args:
            names: The classes, or a dict from each to its description.
            unlabelled: As in `fit`.
            **options: The constructor's own, such as `backbone`.

        Returns:
            A fitted classifier.
        """
        return cls(**options | {"names": names}).fit(cast(Inputs, []), [], unlabelled=unlabelled)

    @classmethod
    def read_examples(
        cls,
        path: PathLike,
        *,
        classes: Iterable[Label] = (),
        multi_label: bool = False,
        literal_labels: bool = False,
        **options: Any,
    ) -> tuple[list[Item], np.ndarray]:
        """List a folder of classes or a CSV as `fit` would, with no backbone. Use it to check or split your examples.

        Args:
            path: The folder or the CSV.
            classes: Labels whose spelling is to be followed.
            multi_label: As in `fit`.
            literal_labels: As in `fit`.
            **options: For images, `skip_unreadable` and `bit_depth`.

        Returns:
            The paths or the texts, and an array of their labels.
        """
        return cls._SOURCE(**options).labelled(
            path, None, targets_for(None, multi_label), list(classes), literal_labels
        )[:2]

    # What it is, and what it has learned.

    @property
    def noun(self) -> str:
        """What it classifies: `"image"` or `"text"`."""
        return self._encoder.source().noun

    @property
    def method(self) -> Method:
        """The method that fits its head."""
        return self._encoder.method

    @property
    def files(self) -> list[str]:
        """The files that it was made from, which no output may replace."""
        return [*self._encoder.files, *self._input_files]

    @property
    def classes_(self) -> np.ndarray:
        """The labels, in the order of `predict_proba`'s columns."""
        return self._fitted(AttributeError).classes

    @property
    def labels_(self) -> Any:
        """Its examples' labels, in the form that `predict` gives. None if it was saved without its examples."""
        examples = self._fitted(AttributeError).examples
        return None if examples is None else examples.targets.for_caller(examples.labels.copy())

    @property
    def unlabelled_count_(self) -> int:
        """How many unlabelled examples it learned from."""
        examples = self._fitted(AttributeError).examples
        return 0 if examples is None or examples.unlabelled is None else len(examples.unlabelled)

    @property
    def estimate_(self) -> AccuracyEstimate | None:
        """The cross-validated `accuracy` in percent, with its interval from `low` to `high`, and each class's `recall`.

        None where the examples are too few, or the method adapts the backbone.
        """
        return self._fitted(AttributeError).estimate

    @property
    def thresholds_(self) -> np.ndarray | None:
        """With several labels for each example, the probability from which each label is given. Otherwise None."""
        return self._fitted(AttributeError).thresholds

    # Learning.

    @_with_own_keyword
    def fit(
        self,
        inputs: Inputs,
        labels: Any = None,
        *,
        unlabelled: Inputs | None = None,
        multi_label: bool = False,
        skip_unreadable: bool = False,
        literal_labels: bool = False,
    ) -> Self:
        """Learn the classes, in place of any learned before.

        Args:
            inputs: The examples. With no `labels`, a CSV of them, or a folder with a folder of images for each class.
            labels: One string or number for each example. Or a list of them for each, which may be empty.
            unlabelled: More examples, of these classes or others, for `auto` and `whitened` to learn from too. Of more
                than 2,000, that many evenly spaced ones are used.
            multi_label: An example may be in several of the CSV's rows, or several folders. A blank label means none.
            skip_unreadable: Count and leave out the files of a folder or CSV that don't decode.
            literal_labels: Take a table's `a` and `A`, or `1` and `01`, as two classes, and `NA` or `nan` as one.

        Returns:
            The classifier itself.
        """
        encoder, targets, declared = self._encoder, targets_for(labels, multi_label), self._declared
        if unlabelled is not None:
            require_use_for_unlabelled(self.method)
        targets.fitter(self.method, with_extras=declared is not None or unlabelled is not None)
        source = encoder.source(skip_unreadable)
        given = source.labelled(inputs, labels, targets, list(declared or ()), literal_labels)
        # The classes and their names are checked before anything is embedded.
        classes, _ = targets.numbered(given.labels, declared or (), encoder.device)
        naming = (
            None if declared is None else Naming(declared, encoder.read_names).knowing(classes.tolist(), encoder.device)
        )
        more = source.unlabelled(unlabelled)
        examples, _ = encoder.examples(
            given.items, given.labels, targets, self._batching, isinstance(targets, OneLabel)
        )
        if more:
            examples = replace(examples, unlabelled=encoder.rows(more, self._batching))
        self._fit = Fitted.of(self.method, examples, naming, encoder.tune(map(source.read, given.items), examples))
        self._origin = None
        self._input_files = _files_of(source, inputs, labels, given) + source.files_among(as_path(unlabelled), more)
        return self

    @_with_own_keyword
    def add(
        self, inputs: Inputs, labels: Any = None, *, skip_unreadable: bool = False, literal_labels: bool = False
    ) -> Self:
        """Learn from more examples, of known classes or new ones. Only the new ones are embedded.

        An example that it has already takes its new label, unless a folder or a table would only undo a correction.

        Args:
            inputs: As in `fit`, or the corrections that a review page saved.
            labels: As in `fit`.
            skip_unreadable: As in `fit`.
            literal_labels: As in `fit`.

        Returns:
            The classifier itself, as `fit` on the old and the new examples together would leave it.
        """
        with self._changing:
            (fitted, old), source = self._changeable("take more examples"), self._encoder.source(skip_unreadable)
            known, held = fitted.classes.tolist(), set(old.keys.tolist())
            given = source.labelled(inputs, labels, old.targets, known, literal_labels, held)
            pairs = zip(given.items, old.targets.to_lists(given.labels), strict=True)
            examples = old.relabelled({item.key: own for item, own in pairs if isinstance(item, KnownExample)})
            examples = examples.without_dropped(given.dropped)
            examples = self._with_unseen(examples, given, defers_to_corrections=labels is None and not given.is_review)
            if labels is not None or not os.path.isdir(as_path(inputs)):  # so they are corrections
                examples = examples.overruling(old)
            if given.items or given.dropped:
                self._refit(fitted, examples, fitted.declared)
            note(self._fitted().examples_to("take more examples").changes_since(old))
            self._input_files = [*self._input_files, *_files_of(source, inputs, labels, given)]
        return self

    @_with_own_keyword
    def remove(self, inputs: Inputs | None = None, *, classes: Any = None) -> Self:
        """Take out examples or whole classes. Nothing is embedded.

        Args:
            inputs: As in `predict`. A file that was fitted on is found by its path, even if it is gone. Any other
                example is found by its content.
            classes: Labels.

        Returns:
            The classifier itself, as `fit` on the remaining examples would leave it.
        """
        if inputs is None and classes is None:
            raise UserError(f"Say which {self.noun}s or classes to remove.")
        with self._changing:
            fitted, examples = self._changeable("give up examples")
            gone = set() if classes is None else fitted.classes_among(classes)
            if inputs is not None:
                examples = examples.without(self._encoder.source().rows_among(examples, inputs))
            declared = fitted.declared and {
                label: words for label, words in fitted.declared.items() if label not in gone
            }
            self._refit(fitted, examples.without_classes(gone), declared)
        return self

    # Answering.

    @_with_own_keyword
    def predict(self, inputs: Inputs, *, unknown: Label | None = None, threshold: float = THRESHOLD) -> Any:
        """Label examples.

        Args:
            inputs: One example, several, a file of texts, or a folder, which stands for the images below it in the
                order of their names.
            unknown: A label for those that look like none of the classes. Without it, each gets the nearest class.
            threshold: The `familiarity` below which one is `unknown`. About that share of the known classes' examples
                is refused too.

        Returns:
            An (n,) array of labels. With several labels each, a list of lists.
        """
        fitted = self._fitted()
        refusal = fitted.unknown(unknown, threshold)
        answers = self._answers(fitted, self._contents(inputs), with_familiarity=refusal is not None)
        parts = [fitted.labels(batch, refusal) for batch in answers]
        return fitted.targets.for_caller(np.concatenate(parts) if parts else fitted.classes[:0])

    @_with_own_keyword
    def predict_proba(self, inputs: Inputs) -> np.ndarray:
        """Return each class's probability, given that the example is of one of them.

        With several labels each, each label has its own probability, and a row needn't sum to 1.

        Args:
            inputs: As in `predict`.

        Returns:
            (n, classes), with columns in the order of `classes_`.
        """
        fitted = self._fitted()
        parts = (batch.probabilities for batch in self._answers(fitted, self._contents(inputs)))
        return np.concatenate([np.empty((0, len(fitted.classes))), *parts])

    @_with_own_keyword
    def familiarity(self, inputs: Inputs) -> np.ndarray:
        """Measure how typical each example is of the known classes.

        Args:
            inputs: As in `predict`.

        Returns:
            (n,) from 0 to 1: about uniform on new examples of the known classes, and small on others.
        """
        (fitted := self._fitted()).require_familiarity()
        answers = self._answers(fitted, self._contents(inputs), with_familiarity=True)
        return np.concatenate([np.empty(0), *(batch.familiarity for batch in answers)])

    @_with_own_keyword
    def score(
        self, inputs: Inputs, labels: Any = None, *, skip_unreadable: bool = False, literal_labels: bool = False
    ) -> float:
        """Return the share, from 0 to 1, of these examples that it labels rightly. `measure` has the details."""
        found = self.measure(inputs, labels, skip_unreadable=skip_unreadable, literal_labels=literal_labels)
        return round(found.accuracy * found.tested / 100) / found.tested

    @_with_own_keyword
    def measure(
        self, inputs: Inputs, labels: Any = None, *, skip_unreadable: bool = False, literal_labels: bool = False
    ) -> AccuracyEstimate:
        """Measure the accuracy on labelled examples that `fit` has not seen.

        Args:
            inputs: As in `fit`. Those of a class that it doesn't know count as wrong, with a warning.
            labels: As in `fit`.
            skip_unreadable: As in `fit`.
            literal_labels: As in `fit`.

        Returns:
            The accuracy and its interval, as in `estimate_`. With several labels, all of an example's must be right.
        """
        fitted, source, plural = self._fitted(), self._encoder.source(skip_unreadable), f"{self.noun}s"
        targets, known, keys = fitted.targets, fitted.classes.tolist(), list[list[int]]()
        given = source.labelled(inputs, labels, targets, known, literal_labels)
        if not given.items:
            raise UserError(f"There are no {plural} to score.")
        truths = targets.to_lists(given.labels)
        if strangers := {label for own in truths for label in own} - set(known):
            warn(f"The classifier doesn't know {some_of(sorted(strangers))}, whose {plural} count as wrong.")

        def contents() -> Iterator[Content]:
            for item in progress(given.items, "predicting", unit=self.noun):
                keys.append(source.keys(content := source.read(item)))
                yield content

        found = [own for batch in self._answers(fitted, contents()) for own in targets.to_lists(fitted.labels(batch))]
        held = set() if fitted.examples is None else set(fitted.examples.keys.tolist())
        if seen := sum(not held.isdisjoint(own) for own in keys):
            warn(f"The classifier was fitted on {seen} of these {len(keys)} {plural}, so new ones will score lower.")
        tested = targets.as_examples([own[0] for own in keys], truths)
        shown = Counter(label for truth in tested.values() for label in set(truth))
        recalled = Counter(label for row, truth in tested.items() for label in set(truth) & set(found[row]))
        recall = {label: 100 * recalled[label] / shown[label] if shown[label] else None for label in known}
        return with_interval(sum(set(found[row]) == set(truth) for row, truth in tested.items()), len(tested), recall)

    def review(self, unlabelled: Inputs | None = None, *, skip_unreadable: bool = False) -> Review:
        """Find what would improve the classifier.

        Args:
            unlabelled: Examples from which to pick those most worth labelling next.
            skip_unreadable: Count and leave out those that don't decode.

        Returns:
            A `Review`, whose `save` writes a page.
        """
        fitted, source, pool = self._fitted(), self._encoder.source(skip_unreadable), None
        targets = fitted.examples_to("be reviewed").targets
        if items := source.unlabelled(unlabelled):
            pool = Pool(self._encoder.examples(items, np.full(len(items), None), targets, self._batching)[0], items)
        files = [*self.files, *source.files_among(as_path(unlabelled), items)]
        return Review(**vars(findings(fitted, pool)), _source=source, _inputs=files)

    # Storing.

    def save(self, path: PathLike, *, with_backbone: bool = False) -> None:
        """Store the classifier. Its examples' names, texts and thumbnails go apart, to `PATH.private`, for `review`.

        Args:
            path: The file to write.
            with_backbone: Also store a timm or Hugging Face backbone of images, so that the file loads offline. One
                from `train` or `distill` is always stored.
        """
        fitted = self._fitted()
        is_update = saving.is_update(path, self._origin)
        saving.save(path, self._FILE, self._encoder.stored(fitted, with_backbone), fitted, self.files)
        if is_update:
            self._origin = saving.version_of(path)

    def check_save(self, path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
        """Raise the error now, before any work, if `save` can't write `path` or would replace one of these `inputs`."""
        saving.claimed(path, self._FILE, [*self.files, *inputs])

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the classifier's file. What the caller gave as an object goes as it is."""
        fitted, own = self._fit, self._encoder.pickled(self._fit)
        attributes = {name: value for name, value in vars(self).items() if name == "_declared" or name[0] != "_"}
        state = own | saving.pickled(self._FILE, own["file"], self.method, fitted)
        return state | {"device": self._encoder.device, "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        file, method = saving.unpickled(self._FILE, state)
        given = {name: state[name] for name in ("networks", "transform", "device") if name in state}
        self._restore(file, saving.PICKLE, method, **given)
        vars(self).update(state["attributes"])

    @classmethod
    def _loaded(cls, file: FitFile, path: Path, method: MethodLike | None, amp: bool, **given: Any) -> Self:
        model = cls.__new__(cls)
        model._origin = saving.version_of(path)
        model._restore(file, path, saving.restored_method(file, method, path), **given)
        if model._fit is None:
            raise file.damaged(path, "it holds no fit")
        model._fit, model.amp = saving.with_previews(model._fit, path), amp
        return model

    def _restore(self, file: FitFile, path: Path, method: Method, **given: Any) -> None:
        self._encoder, self._fit = self._restored(file, path, method, **given)
        self._declared, self._changing = self._fit.declared if self._fit else None, threading.Lock()

    @classmethod
    @abstractmethod
    def _restored(cls, file: Any, path: Path, method: Method, **given: Any) -> tuple[Encoder[Content], Fitted | None]:
        """Rebuild the encoder and any fit. `given` has the `device`, and any `networks` and `transform`."""

    # What the verbs share.

    @property
    def _batching(self) -> Batching:
        return Batching(self.batch_size, self.amp)

    def _fitted(self, error: type[Exception] = UserError) -> Fitted:
        if self._fit is None:
            raise error("The classifier is not fitted yet. Call fit first.")
        return self._fit

    def _changeable(self, purpose: str) -> tuple[Fitted, Examples]:
        if (fitted := self._fitted()).tuned:
            raise UserError(f"{self.method.name} tuned the backbone on the old {self.noun}s. Fit again, on them all.")
        return fitted, fitted.examples_to(purpose)

    def _with_unseen(self, examples: Examples, given: Labelled, defers_to_corrections: bool) -> Examples:
        """Embed the given items that are not known by a key. Each takes the place of any true copy of itself."""
        if not (unseen := [place for place, item in enumerate(given.items) if not isinstance(item, KnownExample)]):
            return examples
        items, with_crops = [given.items[place] for place in unseen], examples.crops is not None
        new, keys = self._encoder.examples(
            items, given.labels[unseen], examples.targets, self._batching, with_crops, len(examples)
        )
        if stale := set(examples.overruled_among(new) if defers_to_corrections else []):
            names = some_of(new.previews.names[row] for row in sorted(stale))
            note(f"Keeping the earlier corrections of {names}. To undo one, use a review.")
        replaced = examples.rows_with(key for row, own in enumerate(keys) if row not in stale for key in own)
        return examples.without(replaced).followed_by(new.without(stale))

    def _refit(self, old: Fitted, examples: Examples, declared: Declared | None) -> None:
        naming = None if declared is None else Naming(declared, self._encoder.read_names, old.names)
        self._fit, self._declared = Fitted.of(self.method, examples, naming), declared

    def _contents(self, inputs: Inputs) -> Iterator[Content]:
        source = self._encoder.source()
        return map(source.read, source.each(inputs))

    def _answers(
        self, fitted: Fitted, contents: Iterator[Content], with_familiarity: bool = False
    ) -> Iterator[Answers]:
        for rows in self._encoder.query_rows(fitted, contents, self._batching, with_familiarity):
            yield fitted.answers(*rows)


def _files_of(source: Source[Any], inputs: Any, labels: Any, given: Labelled) -> list[str]:
    return source.files_among(as_path(inputs) if labels is None else inputs, given.items)


def load_classifier(
    path: PathLike, *, method: MethodLike | None = None, device: DeviceLike = None, amp: bool = False
) -> Classifier[Any, Any]:
    """Read a `FewShotClassifier` or a `TextClassifier`, whichever the file holds. No code in the file is run.

    Args:
        path: The file that `save` wrote.
        method: Your own method again, if it was fitted with one.
        device: By default the best one present.
        amp: Embed in bfloat16.

    Returns:
        The classifier.

    Examples:
        >>> import url_models as um
        >>> um.FewShotClassifier().fit("support/").save("classifier.pt")
        >>> um.load_classifier("classifier.pt").noun
        'image'
    """
    kinds = {kind._FILE.KIND: kind for kind in Classifier.__subclasses__()}
    content = read_tensors(path := user_path(path), FitFile.REMEDY)
    kind = kinds.get(str(content.get("kind")) if isinstance(content, dict) else "", kinds["classifier"])
    return kind._loaded(kind._FILE.parse(content, path), path, method, amp, device=device)


def write_predictions(
    model: Classifier[Any, Any],
    images: Iterable[PathLike],
    out: PathLike,
    *,
    skip_unreadable: bool = False,
    unknown: str | None = None,
    threshold: float = THRESHOLD,
    copy_to: PathLike | None = None,
) -> int:
    """Classify any number of files into a CSV of `path,label,confidence`, holding one batch at a time.

    With several labels for each image, each label has its own row, and an image with none has one with a blank label.

    Args:
        model: A fitted `FewShotClassifier`, or a `TextClassifier`, for which the first column is `text`.
        images: Files, or folders of them. For a `TextClassifier`, files of texts.
        out: The CSV to write, in UTF-8.
        skip_unreadable: Only warn of the files that don't decode. Otherwise they are named in a `UserError`, once
            all the others are written.
        unknown: The label for images that look like none of the classes. It adds the columns `familiarity` and
            `unknown_label`, by which `add` passes over the rows that still have it.
        threshold: The familiarity below which an image is `unknown`.
        copy_to: Also copy each image into its label's folder within this one. Nothing there is overwritten.

    Returns:
        How many images or texts were labelled.

    Examples:
        >>> import url_models as um
        >>> um.write_predictions(um.FewShotClassifier().fit("support/"), ["new/photo.png"], "predictions.csv")
        1
    """
    fitted = model._fitted()
    refusal = fitted.unknown(unknown, threshold)
    answer = functools.partial(model._answers, fitted, with_familiarity=refusal is not None)
    predictor = predictions.Predictor(fitted, model._encoder.source(), answer, refusal, model.files)
    return predictions.write(predictor, images, out, skip_unreadable, copy_to)
