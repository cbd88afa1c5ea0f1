"""The classes' names: the words that each is read as, and their features."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import InstanceOf
from torch.nn import functional

from url_models.backbones.text_side import NameFeatures
from url_models.classifier.labels.spelling import Label, clean, given_labels, on_one_line
from url_models.errors import UserError
from url_models.methods.auto.names import NameLogits
from url_models.methods.scorers import AS_STATE
from url_models.storage.formats import Record

NamesLike = bool | Mapping[Any, str | None] | Iterable[str]
Declared = dict[Label, str]  # the classes that were given by name, with their words. They need no example
_SAME = 1 - 1e-5  # a cosine


class ClassNames(Record):
    declared: list[tuple[Any, str]]
    words: list[str]  # of each class, in order
    logits: Annotated[InstanceOf[NameLogits], *AS_STATE]


def declared_classes(names: NamesLike | None) -> Declared | None:
    """Check a `names` argument. The result is None if names are not to be used."""
    if names is None or isinstance(names, bool):
        return {} if names else None
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise UserError(f"names is True, a list of classes, or a dict of their descriptions, but got {names!r}.")
    pairs = list(names.items()) if isinstance(names, Mapping) else [(label, None) for label in names]
    for label, words in pairs:
        if words is not None and not isinstance(words, str):
            raise UserError(f"The description of {label!r} must be text, but is {words!r}.")
        if label is None or not clean(str(label)) or not _words_of(label if words is None else words):
            raise UserError(f"The class {label!r} has an empty name or description. Give it some words.")
    if len({isinstance(label, str) for label, _ in pairs}) > 1:
        raise UserError("The named classes mix text and numbers. Give one kind.")
    labels = given_labels([label for label, _ in pairs], (), literal=True).tolist()
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise UserError(f"The class {repeated[0]!r} is named twice. Give it once.")
    return {
        label: _words_of(label if words is None else words) for label, (_, words) in zip(labels, pairs, strict=True)
    }


def _words_of(name: Label) -> str:
    return on_one_line(str(name).replace("_", " "))


class Naming(NamedTuple):
    """How to get any classes' names. `read` loads the text model, and is called only for words that `earlier` lacks."""

    declared: Declared
    read: Callable[[list[str]], NameFeatures]
    earlier: ClassNames | None = None

    def of(self, classes: Sequence[Label], device: torch.device) -> ClassNames:
        return _class_names(classes, *self, device)

    def knowing(self, classes: Sequence[Label], device: torch.device) -> "Naming":
        """Read and check these classes' names now."""
        return self._replace(earlier=self.of(classes, device))


def _class_names(
    classes: Sequence[Label],
    declared: Declared,
    read: Callable[[list[str]], NameFeatures],
    earlier: ClassNames | None,
    device: torch.device,
) -> ClassNames:
    words = [declared.get(label) or _words_of(label) for label in classes]
    if "" in words:
        raise UserError(f"The class {classes[words.index('')]!r} has no words to read. Give it a description.")
    vectors, projection = {}, None
    if earlier:
        vectors, projection = dict(zip(earlier.words, earlier.logits.vectors, strict=True)), earlier.logits.projection
    if new := [name for name in dict.fromkeys(words) if name not in vectors]:
        found = read(new)
        vectors |= dict(zip(new, found.vectors.to(device), strict=True))
        projection = None if found.projection is None else found.projection.to(device)
    logits = NameLogits(torch.stack([vectors[name] for name in words]), projection)
    _require_distinct(classes, logits)
    return ClassNames(declared=list(declared.items()), words=words, logits=logits)


def _require_distinct(classes: Sequence[Label], logits: NameLogits) -> None:
    units = functional.normalize(logits.vectors)
    if len(pairs := ((units @ units.T).triu(1) > _SAME).nonzero()):
        first, second = (classes[place] for place in pairs[0].tolist())
        raise UserError(
            f"The model reads the names of {first!r} and {second!r} as the same. It may ignore case, punctuation and "
            "other alphabets. Give them descriptions that differ, as --class LABEL=WORDS or names={label: words}."
        )
