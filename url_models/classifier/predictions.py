"""Predictions for many files or texts, streamed into a CSV."""

import csv
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from url_models.classifier import THRESHOLD
from url_models.classifier.copies import Copier
from url_models.classifier.core import Core
from url_models.classifier.fitted import Fitted
from url_models.classifier.label_table import UNKNOWN_COLUMN
from url_models.data.images import IMAGE_SUFFIXES, UnreadableImageError
from url_models.errors import UserError, warn
from url_models.progress import progress
from url_models.storage.reader import PathLike, user_path
from url_models.storage.writer import as_text, atomic, claim


def write_predictions(
    model: Core,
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
    fitted, source = model._fitted(), model._source()
    if unknown is not None:
        model._predict([], unknown, threshold)  # to refuse bad ones now
    inputs = [user_path(path) for path in ([images] if isinstance(images, str | os.PathLike) else images)]
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
    if Path(out).suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"The predictions are a CSV, and {out} names an image. Give an --out that ends in .csv.")
    if copy_to is not None and source.noun != "image":
        raise UserError("Only images can be copied into folders. Leave out --copy-to.")
    items = list(source.each(inputs))
    out = claim(out, "predictions", [*model.files, *source.files_among([*inputs, *items])])
    copier = None if copy_to is None else Copier(copy_to, [*fitted.classes.tolist(), *filter(None, [unknown])], inputs)
    waiting: deque[Any] = deque()  # those read and not yet written
    faults: list[str] = []

    def contents() -> Iterator[Any]:
        for item in progress(items, "predicting", unit=source.noun):
            try:
                content = source.read(item)
            except UnreadableImageError as error:
                faults.append(error.fault)
            else:
                waiting.append(item)
                yield content

    with atomic(out) as scratch, scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer, more = csv.writer(file), [] if unknown is None else ["familiarity", UNKNOWN_COLUMN]
        writer.writerow([source.column, "label", "confidence", *more])
        answers = model._answers(fitted, contents(), with_familiarity=unknown is not None, read=lambda content: content)
        for probabilities, familiarity in answers:
            for row, labels in enumerate(fitted.labels(probabilities, familiarity, unknown, threshold)):
                item, more = waiting.popleft(), [] if unknown is None else [f"{familiarity[row]:.6f}", as_text(unknown)]
                for label, confidence in _with_confidence(fitted, labels, probabilities[row]):
                    writer.writerow([as_text(item), as_text(label), f"{confidence:.6f}", *more])
                    if copier and label != "":
                        copier.copy(item, label)
        named = " ".join(faults[:5]) + f" So it is with {len(faults) - 5} more." * (len(faults) > 5)
        if faults and len(faults) == len(items) and not skip_unreadable:  # any earlier predictions are kept
            raise UserError(f"{named} Convert it, or give other images.")
    if faults and not skip_unreadable:
        raise UserError(f"{named} The other {len(items) - len(faults)} predictions are in {out}.")
    if faults:
        warn(f"Skipped {len(faults)} unreadable image(s). {named}")
    return len(items) - len(faults)


def _with_confidence(fitted: Fitted, labels: Any, probabilities: np.ndarray) -> list[tuple[Any, float]]:
    if not fitted.multi_label:
        return [(labels, probabilities.max())]
    given = probabilities[probabilities >= fitted.thresholds]
    return list(zip(labels, given, strict=True)) or [("", np.prod(1 - probabilities))]
