"""Images and labels, from the forms in which users have them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from url_models.adaptation.pile import evenly_thinned
from url_models.classifier.label_table import read_label_table
from url_models.data.folders import class_folders, scan
from url_models.data.images import ImageLike, is_encoded, readable_only
from url_models.errors import UserError, some_of
from url_models.files import PathLike, user_path

ImagesLike = ImageLike | Iterable[ImageLike]


def each_image(images: ImagesLike) -> Iterator[Any]:
    """One image, or those in a folder or a collection. An array of three dimensions is one image if it has channels."""
    if isinstance(images, str | os.PathLike):
        yield from scan(Path(images)).all_images() if Path(images).is_dir() else [images]
    elif isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3):
        single = images.ndim == 2 or images.shape[0 if isinstance(images, Tensor) else 2] in (1, 3, 4)
        yield from [images] if single else images
    elif isinstance(images, Image.Image) or is_encoded(images) or not isinstance(images, Iterable):
        yield images
    else:
        for each in images:
            yield from each_image(each) if isinstance(each, str | os.PathLike) else [each]


def paths_among(images: Iterable[Any]) -> list[str]:
    return [os.path.abspath(each) for each in images if isinstance(each, str | os.PathLike)]


def labelled(images: ImagesLike, labels: Any, skip_unreadable: bool, bit_depth: int | None) -> tuple[list[Any], Any]:
    """Images and an array of their labels: as given, or else from a folder of class folders, or a CSV."""
    if labels is None:
        if not isinstance(images, str | os.PathLike):
            raise UserError("Give a folder with one folder per class, a CSV, or images together with their labels.")
        images, labels = read_labelled(images, skip_unreadable, bit_depth)
    listed = list(each_image(images))
    values = np.asarray(labels.numpy(force=True) if isinstance(labels, Tensor) else labels)
    if values.shape != (len(listed),):
        raise UserError(
            f"Give one label for each of the {len(listed)} examples, but the labels have shape {values.shape}."
        )
    return listed, values


def read_labelled(source: PathLike, skip_unreadable: bool, bit_depth: int | None) -> tuple[list[Path], list[str]]:
    """Of a folder, each top-level folder is a class, whatever is nested in it."""
    path = user_path(source)
    if path.is_file():
        pairs = read_label_table(path)
    else:
        pairs = [(image, folder.name) for folder in class_folders(scan(path)) for image in folder.all_images()]
    if skip_unreadable:
        classes, readable = {label for _, label in pairs}, readable_only([image for image, _ in pairs], bit_depth)
        pairs = [pair for pair in pairs if pair[0] in readable]
        if lost := classes - {label for _, label in pairs}:
            raise UserError(f"No image of {some_of(sorted(lost))} is readable. Add one, or remove the class.")
    return [image for image, _ in pairs], [label for _, label in pairs]


def read_support(source: PathLike, skip_unreadable: bool, bit_depth: int | None) -> tuple[list[Path], list[str]]:
    images, labels = read_labelled(source, skip_unreadable, bit_depth)
    if len(set(labels)) < 2:
        raise UserError(f"{source} has only the class {labels[0]!r}, and a classifier needs at least 2.")
    return images, labels


def read_pile(images: ImagesLike, skip_unreadable: bool, bit_depth: int | None) -> list[Any]:
    """Those of the unlabelled images that are used."""
    listed = list(each_image(user_path(images) if isinstance(images, str | os.PathLike) else images))
    listed = [listed[place] for place in evenly_thinned(len(listed))]
    if not skip_unreadable:
        return listed
    readable = readable_only(map(Path, paths_among(listed)), bit_depth)
    return [each for each in listed if all(Path(path) in readable for path in paths_among([each]))]
