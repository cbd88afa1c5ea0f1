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
    name: str
    split: str
    size: int
    group: str | None = None  # an episode stays within one group, such as an alphabet


@dataclass(frozen=True)
class Domain:
    """Images are numbered through the classes in order; `read` yields those asked for."""

    name: str
    classes: Sequence[ImageClass] = field(repr=False)
    read: Callable[[Iterable[int]], Iterator[Pixels]] = field(repr=False)
    hierarchy: Sequence[Sequence[str]] = field(default=(), repr=False)  # the classes under each inner node
    declared_splits: bool = True
    max_per_class: int | None = None  # the cap that `prepare` applied
    files: Sequence[str] = field(default=(), repr=False)  # those that it is read from, which no output may replace
    labelled: bool = True  # otherwise its one class holds all its images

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
    """70/15/15 in the order of the names' SHA-256, so that no seed, backbone or file order has a say."""
    ordered = sorted(set(names), key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest())
    held_out = (15 * len(ordered) + 50) // 100
    splits = ["train"] * (len(ordered) - 2 * held_out) + ["val"] * held_out + ["test"] * held_out
    return dict(zip(ordered, splits, strict=True))
