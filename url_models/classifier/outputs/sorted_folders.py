"""Sorting images into a folder for each label."""

import filecmp
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from url_models.errors import UserError
from url_models.storage.reader import PathLike
from url_models.storage.writer import claim_folder

# What some file system forbids, a leading dot, which hides a folder or climbs out, and Windows' devices.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^\.|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).', re.IGNORECASE)
_MOST_BYTES = 255  # of a name


class Copier:
    def __init__(self, root: PathLike, labels: Iterable[Any], inputs: Iterable[Path]) -> None:
        """Refuse, before any work, what could not be copied or would mix with the inputs."""
        self.root, labels_of = claim_folder(root, "copies"), defaultdict(list)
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

    def copy(self, image: Path, label: Any) -> None:
        """Copy the image, unless it is there already. If another has its name, it gets a number."""
        (folder := self.root / folder_name(label)).mkdir(parents=True, exist_ok=True)
        for number in count(1):
            target = folder / (image.name if number == 1 else f"{image.stem} ({number}){image.suffix}")
            try:
                target.touch(exist_ok=False)
            except FileExistsError:
                if target.is_file() and filecmp.cmp(image, target, shallow=False):
                    return
                continue
            try:
                shutil.copyfile(image, target)
            except BaseException:
                target.unlink()
                raise
            return


def folder_name(label: Any) -> str:
    """Return the label, with what can't be in a folder's name percent-encoded."""
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", str(label))
