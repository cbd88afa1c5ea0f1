"""Predictions for many files or texts, streamed into a CSV."""

import csv
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from url_models.classifier.fit.fitted import Answers, Fitted, Unknown
from url_models.classifier.labels.corrections import UNKNOWN_COLUMN
from url_models.classifier.outputs.sorted_folders import Copier
from url_models.classifier.source import Source
from url_models.data.images import IMAGE_SUFFIXES, UnreadableImageError
from url_models.errors import UserError, warn
from url_models.progress import progress
from url_models.storage.reader import PathLike, user_path
from url_models.storage.writer import as_text, atomic, claim


class Predictor(NamedTuple):
    """What this needs of a classifier."""

    fitted: Fitted
    source: Source[Any]
    answer: Callable[[Iterator[Any]], Iterator[Answers]]  # from what the source has read
    unknown: Unknown | None
    files: list[str]  # which the output may not replace


def write(
    predictor: Predictor, images: Iterable[PathLike], out: PathLike, skip_unreadable: bool, copy_to: PathLike | None
) -> int:
    """Do as `write_predictions` says."""
    fitted, source, answer, unknown, files = predictor
    inputs = [user_path(path) for path in ([images] if isinstance(images, str | os.PathLike) else images)]
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
    if Path(out).suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"The predictions are a CSV, and {out} names an image. Give an --out that ends in .csv.")
    if copy_to is not None and source.column != "path":
        raise UserError("Only images can be copied into folders. Leave out --copy-to.")
    items = list(source.each(inputs))
    out = claim(out, "predictions", [*files, *source.files_among(inputs, items)])
    copier = (
        None
        if copy_to is None
        else Copier(copy_to, [*fitted.classes.tolist(), *([unknown.label] if unknown else [])], inputs)
    )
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

    # Excel reads UTF-8 only after a byte order mark. Other readers trip on one, so plain ASCII has none.
    is_ascii = all(str(cell).isascii() for cell in (*items, *fitted.classes.tolist(), unknown and unknown.label))
    encoding = "utf-8" if is_ascii else "utf-8-sig"
    with atomic(out) as scratch, scratch.open("w", newline="", encoding=encoding, errors="backslashreplace") as file:
        writer, more = csv.writer(file), [] if unknown is None else ["familiarity", UNKNOWN_COLUMN]
        writer.writerow([source.column, "label", "confidence", *more])
        for answers in answer(contents()):
            given = answers.given.numpy(force=True)
            for row, labels in enumerate(fitted.targets.to_lists(fitted.labels(answers, unknown))):
                item, probabilities = waiting.popleft(), answers.probabilities[row]
                if unknown and answers.familiarity is not None:
                    more = [f"{answers.familiarity[row]:.6f}", as_text(unknown.label) * (labels == [unknown.label])]
                pairs = list(zip(labels, probabilities[given[row]], strict=True)) or [("", np.prod(1 - probabilities))]
                for label, confidence in pairs:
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
