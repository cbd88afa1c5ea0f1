"""Checksums of a domain's images, by which stores, runs and results know that their data is still the same."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from url_models.data.domain import Domain, Pixels
from url_models.errors import UserError
from url_models.storage.reader import PathLike


def image_checksums(domain: Domain, numbers: np.ndarray) -> np.ndarray:
    """Return a CRC-32 for each image: of its file, from its store, or else of its pixels. It is 0 if unreadable."""
    if hasattr(domain.read, "checksums"):
        return np.asarray(domain.read.checksums(numbers), np.uint32)
    return pixel_checksums(domain.read, numbers)


def pixel_checksums(read: Callable[[Iterable[int]], Iterator[Pixels]], numbers: np.ndarray) -> np.ndarray:
    checksums = np.zeros(len(numbers), np.uint32)
    for place, number in enumerate(numbers):
        with suppress(UserError, OSError):
            (pixels,) = read([number])
            checksums[place] = zlib.crc32(repr(pixels.shape).encode() + pixels.tobytes())
    return checksums


def file_checksum(path: PathLike) -> int:
    checksum = 0
    with suppress(OSError), open(path, "rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
