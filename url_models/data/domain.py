"""A domain: classes of images, split by class, with random access to any image."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from url_models.errors import require_choice

SPLITS = ("train", "val", "test")
Pixels = np.ndarray  # uint8, (height, width, 3)


@dataclass(frozen=True)
class ImageClass:
    """One class of a `Domain`.

    Attributes:
        name: Its label.
        split: `"train"`, `"val"` or `"test"`.
        size: How many images it has.
        group: An episode stays within one group, such as an alphabet.

    Examples:
        >>> import url_models as um
        >>> um.ImageClass("alpha", "train", 20, group="Greek").size
        20
    """

    name: str
    split: str
    size: int
    group: str | None = None


@dataclass(frozen=True)
class Domain:
    """A set of classes of images, split by class into train, val and test. `load_domain` makes one from files.

    Attributes:
        name: What results and presets call it.
        classes: Images are numbered through these, in order.
        read: From image numbers to their (h, w, 3) uint8 pixels.
        hierarchy: The classes under each inner node. An episode stays under one.
        declared_splits: Whether the splits came with the data, and not from a hash of the names.
        max_per_class: The cap that `prepare` applied.
        files: Those that it is read from, which no output may replace.
        labelled: False if its one class just holds all its images.
        shrunk_to: The side to which `prepare` shrank its images, if it did.

    Examples:
        >>> import numpy as np, url_models as um
        >>> pixels = np.zeros((6, 8, 8, 3), np.uint8)
        >>> classes = [um.ImageClass("dark", "test", 4), um.ImageClass("darker", "test", 2)]
        >>> um.Domain("night", classes, lambda numbers: (pixels[number] for number in numbers)).starts.tolist()
        [0, 4, 6]
    """

    name: str
    classes: Sequence[ImageClass] = field(repr=False)
    read: Callable[[Iterable[int]], Iterator[Pixels]] = field(repr=False)
    hierarchy: Sequence[Sequence[str]] = field(default=(), repr=False)
    declared_splits: bool = True
    max_per_class: int | None = None
    files: Sequence[str] = field(default=(), repr=False)
    labelled: bool = True
    shrunk_to: int | None = None

    @cached_property
    def starts(self) -> np.ndarray:
        """The number of each class's first image, then the total."""
        return np.cumsum([0, *(image_class.size for image_class in self.classes)])

    def class_numbers(self, split: str) -> list[int]:
        require_choice("split", split, (*SPLITS, "all"))
        return [number for number, image_class in enumerate(self.classes) if split in (image_class.split, "all")]

    def class_names(self, split: str) -> list[str]:
        return list(dict.fromkeys(self.classes[number].name for number in self.class_numbers(split)))

    def training_classes(self) -> list[str]:
        """The name of each training label."""
        return [self.classes[number].name for number in self.class_numbers("train") if self.labelled]

    def evaluation_split(self) -> str:
        """The test split, or all classes where an undeclared test split would have under five."""
        return "test" if self.declared_splits or len(self.class_numbers("test")) >= 5 else "all"


class ImageRanges:
    """Some of a domain's classes as one sequence of images, in memory that grows with the classes alone."""

    def __init__(self, domain: Domain, class_numbers: Sequence[int]) -> None:
        self._starts = domain.starts[list(class_numbers)]
        self._offsets = np.cumsum([0, *(domain.classes[number].size for number in class_numbers)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The image numbers at these positions, and which of the classes each belongs to."""
        labels = np.searchsorted(self._offsets, positions, side="right") - 1
        return self._starts[labels] + positions - self._offsets[labels], labels


def splits_by_name(names: Iterable[str]) -> dict[str, str]:
    """Split the names 70/15/15 in the order of their SHA-256, so that no seed, backbone or file order has a say."""
    ordered = sorted(set(names), key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest())
    held_out = (15 * len(ordered) + 50) // 100
    splits = ["train"] * (len(ordered) - 2 * held_out) + ["val"] * held_out + ["test"] * held_out
    return dict(zip(ordered, splits, strict=True))
