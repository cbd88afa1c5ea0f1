"""Predictions for many files, streamed into a CSV."""

import csv
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from url_models.choices import THRESHOLD
from url_models.classifier.model import FewShotClassifier
from url_models.classifier.sources import each_image
from url_models.data.domain import Pixels
from url_models.data.images import IMAGE_SUFFIXES, UnreadableImageError, read_image, warn_of_skipped
from url_models.errors import UserError
from url_models.files import PathLike, user_path
from url_models.outputs import as_text, atomic, claim
from url_models.progress import progress


def write_predictions(
    model: FewShotClassifier,
    images: Iterable[PathLike],
    out: PathLike,
    *,
    skip_unreadable: bool = False,
    unknown: str | None = None,
    threshold: float = THRESHOLD,
) -> int:
    """Classify any number of files into a CSV of `path,label,confidence`, holding one batch at a time.

    Args:
        model: A fitted classifier.
        images: Files, or folders of them.
        out: The CSV to write, in UTF-8.
        skip_unreadable: Count and leave out the files that don't decode.
        unknown: The label for images that look like none of the classes. It adds a `familiarity` column.
        threshold: The familiarity below which an image is `unknown`.

    Returns:
        How many rows were written.

    Examples:
        >>> import url_models as um
        >>> um.write_predictions(um.FewShotClassifier().fit("support/"), ["new/photo.png"], "predictions.csv")
        1
    """
    if unknown is not None:
        model.predict([], unknown=unknown, threshold=threshold)  # to refuse bad ones now
    sources = [user_path(each) for each in ([images] if isinstance(images, str | os.PathLike) else images)]
    for source in sources:
        if not source.exists():
            raise UserError(f"{source} does not exist.")
    if Path(out).suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"The predictions are a CSV, and {out} names an image. Give an --out that ends in .csv.")
    files = list(each_image(sources))
    out = claim(out, "predictions", [*model.files, *files])
    skipped: list[Path] = []
    paths: list[Path] = []  # those decoded and not yet written

    def decoded() -> Iterator[Pixels]:
        for path in progress(files, "predicting", unit="image"):
            try:
                pixels = read_image(path, model.bit_depth)
            except UnreadableImageError:
                if not skip_unreadable:
                    raise
                skipped.append(path)
            else:
                paths.append(path)
                yield pixels

    count = 0
    with atomic(out) as scratch, scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "confidence", *(["familiarity"] if unknown is not None else [])])
        for label, *numbers in _answers(model, decoded(), unknown, threshold):
            writer.writerow([as_text(paths.pop(0)), as_text(label), *(f"{each:.6f}" for each in numbers)])
            count += 1
    warn_of_skipped(skipped)
    return count


def _answers(
    model: FewShotClassifier, images: Iterator[Pixels], unknown: str | None, threshold: float
) -> Iterator[tuple[Any, ...]]:
    """Each image's label, its nearest class's probability and, with `unknown`, its familiarity."""
    if unknown is None:
        for probabilities in model.stream_proba(images):
            yield from zip(model.classes_[probabilities.argmax(1)], probabilities.max(1), strict=True)
        return
    for probabilities, familiarities in model.stream_with_familiarity(images):
        for row, familiarity in zip(probabilities, familiarities, strict=True):
            yield unknown if familiarity < threshold else model.classes_[row.argmax()], row.max(), familiarity
