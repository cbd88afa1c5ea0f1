"""A run's folder: settings.json, best.pt, last.pt and TensorBoard's events."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from url_models.devices import rank
from url_models.errors import UserError, warn
from url_models.storage.formats import BestCheckpoint, LastCheckpoint
from url_models.storage.reader import PathLike, read_tensors, with_checksum
from url_models.storage.writer import folder_kind, locked, write_json, write_tensors
from url_models.training.settings import DomainSettings, Settings

SETTINGS_FORMAT = 1


class RunFolder:
    """A run's files.

    `record` is all that decides the run's result: its settings, and fingerprints of its data and teachers.
    """

    def __init__(self, path: PathLike, record: dict[str, Any]) -> None:
        self.path, self.record = Path(path), record
        self.best, self.last = self.path / "best.pt", self.path / "last.pt"

    def held(self) -> AbstractContextManager[None]:
        """Keep other runs out of the folder."""
        if (self.path / "settings.json").exists() and folder_kind(self.path) != "run" and not self._has_checkpoint():
            raise UserError(f"{self.path} has a settings.json that is not a run's. Remove it, or give another --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        return locked(self.path, "training in") if rank() == 0 else nullcontext()

    def _has_checkpoint(self) -> bool:
        return self.last.exists() or self.best.exists()

    def read_best(self) -> dict[str, Any]:
        if not self.best.exists():
            raise BestCheckpoint.damaged(self.path, "it has no best.pt")
        BestCheckpoint.parse(content := read_tensors(self.best, BestCheckpoint.REMEDY), self.best)
        return content  # type: ignore[no-any-return]

    def _has_sound_best(self) -> bool:
        try:
            self.read_best()
        except UserError:
            return False
        return True

    def resume(self) -> dict[str, Any] | None:
        """Return the last checkpoint, if there is one. Another run's folder is refused, and left as it is."""
        path = self.last if self.last.exists() else self.best
        content = read_tensors(path, LastCheckpoint.REMEDY) if path.exists() else None
        if content is not None:
            if changes := list(_changes(_completed(LastCheckpoint.parse(content, path).settings), self.record)):
                raise UserError(
                    f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                    "Use the same ones to resume it, or another --out."
                )
            if not content.get("training"):
                content = None
            elif content["training"]["best"] > -math.inf and not self._has_sound_best():
                warn(f"{self.best} is missing or damaged, so the best weights are chosen from the steps that remain.")
                content["training"]["best"] = -math.inf
        if rank() == 0:
            write_json(
                self.path / "settings.json",
                with_checksum({"format": SETTINGS_FORMAT, "kind": "settings", **self.record}),
            )
        return content

    def save(self, path: Path, checkpoint: dict[str, Any], **extra: Any) -> None:
        if rank() == 0:
            write_tensors(path, {**checkpoint, "settings": self.record, **extra})


def _completed(record: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the defaults of any settings that are newer than the run, since it ran with those."""
    tables = record.get("domains")
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        return dict(record)
    domains = {name: asdict(DomainSettings()) | table for name, table in tables.items()}
    return {**asdict(Settings()), "options": {}, **record, "domains": domains}


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    if prefix == "domains." and list(old) != list(new):
        yield f"the domains were {', '.join(old)} and are now {', '.join(new)}"
        return
    for key, value in new.items():
        if isinstance(value, Mapping) and isinstance(old.get(key), Mapping):
            yield from _changes(old[key], value, f"{prefix}{key}.")
        elif old.get(key) != value:
            yield f"{prefix}{key} was {old.get(key)} and is now {value}"
