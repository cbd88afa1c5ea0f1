"""What the classifiers of images and of texts share: an embedder in front of a head, and examples that can change."""

import threading
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from url_models.backbones.embedder import Embedder
from url_models.backbones.text_side import NameFeatures
from url_models.classifier.crops import MOST_CROPPED
from url_models.classifier.duplicates import example_groups
from url_models.classifier.embedding import Batcher
from url_models.classifier.estimate import AccuracyEstimate
from url_models.classifier.examples import Examples
from url_models.classifier.fitted import Fitted
from url_models.classifier.head import require_use_for_unlabelled
from url_models.classifier.label_table import Held
from url_models.classifier.labels import has_several
from url_models.classifier.naming import ClassNames, Declared, NamesLike, class_names, declared_classes
from url_models.classifier.numbering import numbered
from url_models.classifier.previews import private_path, read_previews
from url_models.classifier.review import Review, reviewed
from url_models.classifier.saving import require_storable
from url_models.classifier.sources import Labelled, Source, labelled
from url_models.errors import UserError, some_of, warn
from url_models.methods.auto import Whitening
from url_models.methods.base import Method, Task
from url_models.methods.fitting import rows_for, task_for, tune_copy
from url_models.progress import progress
from url_models.storage.formats import PreviewsFile
from url_models.storage.reader import PathLike
from url_models.storage.writer import claim, is_stream, write_tensors_together


