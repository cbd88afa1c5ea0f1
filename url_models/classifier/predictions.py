"""Predictions for many files, streamed into a CSV."""

import csv
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from url_models.classifier.model import FewShotClassifier, each_image
from url_models.data.domain import Pixels
from url_models.data.images import IMAGE_SUFFIXES, UnreadableImageError, read_image, warn_of_skipped
from url_models.errors import UserError
from url_models.files import PathLike, user_path
from url_models.outputs import as_text, atomic, claim
from url_models.progress import progress


def write_predictions(
    model: FewShotClassifier, images: Iterable[PathLike], out: PathLike, *, skip_unreadable: bool = False
) -> int:
    """Write path, label and confidence for each file, or each image below a folder. Returns their number."""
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
        writer.writerow(["path", "label", "confidence"])
        for rows in model.stream_proba(decoded()):
            for row in rows:
                writer.writerow([as_text(paths.pop(0)), as_text(model.classes_[row.argmax()]), f"{row.max():.6f}"])
            count += len(rows)
    warn_of_skipped(skipped)
    return count
