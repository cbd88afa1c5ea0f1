"""A review as one page. review.js lets a person correct labels in it, and saves the CSV that label_table.py reads."""

import base64
import io
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from url_models.classifier.label_table import ACTION_COLUMN, KEY_COLUMN, key_cell
from url_models.classifier.labels import as_in_a_csv
from url_models.classifier.sources import Source
from url_models.data.images import IMAGE_SUFFIXES
from url_models.errors import UserError
from url_models.storage.pages import rendered
from url_models.storage.reader import PathLike
from url_models.storage.writer import claim, write_text

if TYPE_CHECKING:
    from url_models.classifier.review import Example, Review

_SHARP_SIDE, _MOST_SHARP = 448, 200  # twice a card's side, for dense screens. Further pictures are the thumbnails
_MOST_PAIRS, _MOST_IN_MATRIX = 12, 60


@dataclass
class Context:
    source: Source
    multi_label: bool
    lacking: str  # a warning, if the private file is missing
    inputs: list[str]
    originals: dict[int, Any]  # the unlabelled items, by key


class _Cards:
    """Collects what the script needs of each example, as the template shows them."""

    def __init__(self, context: Context) -> None:
        self.context, self.sharp = context, 0
        self.numbers: dict[tuple[int, str], int] = {}
        self.items: list[dict[str, Any]] = []

    def number(self, example: "Example") -> int:
        """An example may be on several cards, which share its number."""
        if (identity := (example.key, example.name)) not in self.numbers:
            self.numbers[identity] = len(self.items)
            name, key = as_in_a_csv(example.path or example.name), key_cell(example.key)
            self.items.append({"name": name, "key": key, "labels": self.listed(example.label)})
        return self.numbers[identity]

    def listed(self, label: Any) -> list[str] | None:
        return None if label is None else list(map(as_in_a_csv, label if self.context.multi_label else [label]))

    def picture(self, example: "Example") -> str:
        picture = self._original(example) if self.sharp < _MOST_SHARP else None
        self.sharp += picture is not None
        (picture or example.thumbnail).save(buffer := io.BytesIO(), "JPEG", quality=85)  # type: ignore[union-attr]
        return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

    def _original(self, example: "Example") -> Image.Image | None:
        """Return the image at a good size, if it is still at hand and still the same."""
        source = self.context.source
        item = self.context.originals.get(example.key, example.path if os.path.isfile(example.path) else None)
        with suppress(UserError):
            if item is not None and example.key in source.keys(pixels := source.read(item)):
                (picture := Image.fromarray(pixels)).thumbnail((_SHARP_SIDE, _SHARP_SIDE))
                return picture
        return None


def write_page(path: PathLike, review: "Review", context: Context) -> Path:
    out = claim(path, "review", context.inputs)
    if out.suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"The review is a page, and {out} names an image. Give a name that ends in .html.")
    shown = {(example.key, example.name) for group in (review.wrong_labels, *review.duplicates) for example in group}
    others = [example for example in review.examples if (example.key, example.name) not in shown]
    cards = _Cards(context)
    state = {
        "heading": [context.source.column, "label", ACTION_COLUMN, KEY_COLUMN],
        "classes": list(map(as_in_a_csv, review.classes)),
        "multiLabel": context.multi_label,
        "items": cards.items,  # filled by the time that the template reaches its end
    }
    write_text(
        out,
        rendered(
            "classifier/review.html",
            review=review,
            context=context,
            noun=context.source.noun,
            cards=cards,
            others=sorted(others, key=lambda example: str(example.label)),
            pairs=_confused_pairs(review.confusion),
            has_matrix=len(review.classes) <= _MOST_IN_MATRIX,
            state=state,
        ),
    )
    return out


def _confused_pairs(confusion: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs with the most mistakes, either way. A pair's first class is the one more often mistaken."""
    totals = Counter[tuple[int, int]]()
    for row, column in np.argwhere(confusion).tolist():
        if row != column:
            is_leading = (confusion[row, column], column) > (confusion[column, row], row)
            totals[(row, column) if is_leading else (column, row)] += int(confusion[row, column])
    return [pair for pair, _ in totals.most_common(_MOST_PAIRS if len(confusion) <= _MOST_IN_MATRIX else 100)]