class Core:
    """A subclass says what its examples are and how names are read, and gives these flows their public names."""

    amp = False
    _declared: Declared | None = None  # None where names are not used

    def _begin(self, method: Method, embedder: Any, device: torch.device, files: Iterable[str]) -> None:
        self.method, self.batch_size, self._embedder, self._device = method, 32, embedder, device
        self._state: Fitted | None = None
        self._model_files, self._input_files = list(files), list[str]()
        self._changing = threading.Lock()  # without it, one of two threads' changes would be lost

    def _declare(self, names: NamesLike, method: Method) -> None:
        self._declared = declared_classes(names)
        if self._declared is not None:
            _require_own_head(method, "Names")

    def _source(self, skip_unreadable: bool = False) -> Source:
        raise NotImplementedError

    def _read_names(self, words: list[str]) -> NameFeatures:
        raise NotImplementedError

    def _takes_crops(self) -> bool:
        return False

    @property
    def classes_(self) -> np.ndarray:
        return np.asarray(self._fitted(AttributeError).classes)

    @property
    def estimate_(self) -> AccuracyEstimate | None:
        return self._fitted(AttributeError).estimate

    @property
    def thresholds_(self) -> np.ndarray | None:
        return self._fitted(AttributeError).thresholds

    @property
    def files(self) -> list[str]:
        """The files that it was made from, which no output may replace."""
        return [*self._model_files, *self._input_files]

    def _fitted(self, error: type[Exception] = UserError) -> Fitted:
        if self._state is None:
            raise error("The classifier is not fitted yet. Call fit first.")
        return self._state

    def _batcher(self, source: Source) -> Batcher:
        return Batcher(self._embedder, source, self.batch_size, self.amp)

    # Learning.

    def _fit(self, source: Source, inputs: Any, labels: Any, unlabelled: Any, literal: bool, multi_label: bool) -> None:
        if unlabelled is not None:
            require_use_for_unlabelled(self.method)
        given = labelled(source, inputs, labels, list(self._declared or ()), literal, multi_label)
        if given.multi_label:
            _require_own_head(self.method, "Several labels for an example")
            if self._declared is not None or unlabelled is not None:
                raise UserError(
                    "With several labels each, it learns from the examples alone. Give no names or unlabelled."
                )
        classes, numbers = numbered(given.labels, given.multi_label, self._declared, self._device)
        names = self._names(classes, self._declared, None)
        more = [] if unlabelled is None else source.unlabelled(unlabelled)
        with_crops = self._takes_crops() and not given.multi_label and len(given.items) <= MOST_CROPPED
        batcher, fields = self._batcher(source), dict[str, Any]()
        found = batcher.with_previews(given.items or [source.sample()], with_crops)  # with none, for the rows' widths
        layout = task_for(self.method, found.embeddings, numbers, len(classes))
        examples = found.as_examples(layout.features, given.labels, self.method.teachers)
        if not given.items:
            examples = examples.chosen([])
        if more:
            layout = layout._replace(unlabelled=rows_for(self.method, batcher.embeddings(more)))
        if self.method.needs_images:
            images, backbone = map(source.read, given.items), self._embedder.backbones[0]
            fields["tuned"], fields["scorer"] = tune_copy(self.method, backbone, images, numbers, len(classes))
        self._learn(examples, layout, given.multi_label, self._declared, names, **fields)
        self._input_files = _files_of(source, inputs, labels, given.items) + _files_of(source, unlabelled, None, more)

    def _add(self, source: Source, inputs: Any, labels: Any, literal: bool) -> None:
        with self._changing:
            fitted, old = self._changeable("take more examples")
            given = _labelled_for(fitted, source, inputs, labels, literal, held=set(old.keys.tolist()))
            if not given.items and not given.dropped:
                return
            examples = old.corrected(given)
            if unseen := [place for place, item in enumerate(given.items) if not isinstance(item, Held)]:
                with_crops = old.crops is not None and len(unseen) <= MOST_CROPPED
                found = self._batcher(source).with_previews(
                    [given.items[place] for place in unseen], with_crops, len(old)
                )
                new = found.as_examples(fitted.rows(found.embeddings), given.labels[unseen], self.method.teachers)
                examples = examples.without(examples.rows_with(found.keys.flatten().tolist())).followed_by(new)
            self._learn(examples, fitted.support, fitted.multi_label, fitted.declared, fitted.names)
            self._input_files += _files_of(source, inputs, labels, given.items)

    def _remove(self, source: Source, inputs: Any, classes: Any) -> None:
        if inputs is None and classes is None:
            raise UserError(f"Say which {source.noun}s or classes to remove.")
        with self._changing:
            fitted, examples = self._changeable("give up examples")
            gone = set() if classes is None else fitted.classes_among(classes)
            if inputs is not None:
                examples = examples.without(examples.rows_of(source, inputs))
            declared = fitted.declared and {
                label: words for label, words in fitted.declared.items() if label not in gone
            }
            examples = examples.without_classes(gone, fitted.multi_label)
            self._learn(examples, fitted.support, fitted.multi_label, declared, fitted.names)
            self._declared = declared

    def _changeable(self, purpose: str) -> tuple[Fitted, Examples]:
        if (fitted := self._fitted()).tuned:
            raise UserError(f"{self.method.name} tuned the backbone on the old images. Fit again, on all the images.")
        return fitted, fitted.examples(purpose)

    def _names(self, classes: Any, declared: Declared | None, earlier: ClassNames | None) -> ClassNames | None:
        if declared is None:
            return None
        return class_names(classes.tolist(), declared, self._read_names, self._device, earlier)

    def _learn(
        self,
        examples: Examples,
        layout: Any,
        multi_label: bool,
        declared: Declared | None,
        earlier_names: ClassNames | None,
        **fields: Any,
    ) -> None:
        """Replace the fit. `layout` is a `Task` with the rows' widths and any unlabelled rows."""
        if multi_label:
            examples = examples.with_copies_merged()
        classes, numbers = numbered(examples.labels, multi_label, declared, examples.rows.device)
        crops = examples.crops if len(examples) <= MOST_CROPPED else None
        task: Task = layout._replace(features=examples.rows, labels=numbers, classes=len(classes), crops=crops)
        fields |= {"support": task, "keys": examples.keys, "sketches": examples.sketches, "previews": examples.previews}
        names = self._names(classes, declared, earlier_names)
        groups = example_groups(task, examples.keys, examples.sketches)
        self._state = Fitted.of(self.method, task, groups, classes=classes, names=names, **fields)

    # Answering.

    def _answers(
        self, fitted: Fitted, inputs: Any, with_familiarity: bool = False, read: Callable[[Any], Any] | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each batch's probabilities, and its familiarity or None."""
        familiarity, source = fitted.calibrated() if with_familiarity else None, self._source()
        batcher = self._batcher(source)
        if fitted.tuned:  # it flatters its own support set, so familiarity comes from the untuned backbone
            untuned = self._embedder.backbones if familiarity else []
            batcher = replace(batcher, embedder=Embedder([fitted.tuned, *untuned]))
        for embeddings in batcher.batches(map(read or source.read, source.each(inputs))):
            rows = [embedding.final for embedding in embeddings] if fitted.tuned else [fitted.rows(embeddings)]
            yield fitted.probabilities(rows[0]), familiarity and familiarity(rows[-1]).double().numpy(force=True)

    def _predict(self, inputs: Any, unknown: Any, threshold: float) -> Any:
        fitted = self._fitted()
        if unknown is not None:
            fitted.require_free(unknown, threshold)
        answers = self._answers(fitted, inputs, with_familiarity=unknown is not None)
        parts = [fitted.labels(*answer, unknown, threshold) for answer in answers]
        if fitted.multi_label:
            return [list(own) for part in parts for own in part]
        return np.concatenate(parts) if parts else self.classes_[:0]

    def _probabilities(self, inputs: Any) -> np.ndarray:
        fitted = self._fitted()
        parts = (probabilities for probabilities, _ in self._answers(fitted, inputs))
        return np.concatenate([np.empty((0, len(fitted.classes))), *parts])

    def _familiarity(self, inputs: Any) -> np.ndarray:
        answers = self._answers(self._fitted(), inputs, with_familiarity=True)
        return np.concatenate([np.empty(0), *(scores for _, scores in answers)])

    def _right_answers(self, source: Source, inputs: Any, labels: Any, literal: bool) -> list[bool]:
        """Say whether each item gets its label, or all its labels and no other."""
        fitted, plural = self._fitted(), f"{source.noun}s"
        given = _labelled_for(fitted, source, inputs, labels, literal)
        if not given.items:
            raise UserError(f"There are no {plural} to score.")
        held, keys = set([] if fitted.keys is None else fitted.keys.tolist()), []

        def read(item: Any) -> Any:
            keys.append(source.keys(content := source.read(item)))
            return content

        truths = [set(own) if fitted.multi_label else {own} for own in given.labels.tolist()]
        if strangers := set().union(*truths) - set(fitted.classes.tolist()):
            warn(f"The classifier doesn't know {some_of(sorted(strangers))}, whose {plural} count as wrong.")
        answers = self._answers(fitted, progress(given.items, "predicting", unit=source.noun), read=read)
        found = [own for answer in answers for own in fitted.labels(*answer, None, 0).tolist()]
        if seen := sum(not held.isdisjoint(own) for own in keys):
            warn(f"The classifier was fitted on {seen} of these {len(keys)} {plural}, so new ones will score lower.")
        if not fitted.multi_label:
            return [{own} == truth for own, truth in zip(found, truths, strict=True)]
        merged: dict[int, tuple[set[Any], set[Any]]] = {}  # an image may lie in the folder of each of its labels
        for own_keys, own, truth in zip(keys, found, truths, strict=True):
            merged.setdefault(own_keys[0], (set(own), set()))[1].update(truth)
        return [own == truth for own, truth in merged.values()]

    def _review(self, source: Source, unlabelled: Any) -> Review:
        fitted = self._fitted()
        fitted.examples("be reviewed")
        if not (items := [] if unlabelled is None else source.unlabelled(unlabelled)):
            return reviewed(fitted, source, self.files)
        found = self._batcher(source).with_previews(items)
        pool = found.as_examples(fitted.rows(found.embeddings), np.full(len(items), None), self.method.teachers)
        return reviewed(fitted, source, [*self.files, *_files_of(source, unlabelled, None, items)], (pool, items))

    # Storing.

    def _save(self, path: PathLike, kind: str, content: Callable[[Fitted], dict[str, Any]]) -> None:
        require_storable(fitted := self._fitted())
        files = {(path := claim(path, kind, self.files)): content(fitted)}
        if fitted.previews and any(fitted.previews.names) and not is_stream(path):
            private = PreviewsFile.header() | {"keys": fitted.keys, "previews": dict(fitted.previews)}
            files[claim(private_path(path), PreviewsFile.KIND, self.files)] = private
        write_tensors_together(files)

    def _take_previews(self, path: Path) -> None:
        if (fitted := self._fitted()).keys is not None and fitted.previews is None:
            self._state = fitted.model_copy(update={"previews": read_previews(path, fitted.keys)})


def _require_own_head(method: Method, feature: str) -> None:
    if not isinstance(method, Whitening):
        raise UserError(f"{feature} need the method auto or whitened, but it is {method.name}.")


def _labelled_for(
    fitted: Fitted, source: Source, inputs: Any, labels: Any, literal: bool, held: Container[int] = ()
) -> Labelled:
    """Return examples whose labels are of the fit's own kind, and are spelled as its classes are."""
    if has_several(labels) and not fitted.multi_label:
        raise UserError("This classifier gives one label to each example. For several, fit it again with lists.")
    return labelled(source, inputs, labels, fitted.classes.tolist(), literal, fitted.multi_label, held)


def _files_of(source: Source, inputs: Any, labels: Any, items: Iterable[Any]) -> list[str]:
    """With no labels beside them, a string of `inputs` names a file, even where other strings are texts."""
    if labels is None and isinstance(inputs, str):
        inputs = Path(inputs)
    return source.files_among([*(inputs if isinstance(inputs, list | tuple) else [inputs]), *items])
