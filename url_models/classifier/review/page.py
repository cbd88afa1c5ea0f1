"""A review as one page. page.js lets a person correct labels in it, and saves the CSV that `add` reads."""

import base64
import hashlib
import io
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from url_models.classifier.labels.corrections import ACTION_COLUMN, KEY_COLUMN, key_cell
from url_models.classifier.labels.spelling import LIST_IN_A_CELL, MISSING_MARKS, SEPARATORS, Label, as_in_a_csv
from url_models.classifier.labels.targets import SeveralLabels
from url_models.classifier.review.findings import Example, Findings
from url_models.classifier.source import Source
from url_models.data.images import IMAGE_SUFFIXES
from url_models.errors import UserError
from url_models.storage.pages import rendered
from url_models.storage.reader import PathLike
from url_models.storage.writer import claim, write_text

_SHARP_SIDE, _MOST_SHARP = 448, 200  # twice a card's side, for dense screens. Further pictures are the thumbnails
_MOST_PAIRS, _MOST_IN_MATRIX, _MOST_CLASSES_IN_TABLE = 12, 60, 200


@dataclass
class Review(Findings):
    """What a classifier's `review` found. Each example has a `name`, `label`, `predicted` and `probability`.

    With several labels for each example, `label` and `predicted` are lists.

    Attributes:
        classes: The labels.
        counts: How many examples each class has.
        estimate: The classifier's `estimate_`.
        confusion: (classes, classes): how many held-out examples of the row's class got the column's. With several
            labels each, that is off the diagonal only where the row's was missed and the column's wrongly given.
        missed: (classes,): how many held-out examples of each class did not get it.
        added: (classes,): how many others got it.
        wrong_labels: Examples that look like another class, the likeliest mistake first.
        duplicates: Groups of examples that are copies or near-duplicates of each other.
        to_label: Unlabelled ones that are uncertain and stand for many others, the most useful first.
        examples: All the labelled ones.

    Examples:
        >>> import url_models as um
        >>> review = um.FewShotClassifier().fit("support/").review("new/")
        >>> review.save("review.html").name
        'review.html'
    """

    _source: Source[Any] = field(repr=False)
    _inputs: list[str] = field(repr=False)  # which the page may not replace

    def save(self, path: PathLike) -> Path:
        """Write it to `path` as one self-contained HTML page, which saves corrections for `add`. Return that path."""
        return _write_page(path, self)


class _Cards:
    """Collects what the script needs of each example, as the template shows them."""

    def __init__(self, review: Review) -> None:
        self.review, self.sharp = review, 0
        self.numbers: dict[tuple[int, str], int] = {}
        self.items: list[dict[str, Any]] = []

    def number(self, example: Example) -> int:
        """An example may be on several cards, which share its number."""
        if (identity := (example.key, example.name)) not in self.numbers:
            self.numbers[identity] = len(self.items)
            name, key = as_in_a_csv(example.path or example.name), key_cell(example.key)
            self.items.append({"name": name, "key": key, "labels": self.listed(example.label)})
        return self.numbers[identity]

    def listed(self, label: Label | list[Label] | None) -> list[str] | None:
        return None if label is None else list(map(as_in_a_csv, label if isinstance(label, list) else [label]))

    def picture(self, example: Example) -> str:
        picture = self._original(example) if self.sharp < _MOST_SHARP else None
        self.sharp += picture is not None
        (picture or example.thumbnail).save(buffer := io.BytesIO(), "JPEG", quality=85)  # type: ignore[union-attr]
        return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

    def _original(self, example: Example) -> Image.Image | None:
        """Return the image at a good size, if it is still at hand and still the same."""
        source = self.review._source
        item = self.review._originals.get(example.key, example.path if os.path.isfile(example.path) else None)
        with suppress(UserError):
            if item is not None and example.key in source.keys(pixels := source.read(item)):
                (picture := Image.fromarray(pixels)).thumbnail((_SHARP_SIDE, _SHARP_SIDE))
                return picture
        return None


def _write_page(path: PathLike, review: Review) -> Path:
    out = claim(path, "review", review._inputs)
    if out.suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"The review is a page, and {out} names an image. Give a name that ends in .html.")
    shown = {(example.key, example.name) for group in (review.wrong_labels, *review.duplicates) for example in group}
    others = [example for example in review.examples if (example.key, example.name) not in shown]
    cards = _Cards(review)
    state = {
        "identity": _identity(review),
        "heading": [review._source.column, "label", ACTION_COLUMN, KEY_COLUMN],
        "classes": list(map(as_in_a_csv, review.classes)),
        "multiLabel": isinstance(review._targets, SeveralLabels),
        "refused": _refused_labels(review),
        "items": cards.items,  # filled by the time that the template reaches its end
    }
    write_text(
        out,
        rendered(
            "classifier/review/page.html",
            review=review,
            measure=review._targets.measure,
            lacking=review._lacking,
            noun=review._source.noun,
            cards=cards,
            others=sorted(others, key=lambda example: str(example.label)),
            pairs=_confused_pairs(review.confusion),
            has_matrix=len(review.classes) <= _MOST_IN_MATRIX,
            most_rows=_MOST_CLASSES_IN_TABLE,
            state=state,
        ),
    )
    return out


def _identity(review: Review) -> str:
    """Return a name under which the browser keeps this page's changes. A page of other cards or labels has another."""
    groups = review.wrong_labels, review.to_label, *review.duplicates, review.examples
    cards = [[(example.key, example.name, example.label) for example in group] for group in groups]
    return hashlib.sha256(ascii(cards).encode()).hexdigest()[:32]


def _refused_labels(review: Review) -> list[dict[str, str]]:
    """Return the patterns of new labels that `add` would refuse, each with its reason."""
    rules = {
        f"^({'|'.join(map(re.escape, sorted(MISSING_MARKS)))})$": "That usually stands for a missing label",
        LIST_IN_A_CELL: "That looks like a list",
        r"^[_\s]*$": "A label needs some words",
    }
    if isinstance(review._targets, SeveralLabels):
        rules[SEPARATORS] = "Give one label at a time"
    if not isinstance(review.classes[0], str):
        rules[r"^(?!-?(0|[1-9]\d*)(\.\d+)?$)"] = "The classes are numbers"
    return [{"pattern": pattern, "reason": reason} for pattern, reason in rules.items()]


def _confused_pairs(confusion: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs with the most mistakes, either way. A pair's first class is the one more often mistaken."""
    totals = Counter[tuple[int, int]]()
    for row, column in np.argwhere(confusion).tolist():
        if row != column:
            is_leading = (confusion[row, column], column) > (confusion[column, row], row)
            totals[(row, column) if is_leading else (column, row)] += int(confusion[row, column])
    return [pair for pair, _ in totals.most_common(_MOST_PAIRS if len(confusion) <= _MOST_IN_MATRIX else 100)]
