"""A run's folder: settings.json, best.pt, last.pt and TensorBoard's events."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from url_models.backbones import checkpoints
from url_models.backbones.backbone import Backbone
from url_models.devices import rank
from url_models.errors import UserError
from url_models.files import PathLike, read_tensors, require_format, write_json, write_tensors

SETTINGS_FORMAT = 1


class RunFolder:
    """`record` is all that decides the run's result: its settings, and fingerprints of its data and teachers."""

    def __init__(self, path: PathLike, record: dict[str, Any]) -> None:
        self.path, self.record = Path(path), record
        self.best, self.last = self.path / "best.pt", self.path / "last.pt"

    @contextmanager
    def held(self) -> Iterator[None]:
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Give a folder as --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            if rank() == 0:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError as error:
                    raise UserError(f"Another process is training in {self.path}. Wait for it, or stop it.") from error
                except OSError:
                    pass  # some network file systems can't lock a folder
            yield
        finally:
            os.close(descriptor)

    def resume(self) -> dict[str, Any] | None:
        """The last checkpoint, if there is one. Another run's folder is refused, and left as it is."""
        path = self.last if self.last.exists() else self.best
        content = read_tensors(path) if path.exists() else None
        if content is not None:
            require_format(content, path, "checkpoint", checkpoints.FORMAT)
            if changes := list(_changes(content.get("settings", {}), self.record)):
                raise UserError(
                    f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                    "Use the same ones to resume it, or another --out."
                )
            if "training" not in content:
                content = None
        if rank() == 0:
            write_json(self.path / "settings.json", {"format": SETTINGS_FORMAT, "kind": "settings", **self.record})
        return content

    def save(self, path: Path, backbone: Backbone, **extra: Any) -> None:
        if rank() == 0:
            write_tensors(path, {**checkpoints.to_checkpoint(backbone), "settings": self.record, **extra})


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    if prefix == "domains." and list(old) != list(new):
        yield f"the domains were {', '.join(old)} and are now {', '.join(new)}"
        return
    for key, value in new.items():
        if isinstance(value, Mapping) and key in old:
            yield from _changes(old[key], value, f"{prefix}{key}.")
        elif old.get(key) != value:
            yield f"{prefix}{key} was {old.get(key)} and is now {value}"
