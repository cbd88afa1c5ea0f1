"""The store: a domain's decoded pixels in .npy files, with a manifest.

pixels.npy      uint8 (bytes,): every image, row-major (height, width, channels), one after another
index.npy       int64 (images, 4): each image's offset into pixels.npy, height, width and channels (1 or 3)
checksums.npy   uint32 (images,): the CRC-32 of each image's row of the index and its pixels. Format 1 has none
"""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from url_models.data.checksums import pixel_checksums
from url_models.data.domain import Domain, ImageClass, Pixels
from url_models.errors import UserError
from url_models.storage.formats import Manifest
from url_models.storage.writer import STORE_FILES, folder_kind

MANIFEST, PIXELS, INDEX, CHECKSUMS, PLAN, JOURNAL = STORE_FILES
HEADER_BYTES = 128  # NumPy pads the header so that it stays this long as the first dimension grows
ROW_BYTES, CHECKSUM_BYTES = 4 * 8, 4
_SAMPLE = 100


def is_store(path: Path) -> bool:
    return folder_kind(path) == "store"


def checksum(row: bytes, pixels: Any) -> bytes:
    return zlib.crc32(pixels, zlib.crc32(row)).to_bytes(CHECKSUM_BYTES, "little")


def load_store(path: Path) -> Domain:
    """The manifest and the files' sizes are checked now, and each image when it is read."""
    if not (path / MANIFEST).exists():
        if (path / PLAN).exists():
            raise UserError(f"The store {path} is unfinished. Run the same `url-models prepare` command again.")
        raise Manifest.damaged(path, f"it has no {MANIFEST}")
    manifest = Manifest.model_validate(Manifest.checked_json(path / MANIFEST))
    classes = [ImageClass(**dict(entry)) for entry in manifest.classes]
    count = sum(image_class.size for image_class in classes)
    sizes = {PIXELS: manifest.bytes, INDEX: ROW_BYTES * count}
    if manifest.format > 1:
        sizes[CHECKSUMS] = CHECKSUM_BYTES * count
    for name, expected in sizes.items():
        if not (path / name).is_file() or (path / name).stat().st_size != HEADER_BYTES + expected:
            raise Manifest.damaged(path / name, "it is missing, or is not the size that its manifest gives")
    return Domain(
        manifest.name,
        classes,
        StoreReader(path, manifest.bytes, CHECKSUMS in sizes),
        manifest.hierarchy,
        manifest.declared_splits,
        manifest.max_per_class,
        [str(path / name) for name in (MANIFEST, *sizes)],
        shrunk_to=manifest.shrunk_to if "shrunk_to" in manifest.model_fields_set else _shrunk_to(path, manifest, count),
    )


def _shrunk_to(path: Path, manifest: Manifest, count: int) -> int | None:
    """A store that doesn't say has shrunk its images if any of a sample of them is the very square that it makes."""
    if not count or (size := manifest.preprocessing.get("image_size")) is None:
        return None
    index = np.memmap(path / INDEX, "<i8", "r", HEADER_BYTES, (count, 4))
    return int(size) if (index[:: max(1, count // _SAMPLE), 1:3] == size).all(1).any() else None


@dataclass(frozen=True)
class StoreReader:
    path: Path
    total_bytes: int
    has_checksums: bool = True

    def __call__(self, numbers: Iterable[int]) -> Iterator[Pixels]:
        return _read(self.path, numbers, self.total_bytes, self.has_checksums)

    def checksums(self, numbers: np.ndarray) -> np.ndarray:
        if not self.has_checksums or not len(numbers):
            return pixel_checksums(self, numbers)
        return np.array(np.memmap(self.path / CHECKSUMS, "<u4", "r", HEADER_BYTES)[numbers])


def _read(path: Path, numbers: Iterable[int], total_bytes: int, has_checksums: bool) -> Iterator[Pixels]:
    # Plain reads, since every page touched through a memory map would stay in the resident set.
    with ExitStack() as stack:
        names = (INDEX, PIXELS, CHECKSUMS) if has_checksums else (INDEX, PIXELS)
        files = {name: stack.enter_context((path / name).open("rb", 0)) for name in names}

        def read(name: str, offset: int, count: int) -> bytes:
            files[name].seek(HEADER_BYTES + offset)
            return files[name].read(count)

        for number in map(int, numbers):
            # Each image ends where the next begins, which checks the index even where there are no checksums.
            rows = read(INDEX, ROW_BYTES * number, 2 * ROW_BYTES)
            offset, *shape, end = [*np.frombuffer(rows, "<i8").tolist(), total_bytes][:5]
            fits = min(shape) > 0 and shape[2] in (1, 3) and 0 <= offset < end <= total_bytes
            if not fits or offset + shape[0] * shape[1] * shape[2] != end:
                raise Manifest.damaged(path / INDEX, f"the entry of image {number} is not valid")
            pixels = read(PIXELS, offset, end - offset)
            if has_checksums and read(CHECKSUMS, CHECKSUM_BYTES * number, 4) != checksum(rows[:ROW_BYTES], pixels):
                raise Manifest.damaged(path / PIXELS, f"the checksum of image {number} is wrong")
            yield np.frombuffer(pixels, np.uint8).reshape(shape).repeat(3 // shape[2], axis=2)
