"""Writing a store, a class at a time, so that an interrupted run can carry on."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from url_models.data.domain import Domain, Pixels
from url_models.data.store import (
    CHECKSUM_BYTES,
    CHECKSUMS,
    HEADER_BYTES,
    INDEX,
    JOURNAL,
    MANIFEST,
    PIXELS,
    PLAN,
    ROW_BYTES,
    StoreReader,
    checksum,
    is_store,
    load_store,
)
from url_models.errors import UserError
from url_models.progress import note, progress
from url_models.storage.formats import StorePlan
from url_models.storage.reader import with_checksum
from url_models.storage.writer import locked, write_json

_PAIR_BYTES = 16  # the journal has one pair for each finished class: the images and the bytes so far


def write_store(
    path: Path,
    plan: dict[str, Any],
    images_of: Callable[[int], Iterable[Pixels]],
    findings: Callable[[], dict[str, Any]],
) -> None:
    """Write the plan's classes in turn, carrying on after the last one that an earlier run finished.

    `findings` gives any more of the manifest, once the images have been read.
    """
    plan = json.loads(json.dumps(StorePlan.header() | plan))
    earlier = _earlier_plan(path, plan)
    earlier_sources = dict(enumerate(earlier.get("sources", [])))  # by class. Older stores have none

    def unchanged(read: Callable[[Iterable[int]], Iterator[Pixels]], starts: Any) -> int:
        """Count the first classes whose stored images are known, or found, to be those of the source."""
        for number, (start, end) in enumerate(progress(list(pairwise(starts)), f"comparing {plan['name']}")):
            if plan["sources"][number] is None or plan["sources"][number] != earlier_sources.get(number):
                pairs = zip_longest(read(range(start, end)), images_of(number), fillvalue=np.empty(0))
                if not all(np.array_equal(*pair) for pair in pairs):
                    return number
        return len(starts) - 1

    if (path / MANIFEST).exists() and (stored := _if_whole(path)):
        if (number := unchanged(stored.read, stored.starts)) < len(plan["classes"]):
            raise UserError(
                f"{path} was prepared from other pixels than {plan['classes'][number]['name']} now has. "
                "Remove it or give another --out."
            )
        note(f"{path} is already prepared.")
        return
    with locked(path, "preparing"), ExitStack() as stack:
        if not earlier or (path / MANIFEST).exists():
            write_json(path / PLAN, plan)
        (path / JOURNAL).touch()
        journal = stack.enter_context((path / JOURNAL).open("r+b"))
        (path / MANIFEST).unlink(missing_ok=True)
        for name in (PIXELS, INDEX, CHECKSUMS):
            (path / name).touch()
        arrays = _Arrays(*(stack.enter_context((path / name).open("r+b")) for name in (PIXELS, INDEX, CHECKSUMS)))
        log = journal.read()
        totals = [[0, 0], *np.frombuffer(log[: len(log) // _PAIR_BYTES * _PAIR_BYTES], "<i8").reshape(-1, 2).tolist()]
        if len(totals) > 1 + len(plan["classes"]) or np.diff(totals, axis=0).min(initial=0) < 0:
            totals = totals[:1]
        if not arrays.keep(*totals[-1]):
            note(f"What {path} held so far is damaged, so it starts again.")
            totals = totals[:1]
            arrays.keep(0, 0)
        arrays.flush()
        if (count := unchanged(StoreReader(path, arrays.end), [images for images, _ in totals])) < len(totals) - 1:
            note(f"The images of {plan['classes'][count]['name']} have changed, so {path} carries on from there.")
            totals = totals[: 1 + count]
            arrays.keep(*totals[-1])
        _cut(journal, _PAIR_BYTES * (len(totals) - 1))
        journal.flush()
        write_json(path / PLAN, plan)  # only now, so that it never vouches for a class that has changed
        for number in progress(range(len(totals) - 1, len(plan["classes"])), f"preparing {plan['name']}", unit="class"):
            for image in images_of(number):
                arrays.append(image)
            totals.append([arrays.count, arrays.end])
            arrays.flush()
            journal.write(np.array(totals[-1], "<i8").tobytes())
            journal.flush()
        arrays.finish()
        sizes = np.diff([images for images, _ in totals]).tolist()
        classes = [{**entry, "size": size} for entry, size in zip(plan["classes"], sizes, strict=True)]
        write_json(path / MANIFEST, with_checksum({**plan, **findings(), "classes": classes, "bytes": arrays.end}))
        (path / JOURNAL).unlink()
        (path / PLAN).unlink()


class _Arrays:
    """A store's three open files, which hold `count` images in `end` bytes of pixels."""

    def __init__(self, pixels: BinaryIO, index: BinaryIO, checksums: BinaryIO) -> None:
        self.pixels, self.index, self.checksums = pixels, index, checksums
        self.count = self.end = 0

    def keep(self, count: int, end: int) -> bool:
        """Cut the files back to their first images, if those are sound. Format 1 gets its checksums here."""
        for file in (self.pixels, self.index, self.checksums):
            file.seek(HEADER_BYTES)
        self.count = self.end = 0
        while self.count < count:
            row = self.index.read(ROW_BYTES).ljust(ROW_BYTES, b"\0")
            offset, height, width, channels = np.frombuffer(row, "<i8").tolist()
            size = height * width * channels
            if offset != self.end or not 0 < size <= end - offset or len(pixels := self.pixels.read(size)) < size:
                return False
            if not (stored := self.checksums.read(CHECKSUM_BYTES)):
                self.checksums.write(checksum(row, pixels))
            elif stored != checksum(row, pixels):
                return False
            self.count, self.end = self.count + 1, self.end + size
        _cut(self.pixels, HEADER_BYTES + self.end)
        _cut(self.index, HEADER_BYTES + ROW_BYTES * count)
        _cut(self.checksums, HEADER_BYTES + CHECKSUM_BYTES * count)
        return self.end == end

    def append(self, image: Pixels) -> None:
        kept = image[..., :1] if (image == image[..., :1]).all() else image
        row, pixels = np.array([self.end, *kept.shape], "<i8").tobytes(), kept.tobytes()
        self.index.write(row)
        self.checksums.write(checksum(row, pixels))
        self.count, self.end = self.count + 1, self.end + self.pixels.write(pixels)

    def flush(self) -> None:
        for file in (self.pixels, self.index, self.checksums):
            file.flush()
            os.fsync(file.fileno())

    def finish(self) -> None:
        shapes = {"|u1": (self.end,), "<i8": (self.count, 4), "<u4": (self.count,)}
        for file, (descr, shape) in zip((self.pixels, self.index, self.checksums), shapes.items(), strict=True):
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
        self.flush()


