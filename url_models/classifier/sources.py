"""Images and labels, from the forms in which users have them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from url_models.classifier.label_table import read_label_table
from url_models.classifier.labels import clean, given_labels, written_labels
from url_models.data.folders import class_folders, scan
from url_models.data.images import ImageLike, ImageReader, is_encoded
from url_models.errors import UserError, some_of
from url_models.methods.auto.unlabelled import evenly_thinned
from url_models.storage.reader import PathLike, user_path

ImagesLike = ImageLike | Iterable[ImageLike]


def each_image(images: ImagesLike) -> Iterator[Any]:
    """Yield one image, or those in a folder or a collection.

    An array of three dimensions is one image if it has channels.
    """
    if isinstance(images, str | os.PathLike):
        yield from scan(Path(images)).all_images() if Path(images).is_dir() else [images]
    elif isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3):
        single = images.ndim == 2 or images.shape[0 if isinstance(images, Tensor) else 2] in (1, 3, 4)
        yield from [images] if single else images
    elif isinstance(images, Image.Image) or is_encoded(images) or not isinstance(images, Iterable):
        yield images
    else:
        for image in images:
            yield from each_image(image) if isinstance(image, str | os.PathLike) else [image]


def paths_among(images: Iterable[Any]) -> list[str]:
    return [os.path.abspath(image) for image in images if isinstance(image, str | os.PathLike)]


def labelled(
    images: ImagesLike, labels: Any, reader: ImageReader, known: Sequence[Any] = (), literal: bool = False
) -> tuple[list[Any], np.ndarray]:
    """Return images and their labels: as given, or else from a folder or a CSV. `known` are a classifier's classes."""
    if labels is None:
        if not isinstance(images, str | os.PathLike):
            raise UserError("Give a folder with one folder per class, a CSV, or images together with their labels.")
        paths, texts = read_labelled(images, reader)
        return paths, np.array(written_labels(texts, known, literal, user_path(images)))
    listed, values = list(each_image(images)), given_labels(labels, known, literal)
    if values.shape != (len(listed),):
        raise UserError(
            f"Give one label for each of the {len(listed)} examples, but the labels have shape {values.shape}."
        )
    return listed, values


def read_labelled(source: PathLike, reader: ImageReader) -> tuple[list[Path], list[str]]:
    """Return the images and labels of a CSV or a folder. Each top-level folder is a class, whatever is nested in it."""
    path = user_path(source)
    if path.is_file():
        pairs = read_label_table(path)
    else:
        pairs = [(image, folder.name) for folder in class_folders(scan(path)) for image in folder.all_images()]
    if not all(clean(label) for _, label in pairs):
        raise UserError(f"A class folder in {path} has a blank name. Name it, or move it away.")
    classes, usable = {label for _, label in pairs}, reader.usable([image for image, _ in pairs])
    pairs = [(image, label) for image, label in pairs if image in usable]
    if lost := classes - {label for _, label in pairs}:
        raise UserError(f"No image of {some_of(sorted(lost))} is readable. Add one, or remove the class.")
    return [image for image, _ in pairs], [label for _, label in pairs]


def read_unlabelled(images: ImagesLike, reader: ImageReader) -> list[Any]:
    """Return at most 2,000 evenly spaced images."""
    listed = list(each_image(user_path(images) if isinstance(images, str | os.PathLike) else images))
    listed = [listed[place] for place in evenly_thinned(len(listed))]
    usable = reader.usable([Path(image) for image in listed if isinstance(image, str | os.PathLike)])
    return [image for image in listed if not isinstance(image, str | os.PathLike) or Path(image) in usable]
