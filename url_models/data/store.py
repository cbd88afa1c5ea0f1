"""The store: a domain's decoded pixels in two .npy files, with a manifest.

pixels.npy   uint8 (bytes,): every image, row-major (height, width, channels), one after another
index.npy    int64 (images, 4): each image's offset into pixels.npy, height, width and channels (1 or 3)
"""

import fcntl
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from url_models.data.domain import Domain, ImageClass, Pixels
from url_models.errors import UserError
from url_models.files import read_json, require_format, write_json
from url_models.progress import note, progress

FORMAT = 1
_MANIFEST, _PLAN, _JOURNAL = "manifest.json", "unfinished.json", "unfinished.log"
_HEADER_BYTES = 128  # NumPy pads the header so that it stays this long as the first dimension grows
_ROW_BYTES = 4 * 8


def is_store(path: Path) -> bool:
    return (path / _PLAN).exists() or ((path / _MANIFEST).exists() and (path / "pixels.npy").exists())


def load_store(path: Path) -> Domain:
    if not (path / _MANIFEST).exists():
        raise UserError(f"The store {path} is unfinished. Run the same `url-models prepare` command again.")
    manifest = read_json(path / _MANIFEST)
    require_format(manifest, path / _MANIFEST, "store", FORMAT)
    classes = [ImageClass(**entry) for entry in manifest["classes"]]
    index_bytes = _ROW_BYTES * sum(image_class.size for image_class in classes)
    for name, expected in (("pixels.npy", manifest["bytes"]), ("index.npy", index_bytes)):
        if (path / name).stat().st_size != _HEADER_BYTES + expected:
            raise UserError(f"{path / name} is not the size that its manifest gives. Copy or prepare the store again.")

    def read(numbers: Iterable[int]) -> Iterator[Pixels]:
        # Plain reads, since every page touched through a memory map would stay in the resident set.
        with (path / "index.npy").open("rb", 0) as index, (path / "pixels.npy").open("rb", 0) as pixels:
            for number in numbers:
                index.seek(_HEADER_BYTES + _ROW_BYTES * int(number))
                offset, *shape = np.frombuffer(index.read(_ROW_BYTES), "<i8").tolist()
                image = np.empty(shape, np.uint8)
                pixels.seek(_HEADER_BYTES + offset)
                pixels.readinto(image.data)
                yield image if shape[2] == 3 else image.repeat(3, axis=2)

    return Domain(
        manifest["name"], classes, read, manifest["hierarchy"], manifest["declared_splits"], manifest["max_per_class"]
    )


def write_store(path: Path, plan: dict[str, Any], images_of: Callable[[int], Iterable[Pixels]]) -> None:
    """Write the plan's classes in turn, carrying on after the last one that an earlier run finished."""
    plan = json.loads(json.dumps({"format": FORMAT, "kind": "store", **plan}))
    if _claim(path, plan):
        note(f"{path} is already prepared.")
        return
    for name in ("pixels.npy", "index.npy", _JOURNAL):
        (path / name).touch()
    with (
        (path / "pixels.npy").open("r+b") as pixels,
        (path / "index.npy").open("r+b") as index,
        (path / _JOURNAL).open("r+b") as journal,
    ):
        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"Another process is preparing {path}. Wait for it, or stop it.") from error
        # The journal has one pair per finished class: the images and the bytes so far.
        log = journal.read()
        totals = [[0, 0], *np.frombuffer(log[: len(log) // 16 * 16], "<i8").reshape(-1, 2).tolist()]
        count, end = totals[-1]
        _cut(journal, 16 * (len(totals) - 1))
        _cut(pixels, _HEADER_BYTES + end)
        _cut(index, _HEADER_BYTES + _ROW_BYTES * count)
        for number in progress(range(len(totals) - 1, len(plan["classes"])), f"preparing {plan['name']}", unit="class"):
            for image in images_of(number):
                kept = image[..., :1] if (image == image[..., :1]).all() else image
                index.write(np.array([end, *kept.shape], "<i8").tobytes())
                end += pixels.write(kept.tobytes())
                count += 1
            totals.append([count, end])
            _flush(pixels, index)
            journal.write(np.array(totals[-1], "<i8").tobytes())
            journal.flush()
        for file, descr, shape in ((pixels, "|u1", (end,)), (index, "<i8", (count, 4))):
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
        _flush(pixels, index)
        sizes = np.diff([images for images, _ in totals]).tolist()
        classes = [{**entry, "size": size} for entry, size in zip(plan["classes"], sizes, strict=True)]
        write_json(path / _MANIFEST, {**plan, "classes": classes, "bytes": end})
    (path / _JOURNAL).unlink()
    (path / _PLAN).unlink()


def _claim(path: Path, plan: dict[str, Any]) -> bool:
    """Make `path` this plan's own, touching nothing that belongs to another. True if it is finished already."""
    finished = (path / _MANIFEST).exists()
    if is_store(path):
        earlier = read_json(path / (_MANIFEST if finished else _PLAN))
        if changed := [key for key in plan if key != "classes" and earlier.get(key) != plan[key]]:
            raise UserError(f"{path} was prepared with another {', '.join(changed)}. Remove it or give another --out.")
    elif path.exists() and any(not entry.name.startswith(".") for entry in path.iterdir()):
        raise UserError(f"{path} is not empty and is not a store. Give a new folder as --out.")
    else:
        write_json(path / _PLAN, plan)
    return finished


def _cut(file: BinaryIO, length: int) -> None:
    file.truncate(length)
    file.seek(length)


def _flush(*files: BinaryIO) -> None:
    for file in files:
        file.flush()
        os.fsync(file.fileno())
