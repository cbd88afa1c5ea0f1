"""Predictions for many files, streamed into a CSV."""

import csv
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from url_models.classifier import THRESHOLD
from url_models.classifier.label_table import UNKNOWN_COLUMN
from url_models.classifier.model import FewShotClassifier
from url_models.classifier.sources import each_image
from url_models.data.domain import Pixels
from url_models.data.images import IMAGE_SUFFIXES, ImageReader, UnreadableImageError
from url_models.errors import UserError, warn
from url_models.progress import progress
from url_models.storage.reader import PathLike, user_path
from url_models.storage.writer import as_text, atomic, claim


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
        skip_unreadable: Only warn of the files that don't decode. Otherwise they are named in a `UserError`, once
            all the others are written.
        unknown: The label for images that look like none of the classes. It adds the columns `familiarity` and
            `unknown_label`, by which `add` passes over the rows that still have it.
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
    sources = [user_path(source) for source in ([images] if isinstance(images, str | os.PathLike) else images)]
    for source in sources:
        if not source.exists():
            raise UserError(f"{source} does not exist.")
    if Path(out).suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"The predictions are a CSV, and {out} names an image. Give an --out that ends in .csv.")
    files = list(each_image(sources))
    out = claim(out, "predictions", [*model.files, *files])
    fitted, reader = model._fitted(), ImageReader(model.bit_depth)
    paths: deque[Path] = deque()  # those decoded and not yet written
    faults: list[str] = []

    def decoded() -> Iterator[Pixels]:
        for path in progress(files, "predicting", unit="image"):
            try:
                pixels = reader(path)
            except UnreadableImageError as error:
                faults.append(error.fault)
            else:
                paths.append(path)
                yield pixels

    with atomic(out) as scratch, scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "confidence", *([] if unknown is None else ["familiarity", UNKNOWN_COLUMN])])
        for probabilities, familiarity in model._answers(fitted, decoded(), with_familiarity=unknown is not None):
            for row, label in enumerate(fitted.labels(probabilities, familiarity, unknown, threshold)):
                more = [] if unknown is None else [f"{familiarity[row]:.6f}", as_text(unknown)]
                writer.writerow([as_text(paths.popleft()), as_text(label), f"{probabilities[row].max():.6f}", *more])
        named = " ".join(faults[:5]) + f" So it is with {len(faults) - 5} more." * (len(faults) > 5)
        if faults and len(faults) == len(files) and not skip_unreadable:  # any earlier predictions are kept
            raise UserError(f"{named} Convert it, or give other images.")
    if faults and not skip_unreadable:
        raise UserError(f"{named} The other {len(files) - len(faults)} predictions are in {out}.")
    if faults:
        warn(f"Skipped {len(faults)} unreadable image(s). {named}")
    return len(files) - len(faults)
