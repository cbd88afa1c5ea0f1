"""Five data sets as their makers publish them, read as Meta-Dataset converts them (Triantafillou et al., ICLR 2020).

Like that conversion, this applies no EXIF rotation or colour profile, and compresses as JPEG whatever is not an RGB
JPEG already. Each class's images come in its order too, so a seed draws the same episodes as from its records.
"""

import io
import os
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import compress, filterfalse, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from url_models.data.checksums import file_checksum
from url_models.data.domain import Domain, Pixels
from url_models.data.meta_dataset_files import imagenet_duplicates, specification_of
from url_models.errors import UserError, first_line, some_of
from url_models.progress import progress
from url_models.storage.reader import read_json

_REMEDY = "Download and unpack it again."
_BOX_GROWTH = 1.2  # of the sides of COCO's boxes


class Found(NamedTuple):
    """What a download has of one class."""

    place: Path  # where its images should be, or the first that is missing
    size: int
    pixels: Callable[[np.ndarray], Iterator[Pixels]]  # of the images whose flag is set
    checksum: Callable[[], int]


Finder = Callable[[str], Found]  # by the class's name in Meta-Dataset


def open_published(name: str, folder: Path, split: str, download_to: Path) -> tuple[Domain, Finder]:
    """Return Meta-Dataset's classes and a way to their images, once those of `split` are known to be all there."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the one into which {name} was unpacked.")
    find, domain = PUBLISHED_SETS[name](folder, download_to), specification_of(name, download_to)
    wanted, faults = [domain.classes[number] for number in domain.class_numbers(split)], []
    for image_class in progress(wanted, f"counting {name}"):
        if (found := find(image_class.name)).size != image_class.size:
            faults.append(
                f"{image_class.name} has {found.size:,} of its {image_class.size:,} images (see {found.place})"
            )
    if faults:
        raise UserError(
            f"{folder} differs from the whole of {name} in {len(faults)} of {len(wanted)} classes: "
            f"{some_of(faults, 3)}. {_REMEDY}"
        )
    return domain, find


# Each data set's layout.


def _birds(folder: Path, download_to: Path) -> Finder:
    """Birds are not cropped to their boxes."""
    images = _located(folder, ["images", "CUB_200_2011/images"], "CUB_200_2011.tgz")
    return lambda name: _in_files(images / name, _listed(images / name, ".jpg"))


def _quickdraw(folder: Path, download_to: Path) -> Finder:
    root = _located(folder, ["numpy_bitmap", "."], "numpy_bitmap")

    def find(name: str) -> Found:
        rows, path = np.empty((0, 28, 28), np.uint8), root / f"{name}.npy"
        if path.exists():
            with _reading(path):
                rows = np.load(path, "r").reshape(-1, 28, 28)

        def pixels(wanted: np.ndarray) -> Iterator[Pixels]:
            return (_compressed(Image.fromarray(rows[number])) for number in np.flatnonzero(wanted))

        return Found(path, len(rows), pixels, partial(file_checksum, path))

    return find


def _fungi(folder: Path, download_to: Path) -> Finder:
    """Its own training and validation images are pooled. A class's name starts with its category's number."""
    root, files = _located(folder, ["images"], "fungi_train_val.tgz").parent, defaultdict(list)
    for part in ("train.json", "val.json"):
        with _reading(path := _located(folder, [part], "train_val_annotations.tgz")):
            content = read_json(path, _REMEDY)
            category = {note["image_id"]: note["category_id"] for note in content["annotations"]}
            for image in content["images"]:
                files[category[image["id"]]].append(root / image["file_name"])

    def find(name: str) -> Found:
        own = files[int(name.partition(".")[0])]
        place = next(filterfalse(os.path.isfile, own), folder / "train.json")
        return _in_files(place, list(filter(os.path.isfile, own)))

    return find


def _coco(folder: Path, download_to: Path) -> Finder:
    """Each annotated object is an image: its box, grown about its centre."""
    images, boxes = _located(folder, ["train2017", "images/train2017"], "train2017.zip"), defaultdict(list)
    names = ["annotations/instances_train2017.json", "instances_train2017.json"]
    with _reading(path := _located(folder, names, "annotations_trainval2017.zip")):
        content = read_json(path, _REMEDY)
        classes = {category["id"]: category["name"] for category in content["categories"]}
        for note in content["annotations"]:
            boxes[classes[note["category_id"]]].append((images / f"{note['image_id']:012d}.jpg", note["bbox"]))
    exists, checksum_of = cache(os.path.isfile), cache(file_checksum)

    def find(name: str) -> Found:
        there = [(file, box) for file, box in boxes[name] if exists(file)]

        def pixels(wanted: np.ndarray) -> Iterator[Pixels]:
            for file, objects in groupby(compress(there, wanted), lambda pair: pair[0]):
                with _reading(file), Image.open(file) as image:
                    yield from [_compressed(image.crop(_grown(box, image.size))) for _, box in objects]

        place = next((file for file, _ in boxes[name] if not exists(file)), path)
        return Found(place, len(there), pixels, lambda: _joint([(checksum_of(file), box) for file, box in there]))

    return find


def _grown(box: Sequence[float], size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Grow (left, top, width, height), in which a pixel's centre is at a half, and return its edges in pixels."""
    starts, ends = [], []
    for start, length, side in zip(box[:2], box[2:], size, strict=True):
        start -= 0.5 * length * (_BOX_GROWTH - 1)
        starts.append(max(round(start - 0.5), 0))
        ends.append(min(round(start + length * _BOX_GROWTH - 0.5) + 1, side))
    return starts[0], starts[1], ends[0], ends[1]


