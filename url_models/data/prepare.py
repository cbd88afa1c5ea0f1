"""Folders, records and published data sets into stores."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from url_models.data import records
from url_models.data.checksums import file_checksum, image_checksums
from url_models.data.domain import Domain, Pixels
from url_models.data.images import ImageReader
from url_models.data.loading import DomainLike, load_domain, name_and_path, open_domain
from url_models.data.preprocessing import RESIZE_METHODS, Preprocessing
from url_models.data.published_sets import PUBLISHED_SETS, open_published
from url_models.data.specification import SPECIFICATION, read_specification
from url_models.data.store_writer import write_store
from url_models.data.torchvision_sets import load_torchvision
from url_models.errors import UserError, require_choice
from url_models.limits import require_at_least
from url_models.progress import progress
from url_models.storage.reader import PathLike, user_path
from url_models.storage.writer import claim_folder


class _ClassReader(NamedTuple):
    """Each function takes a class's number, and a flag for each of its images that says whether it is wanted."""

    pixels: Callable[[int, np.ndarray], Iterable[Pixels]]
    checksum: Callable[[int, np.ndarray], int | None]  # None where that would take as long as the pixels do


def prepare(
    source: DomainLike,
    out: PathLike,
    *,
    split: str = "all",
    max_per_class: int | None = None,
    image_size: int = 84,
    resize: str = "paper",
    invert: bool = False,
    skip_unreadable: bool = False,
    bit_depth: int | None = None,
    download_to: PathLike = "~/.cache/url-models",
) -> list[Path]:
    """Decode images once, into a store that is read quickly. Run it again to carry on, or to repair it.

    Args:
        source: An image folder, `torchvision:NAME`, or a download as `NAME:FOLDER`, for `ilsvrc_2012`, `cu_birds`,
            `quickdraw`, `fungi` or `mscoco`. Or Meta-Dataset's records: one data set's, or the whole folder, which
            gives one store for each inside `out`.
        out: The store's folder.
        split: `"train"`, `"val"`, `"test"` or `"all"`.
        max_per_class: Keep at most this many images of a class, at random.
        image_size: Larger images shrink to this square. Smaller ones keep their size.
        resize: `"paper"`, as Meta-Dataset shrinks them, or `"antialias"`.
        invert: Swap black and white, as Meta-Dataset's Omniglot has.
        skip_unreadable: Count and leave out the images that don't decode.
        bit_depth: How many bits of 16-bit files are in use.
        download_to: Where torchvision's files and Meta-Dataset's lists of classes are kept.

    Returns:
        The stores' paths.

    Examples:
        >>> import url_models as um
        >>> (store,) = um.prepare("data/alpha", "stores/alpha")
        >>> um.load_domain(store).name
        'alpha'
    """
    require_at_least(1, max_per_class=max_per_class, image_size=image_size)
    require_choice("resize method", resize, RESIZE_METHODS)
    preprocessing, reader = Preprocessing(image_size, resize), ImageReader(bit_depth, skip_unreadable)
    found = _sources(source, claim_folder(out, "store"), split, reader, user_path(download_to))
    found = [entry for entry in found if entry[1].class_numbers(split)]
    if not found:
        raise UserError(f"{source} has no classes in the {split} split. Choose another --split.")
    for path, domain, _ in found:
        claim_folder(path, "store", domain.files)
    for path, domain, read_class in found:
        _write(path, domain, read_class, split, max_per_class, preprocessing, invert, reader)
    return [path for path, _, _ in found]


def _sources(
    source: DomainLike, out: Path, split: str, reader: ImageReader, download_to: Path
) -> list[tuple[Path, Domain, _ClassReader]]:
    kind, colon, rest = (
        source.partition(":") if isinstance(source, str) and not os.path.exists(source) else ("", "", "")
    )
    if colon and kind.isidentifier():
        require_choice("data set", kind, ["torchvision", *PUBLISHED_SETS])
        if kind != "torchvision":
            return [(out, *_from_published(kind, user_path(rest), split, download_to))]
        source = load_torchvision(rest, download_to)
    if isinstance(source, str | os.PathLike):
        name, path = name_and_path(source)
        if (path / SPECIFICATION).exists():
            return [(out, *_from_records(path, name))]
        if folders := sorted(spec.parent for spec in path.glob(f"*/{SPECIFICATION}")):
            return [(out / folder.name, *_from_records(folder, None)) for folder in folders]
    domain = open_domain(source, reader)

    def numbers(number: int, wanted: np.ndarray) -> np.ndarray:
        return domain.starts[number] + np.flatnonzero(wanted)  # type: ignore[no-any-return]

    def checksum(number: int, wanted: np.ndarray) -> int | None:
        is_cheap = hasattr(domain.read, "checksums")
        return zlib.crc32(image_checksums(domain, numbers(number, wanted)).tobytes()) if is_cheap else None

    return [(out, domain, _ClassReader(lambda *which: domain.read(numbers(*which)), checksum))]


def _from_published(name: str, folder: Path, split: str, download_to: Path) -> tuple[Domain, _ClassReader]:
    domain, find = open_published(name, folder, split, download_to)
    return domain, _ClassReader(
        lambda number, wanted: find(domain.classes[number].name).pixels(wanted),
        lambda number, _: find(domain.classes[number].name).checksum(),
    )


def _from_records(folder: Path, name: str | None) -> tuple[Domain, _ClassReader]:
    domain = load_domain(read_specification(folder / SPECIFICATION), name)
    return domain, _ClassReader(
        lambda number, wanted: records.read_records(records.record_file(folder, number), wanted),
        lambda number, _: file_checksum(records.record_file(folder, number)),
    )


def _write(
    path: Path,
    domain: Domain,
    read_class: _ClassReader,
    split: str,
    cap: int | None,
    preprocessing: Preprocessing,
    invert: bool,
    reader: ImageReader,
) -> None:
    numbers = domain.class_numbers(split)
    classes = [asdict(domain.classes[number]) for number in numbers]

    def wanted(position: int) -> tuple[int, np.ndarray]:
        """Choose a random subset of a class, since neighbouring files are often frames of one video."""
        size = classes[position]["size"]
        return numbers[position], np.random.default_rng(numbers[position]).permutation(size) < (cap or size)

    has_shrunk: dict[int, bool] = {}  # for each class that this run has read

    def findings() -> dict[str, Any]:
        sides = [domain.shrunk_to, preprocessing.size if any(has_shrunk.values()) else None]
        is_known = any(sides) or len(has_shrunk) == len(classes)
        return {"shrunk_to": min(filter(None, sides), default=None)} if is_known else {}

    def images_of(position: int) -> Iterator[Pixels]:
        has_shrunk[position] = False
        for image in read_class.pixels(*wanted(position)):
            if image.shape[0] * image.shape[1] > preprocessing.size**2:
                has_shrunk[position] = True
                image = preprocessing.resized([image])[0].round().byte().permute(1, 2, 0).numpy()
            yield 255 - image if invert else image

    plan = {
        "name": domain.name,
        "source": hashlib.sha256(repr(classes).encode()).hexdigest(),
        "split": split,
        "max_per_class": min(filter(None, (cap, domain.max_per_class)), default=None),
        "preprocessing": {"image_size": preprocessing.size, "resize": preprocessing.resize, "invert": invert},
        "bit_depth": reader.bit_depth,
        "declared_splits": domain.declared_splits,
        "hierarchy": domain.hierarchy,
        "classes": classes,
        "sources": [read_class.checksum(*wanted(place)) for place in progress(range(len(classes)), "checking sources")],
    }
    write_store(path, plan, images_of, findings)