def _earlier_plan(path: Path, plan: dict[str, Any]) -> dict[str, Any]:
    """Return the plan that the folder was begun with, if any. Refuse one that holds another store, or anything else."""
    if is_store(path):
        if not (described := [path / name for name in (MANIFEST, PLAN) if (path / name).exists()]):
            raise StorePlan.damaged(path, f"it has no {MANIFEST}")
        earlier = StorePlan.checked_json(described[0])
        if changed := [
            key for key in plan if key not in ("format", "classes", "sources") and earlier.get(key) != plan[key]
        ]:
            raise UserError(f"{path} was prepared with another {', '.join(changed)}. Remove it or give another --out.")
        return earlier
    if path.exists() and any(not entry.name.startswith(".") for entry in path.iterdir()):
        raise UserError(f"{path} is not empty and is not a store. Give a new folder as --out.")
    return {}


def _if_whole(path: Path) -> Domain | None:
    try:
        domain = load_store(path)
        deque(progress(domain.read(range(domain.starts[-1])), f"checking {domain.name}", total=domain.starts[-1]), 0)
    except UserError:
        note(f"{path} is damaged, so it is prepared again.")
        return None
    return domain


def _cut(file: BinaryIO, length: int) -> None:
    file.truncate(length)
    file.seek(length)
