"""Folders, records and torchvision's data sets into stores."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from url_models.data import records
from url_models.data.domain import Domain, Pixels
from url_models.data.images import ImageReader
from url_models.data.loading import DomainLike, load_domain, name_and_path, open_domain
from url_models.data.preprocessing import RESIZE_METHODS, Preprocessing
from url_models.data.specification import SPECIFICATION, read_specification
from url_models.data.store_writer import write_store
from url_models.data.torchvision_sets import load_torchvision
from url_models.errors import UserError, require_choice
from url_models.limits import require_at_least
from url_models.storage.reader import PathLike, user_path
from url_models.storage.writer import claim_folder

_ClassReader = Callable[[int, np.ndarray], Iterable[Pixels]]  # (class number, which of its images) to pixels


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
        source: An image folder, one data set's Meta-Dataset records, `torchvision:NAME`, or a whole records folder,
            which gives one store for each data set inside `out`.
        out: The store's folder.
        split: `"train"`, `"val"`, `"test"` or `"all"`.
        max_per_class: Keep at most this many images of a class, at random.
        image_size: Larger images shrink to this square. Smaller ones keep their size.
        resize: `"paper"`, as Meta-Dataset shrinks them, or `"antialias"`.
        invert: Swap black and white, as Meta-Dataset's Omniglot has.
        skip_unreadable: Count and leave out the images that don't decode.
        bit_depth: How many bits of 16-bit files are in use.
        download_to: Where torchvision keeps its files.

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
    found = _sources(source, claim_folder(out, "store"), reader, user_path(download_to))
    found = [entry for entry in found if entry[1].class_numbers(split)]
    if not found:
        raise UserError(f"{source} has no classes in the {split} split. Choose another --split.")
    for path, domain, _ in found:
        claim_folder(path, "store", domain.files)
    for path, domain, read_class in found:
        _write(path, domain, read_class, split, max_per_class, preprocessing, invert, reader)
    return [path for path, _, _ in found]


def _sources(
    source: DomainLike, out: Path, reader: ImageReader, download_to: Path
) -> list[tuple[Path, Domain, _ClassReader]]:
    if isinstance(source, str) and source.startswith("torchvision:"):
        source = load_torchvision(source.removeprefix("torchvision:"), download_to)
    if isinstance(source, str | os.PathLike):
        name, path = name_and_path(source)
        if (path / SPECIFICATION).exists():
            return [(out, *_from_records(path, name))]
        if folders := sorted(spec.parent for spec in path.glob(f"*/{SPECIFICATION}")):
            return [(out / folder.name, *_from_records(folder, None)) for folder in folders]
    domain = open_domain(source, reader)
    return [(out, domain, lambda number, wanted: domain.read(domain.starts[number] + np.flatnonzero(wanted)))]


def _from_records(folder: Path, name: str | None) -> tuple[Domain, _ClassReader]:
    domain = load_domain(read_specification(folder / SPECIFICATION), name)
    return domain, lambda number, wanted: records.read_records(records.record_file(folder, number), wanted)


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

    def images_of(position: int) -> Iterator[Pixels]:
        size = classes[position]["size"]
        # A random subset, since neighbouring files are often frames of one video.
        wanted = np.random.default_rng(numbers[position]).permutation(size) < (cap or size)
        for image in read_class(numbers[position], wanted):
            if image.shape[0] * image.shape[1] > preprocessing.size**2:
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
    }
    write_store(path, plan, images_of)
