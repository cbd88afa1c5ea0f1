"""Images as a classifier's examples."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from url_models.backbones.checks import probe_image
from url_models.classifier.duplicates import key_of
from url_models.classifier.label_table import Entry, Held
from url_models.classifier.labels import clean
from url_models.classifier.previews import SIDE, Preview
from url_models.classifier.sources import Source
from url_models.classifier.tables import Table, image_table
from url_models.data.domain import Pixels
from url_models.data.folders import class_folders, scan
from url_models.data.images import ImageLike, ImageReader, is_encoded
from url_models.errors import UserError, some_of
from url_models.methods.auto.unlabelled import evenly_thinned
from url_models.storage.reader import user_path

ImagesLike = ImageLike | Iterable[ImageLike]


@dataclass
class ImageSource(Source):
    reader: ImageReader
    noun, column = "image", "path"

    def each(self, inputs: ImagesLike) -> Iterator[Any]:
        """Yield one image, or those in a folder or a collection.

        An array of three dimensions is one image if it has channels.
        """
        if isinstance(inputs, str | os.PathLike):
            yield from scan(Path(inputs)).all_images() if Path(inputs).is_dir() else [inputs]
        elif isinstance(inputs, np.ndarray | Tensor) and inputs.ndim in (2, 3):
            single = inputs.ndim == 2 or inputs.shape[0 if isinstance(inputs, Tensor) else 2] in (1, 3, 4)
            yield from [inputs] if single else inputs
        elif isinstance(inputs, Image.Image) or is_encoded(inputs) or not isinstance(inputs, Iterable):
            yield inputs
        else:
            for image in inputs:
                yield from self.each(image) if isinstance(image, str | os.PathLike) else [image]

    def unlabelled(self, inputs: ImagesLike) -> list[Any]:
        listed = list(self.each(user_path(inputs) if isinstance(inputs, str | os.PathLike) else inputs))
        listed = [listed[place] for place in evenly_thinned(len(listed))]
        usable = self.reader.usable([Path(path) for image in listed if (path := self.path_of(image))])
        return [image for image in listed if not (path := self.path_of(image)) or Path(path) in usable]

    def path_of(self, item: Any) -> str:
        return os.fspath(item) if isinstance(item, str | os.PathLike) else ""

    def read(self, item: Any) -> Pixels:
        return self.reader(item)

    def sample(self) -> Pixels:
        return probe_image()

    def preview(self, item: Any, content: Pixels, number: int) -> Preview:
        """An image that has no path is named by its number."""
        name, aspect = self.path_of(item), content.shape[1] / content.shape[0]
        thumbnail = np.array(Image.fromarray(content).resize((SIDE, SIDE), reducing_gap=3))
        keys = [key_of(content), key_of(thumbnail)]  # format 4 has only thumbnails to go by
        return Preview(name or f"image {number}", name and os.path.abspath(name), thumbnail, aspect, keys)

    def table(self, path: Path) -> Table:
        return image_table(path)

    def item_of(self, entry: Entry, table: Path) -> Path:
        """Find a named file from the table's folder or else, as `predict` writes names, from the current one."""
        spellings = (entry.name, entry.name.replace("\\", "/"))
        for path in (folder / spelling for folder in (table.parent, Path()) for spelling in spellings):
            if os.path.isfile(path):
                return path
        raise UserError(
            f"Line {entry.line} of {table} names {entry.name!r}, which is not a file. "
            "Paths start at the table's folder."
        )

    def in_folder(self, path: Path) -> list[tuple[Any, str]]:
        """Each top-level folder is a class, whatever is nested in it."""
        pairs = [(image, folder.name) for folder in class_folders(scan(path)) for image in folder.all_images()]
        if not all(clean(label) for _, label in pairs):
            raise UserError(f"A class folder in {path} has a blank name. Name it, or move it away.")
        return pairs

    def usable(self, pairs: list[tuple[Any, str]]) -> list[tuple[Any, str]]:
        usable = self.reader.usable(list(dict.fromkeys(image for image, _ in pairs if not isinstance(image, Held))))
        kept = [(image, label) for image, label in pairs if isinstance(image, Held) or image in usable]
        if lost := {label for _, label in pairs if label} - {label for _, label in kept}:
            raise UserError(f"No image of {some_of(sorted(lost))} is readable. Add one, or remove the class.")
        return kept
