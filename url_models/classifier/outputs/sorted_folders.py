"""Sorting images into a folder for each label."""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from url_models.classifier.labels.spelling import Label, folder_name
from url_models.errors import UserError
from url_models.storage.reader import PathLike
from url_models.storage.writer import atomic, claim_folder

_MOST_BYTES = 255  # of a name


class Copier:
    def __init__(self, root: PathLike, labels: Iterable[Label], inputs: Iterable[Path]) -> None:
        """Refuse, before any work, what could not be copied or would mix with the inputs."""
        self.root, labels_of = claim_folder(root, "copies"), defaultdict(list)
        # For each folder and name, an entry for each numbered file that has been seen: its digest, or else its number.
        self._namesakes = defaultdict[tuple[Path, str], set[bytes | int]](set)
        for path in inputs:
            if path.is_dir() and self.root.resolve().is_relative_to(path.resolve()):
                raise UserError(
                    f"{self.root} lies in {path}, so the copies would be taken for new images. Give another."
                )
        for label in labels:
            labels_of[(name := folder_name(label)).casefold()].append(label)
            if len(name.encode(errors="replace")) > _MOST_BYTES:
                raise UserError(f"The label {str(label)[:40]!r}… is too long for a folder's name. Shorten it.")
            claim_folder(self.root / name, "copies")
        if alike := [found for found in labels_of.values() if len(found) > 1]:
            raise UserError(f"The labels {alike[0][0]!r} and {alike[0][1]!r} could share a folder. Rename one.")

    def copy(self, image: Path, label: Label) -> None:
        """Copy the image, unless it is there already. If another has its name, it gets a number."""
        folder, digest = self.root / folder_name(label), _digest(image)
        taken = self._namesakes[folder, image.name]
        while digest not in taken:
            number = len(taken) + 1
            target = folder / (image.name if number == 1 else f"{image.stem} ({number}){image.suffix}")
            if not os.path.lexists(target):
                with atomic(target) as scratch:
                    shutil.copy2(image, scratch)
                taken.add(digest)
                return
            found = _digest(target) if target.is_file() else None
            taken.add(number if found is None or found in taken else found)


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