def _imagenet(folder: Path, download_to: Path) -> Finder:
    """Its training images, with each class in a folder or still in its own archive."""
    root = _located(
        folder, ["ILSVRC/Data/CLS-LOC/train", "ILSVRC2012_img_train", "train", "."], "ILSVRC2012_img_train.tar"
    )
    duplicates = imagenet_duplicates(download_to)

    def find(name: str) -> Found:
        if not (archive := root / f"{name}.tar").is_file():
            return _in_files(
                root / name, [file for file in _listed(root / name, ".jpeg") if file.name not in duplicates]
            )
        with _reading(archive), tarfile.open(archive) as opened:
            by_name = {Path(member.name).name: member for member in opened if _is_image(Path(member.name), ".jpeg")}
        members = [by_name[file] for file in sorted(by_name.keys() - duplicates)]

        def pixels(wanted: np.ndarray) -> Iterator[Pixels]:
            with _reading(archive), tarfile.open(archive) as opened:
                for member in compress(members, wanted):
                    yield _decoded(opened.extractfile(member), archive / member.name)

        return Found(archive, len(members), pixels, partial(file_checksum, archive))

    return find


PUBLISHED_SETS = {
    "ilsvrc_2012": _imagenet,
    "cu_birds": _birds,
    "quickdraw": _quickdraw,
    "fungi": _fungi,
    "mscoco": _coco,
}


# What they share.


def _located(folder: Path, places: list[str], download: str) -> Path:
    """Return the first of these places that exists. `download` is what it comes from."""
    for path in (folder / place for place in places):
        if path.exists():
            return path
    raise UserError(f"{folder} has no {places[0]}. Download {download}, and unpack it there.")


def _is_image(path: Path, suffix: str) -> bool:
    return path.suffix.lower() == suffix and not path.name.startswith(".")


def _listed(folder: Path, suffix: str) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _is_image(path, suffix))


def _in_files(place: Path, files: list[Path]) -> Found:
    def pixels(wanted: np.ndarray) -> Iterator[Pixels]:
        return (_decoded(file, file) for file in compress(files, wanted))

    return Found(place, len(files), pixels, lambda: _joint(list(map(file_checksum, files))))


def _joint(checksums: list[Any]) -> int:
    return zlib.crc32(repr(checksums).encode())


def _decoded(file: Any, name: Path) -> Pixels:
    with _reading(name), Image.open(file) as image:
        return np.array(image) if (image.format, image.mode) == ("JPEG", "RGB") else _compressed(image)


def _compressed(image: Image.Image) -> Pixels:
    image.convert("RGB").save(buffer := io.BytesIO(), "JPEG")
    return np.array(Image.open(buffer))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Blame the file for any error within the block."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"{path} is cut short or damaged: {first_line(error)}. {_REMEDY}") from error
