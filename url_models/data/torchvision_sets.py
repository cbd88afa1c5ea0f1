"""The data sets of torchvision that Meta-Dataset uses, with its class splits (Triantafillou et al., ICLR 2020)."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from url_models.data.domain import SPLITS, Domain, ImageClass, Pixels
from url_models.data.images import read_image
from url_models.errors import UserError, require_choice

# The validation and the test classes. All others are for training.
_HELD_OUT = {
    "omniglot": (
        "Alphabet_of_the_Magi,Blackfoot_(Canadian_Aboriginal_Syllabics),Inuktitut_(Canadian_Aboriginal_Syllabics),"
        "Ojibwe_(Canadian_Aboriginal_Syllabics),Tagalog",
        "",
    ),
    "aircraft": (
        "737-900,757-300,767-200,A310,A320,BAE 146-300,CRJ-900,DC-10,DC-8,DC-9-30,DHC-8-300,Gulfstream V,SR-20,"
        "Tornado,Yak-42",
        "737-400,737-800,757-200,767-400,ATR-42,BAE-125,Beechcraft 1900,Boeing 717,CRJ-200,CRJ-700,E-170,L-1011,"
        "MD-90,Saab 2000,Spitfire",
    ),
    "dtd": (
        "gauzy,grid,lined,paisley,porous,scaly,spiralled",
        "banded,bumpy,crosshatched,knitted,sprinkled,stratified,woven",
    ),
    "vgg_flower": (
        "010,016,017,023,026,047,053,056,057,062,082,083,086,097,102",
        "005,009,015,019,035,040,041,042,045,046,065,085,089,094,096,098",
    ),
}


class _Image(NamedTuple):
    split: str
    name: str
    group: str | None
    read: Callable[[], Pixels]


def _split(domain: str, name: str) -> str:
    val, test = (names.split(",") for names in _HELD_OUT[domain])
    return "val" if name in val else "test" if name in test else "train"


def _test_only(data: Any, labels: Iterable[Any]) -> Iterator[_Image]:
    for number, label in enumerate(labels):
        yield _Image("test", f"{int(label):02d}", None, partial(lambda at: read_image(data[at][0]), number))


def _small_images(kind: str, datasets: Any, root: Path) -> Iterator[_Image]:
    data = getattr(datasets, kind)(root, train=False, download=True)
    return _test_only(data, data.targets)


def _traffic_signs(datasets: Any, root: Path) -> Iterator[_Image]:
    data = datasets.GTSRB(root, "train", download=True)
    return _test_only(data, [label for _, label in data._samples])


def _omniglot(datasets: Any, root: Path) -> Iterator[_Image]:
    for background in (True, False):
        for path in sorted(Path(datasets.Omniglot(root, background, download=True).target_folder).glob("*/*/*.png")):
            alphabet, character = path.parts[-3:-1]
            split = _split("omniglot", alphabet) if background else "test"
            yield _Image(split, f"{alphabet}-{character}", alphabet, partial(lambda at: 255 - read_image(at), path))


def _textures(datasets: Any, root: Path) -> Iterator[_Image]:
    for part in SPLITS:
        for path in datasets.DTD(root, part, download=True)._image_files:
            yield _Image(_split("dtd", path.parent.name), path.parent.name, None, partial(read_image, path))


def _flowers(datasets: Any, root: Path) -> Iterator[_Image]:
    for part in SPLITS:
        data = datasets.Flowers102(root, part, download=True)
        for path, name in zip(data._image_files, (f"{label + 1:03d}" for label in data._labels), strict=True):
            yield _Image(_split("vgg_flower", name), name, None, partial(read_image, path))


def _aircraft(datasets: Any, root: Path) -> Iterator[_Image]:
    def cropped(path: str, left: int, top: int, right: int, bottom: int) -> Pixels:
        return read_image(path)[top - 1 : bottom - 1, left - 1 : right - 1]  # boxes count from 1

    for part in ("trainval", "test"):
        data = datasets.FGVCAircraft(root, part, download=True)
        lines = Path(data._data_path, "data/images_box.txt").read_text().splitlines()
        boxes = {name: list(map(int, box)) for name, *box in map(str.split, lines)}
        for path, name in zip(data._image_files, (data.classes[label] for label in data._labels), strict=True):
            yield _Image(_split("aircraft", name), name, None, partial(cropped, path, *boxes[Path(path).stem]))


_LOADERS: dict[str, Callable[[Any, Path], Iterator[_Image]]] = {
    "omniglot": _omniglot,
    "aircraft": _aircraft,
    "dtd": _textures,
    "vgg_flower": _flowers,
    "traffic_sign": _traffic_signs,
    "mnist": partial(_small_images, "MNIST"),
    "cifar10": partial(_small_images, "CIFAR10"),
    "cifar100": partial(_small_images, "CIFAR100"),
}
_TORCHVISION_NAMES = {"fgvcaircraft": "aircraft", "flowers102": "vgg_flower", "gtsrb": "traffic_sign"}


def load_torchvision(name: str, download_to: Path) -> Domain:
    """Load a data set by Meta-Dataset's name or torchvision's. What `download_to` lacks is downloaded."""
    from torchvision import datasets

    name = _TORCHVISION_NAMES.get(name.lower(), name.lower())
    require_choice("torchvision data set", name, _LOADERS)
    found = defaultdict(list)
    try:
        for image in _LOADERS[name](datasets, download_to):
            found[SPLITS.index(image.split), image.name, image.group].append(image.read)
    except (OSError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"Can't get {name} into {download_to}: {cause} Check the connection.") from error
    keys = sorted(found)
    readers = [read for key in keys for read in found[key]]
    classes = [ImageClass(key[1], SPLITS[key[0]], len(found[key]), key[2]) for key in keys]
    return Domain(name, classes, lambda numbers: (readers[number]() for number in numbers))
