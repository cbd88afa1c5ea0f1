"""Image folders: [split/][group/]class/image."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from url_models.data.checksums import file_checksum
from url_models.data.domain import SPLITS, Domain, ImageClass, Pixels, splits_by_name
from url_models.data.images import IMAGE_SUFFIXES, ImageReader
from url_models.errors import UserError, some_of, warn
from url_models.storage.writer import is_stream

_SPLIT_FOLDERS = {
    **{split: split for split in SPLITS},
    "valid": "val",
    "validation": "val",
    "images_background": "train",
    "images_evaluation": "test",
}
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
_GROUPS_TO_SPLIT_WHOLE = 7  # with fewer, 15% is less than one group
_MOST_DEPTH, _MOST_VISITS = 64, 64  # of folders within folders, and of ways by links to one folder of images


def clean_name(path: Path) -> str:
    """macOS decomposes accents, and the same name must sort and split alike everywhere."""
    return unicodedata.normalize("NFC", path.name)


@dataclass
class Folder:
    path: Path
    images: list[Path]
    children: list["Folder"]  # only those with an image somewhere below
    empty: list[Path]

    @property
    def name(self) -> str:
        return clean_name(self.path)

    def all_images(self) -> Iterator[Path]:
        yield from self.images
        for child in self.children:
            yield from child.all_images()


def scan(path: Path) -> Folder:
    """The images below `path`, in an order that depends on their names alone."""
    if not path.is_dir():
        raise UserError(f"{path} is not a folder." if path.exists() else f"The folder {path} does not exist.")
    folder = _scan(path, frozenset(), Counter(), set())
    if not folder.images and not folder.children:
        raise UserError(f"The folder {path} holds no images (JPEG, HEIC, PNG, BMP, PPM, TIFF, WebP or GIF).")
    return folder


def _scan(path: Path, ancestors: frozenset[Path], visits: Counter[Path], barren: set[Path]) -> Folder:
    """Links can multiply the ways to a folder exponentially. So one without images is read once, and others counted."""
    folder, real = Folder(path, [], [], []), path.resolve()
    if real in barren:
        return folder
    visits[real] += 1
    if visits[real] > _MOST_VISITS:
        raise UserError(f"Links lead to {real} in more than {_MOST_VISITS} ways. Remove those that repeat it.")
    if len(ancestors) > _MOST_DEPTH:
        raise UserError(f"{path} lies more than {_MOST_DEPTH} folders deep. Move it away.")
    ancestors |= {real}
    for entry in sorted(path.iterdir(), key=lambda entry: clean_name(entry).rsplit(".", 1)):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if entry.is_dir():
            if entry.resolve() in ancestors:  # a link back up the tree
                continue
            child = _scan(entry, ancestors, visits, barren)
            if child.images or child.children:
                folder.children.append(child)
            else:
                folder.empty.append(entry)
        elif entry.suffix.lower() in IMAGE_SUFFIXES and not is_stream(entry):
            folder.images.append(entry)
    if not folder.images and not folder.children:
        barren.add(real)
    return folder


def class_folders(folder: Folder) -> list[Folder]:
    """The folder's children, with a warning for what belongs to none of them."""
    if not folder.children:
        raise UserError(f"{folder.path} holds images but no class folders. Put each class in a folder of its own.")
    if folder.images:
        warn(f"Ignoring images outside any class folder: {some_of(folder.images)}.")
    if folder.empty:
        warn(f"Ignoring folders with no images: {some_of(folder.empty)}.")
    return folder.children


def _split_folders(root: Folder) -> list[tuple[str | None, Folder]]:
    # A folder named "train" that holds images itself is a class of trains.
    named = [child for child in root.children if child.name.lower() in _SPLIT_FOLDERS and child.children]
    if not named:
        wrapper = len(root.children) == 1 and root.children[0].children  # as unpacking an archive leaves
        return _split_folders(root.children[0]) if wrapper else [(None, root)]
    if others := [child.name for child in class_folders(root) if child not in named]:
        raise UserError(
            f"{root.path} has the split folder {named[0].name!r} beside {some_of(others)}, which is not a split with "
            "class folders in it. Move that away, or give the path of one split."
        )
    return [(_SPLIT_FOLDERS[child.name.lower()], child) for child in named]


def _classes_in(split_folder: Folder) -> Iterator[tuple[str | None, Folder]]:
    children = class_folders(split_folder)
    parents = [child for child in children if child.children]
    for child in children:
        if not parents:
            yield None, child
        elif child.images or any(inner.children for inner in child.children):
            raise UserError(
                f"Can't tell the classes in {split_folder.path}: {parents[0].name!r} has folders of images in it, but "
                f"{child.name!r} is not a plain group of classes. Use [split/][group/]class/image throughout."
            )
        else:
            yield from ((child.name, inner) for inner in class_folders(child))


@dataclass(frozen=True)
class _FileReader:
    files: list[str]
    reader: ImageReader

    def __call__(self, numbers: Iterable[int]) -> Iterator[Pixels]:
        return (self.reader(self.files[number]) for number in numbers)

    def checksums(self, numbers: np.ndarray) -> list[int]:
        return [file_checksum(self.files[number]) for number in numbers]


def load_folder(path: Path, name: str, reader: ImageReader, unlabelled: bool = False) -> Domain:
    """Open a folder as a domain. `unlabelled` allows a folder of images with no class folders."""
    root = scan(path)
    labelled = bool(root.children) or not unlabelled
    found: list[tuple[str | None, str | None, Folder]] = [("train", None, root)]
    if labelled:
        found = [(split, *entry) for split, folder in _split_folders(root) for entry in _classes_in(folder)]
    names = [f"{group}/{folder.name}" if group else folder.name for _, group, folder in found]
    whole_groups = len({group for _, group, _ in found}) >= _GROUPS_TO_SPLIT_WHOLE
    units = [str(group) for _, group, _ in found] if whole_groups else names
    undeclared = splits_by_name(units)
    readable = reader.usable(list(root.all_images()))
    classes, files = [], []
    for (split, group, folder), class_name, unit in zip(found, names, units, strict=True):
        images = [str(image) for image in folder.images if image in readable]
        classes.append(ImageClass(class_name, split or undeclared[unit], len(images), group))
        files += images

    if not labelled and len(files) < 2:
        raise UserError(f"{path} has {len(files)} readable image(s), and a feature loss needs at least 2.")

    read = _FileReader(files, reader)
    everything = list(map(str, root.all_images()))
    return Domain(name, classes, read, declared_splits=found[0][0] is not None, files=everything, labelled=labelled)
