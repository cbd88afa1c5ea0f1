"""A run's folder: settings.json, best.pt, last.pt and TensorBoard's events."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from url_models.backbones import checkpoints
from url_models.devices import rank
from url_models.errors import UserError, warn
from url_models.files import PathLike, with_checksum
from url_models.outputs import SCRATCH_FILES, folder_kind, write_json, write_tensors
from url_models.schema import whole
from url_models.training.settings import DomainSettings, Settings

SETTINGS_FORMAT = 1
_LOCK = ".lock"
_STALE_SECONDS = 24 * 3600  # a younger scratch file may belong to a command that is writing beside the run
_RESUMABLE = checkpoints.CHECKPOINT._replace(
    schema={
        **checkpoints.CHECKPOINT.schema,
        "settings?": dict,
        "step": whole(),
        "training?": {
            "optimisers": [{"state": dict, "param_groups": [dict]}],
            "adaptors": dict,
            "best": float,
            "kept?": {str: float},
        },
    },
    remedy="Copy it again, or remove it to train from the start.",
)


class RunFolder:
    """`record` is all that decides the run's result: its settings, and fingerprints of its data and teachers."""

    def __init__(self, path: PathLike, record: dict[str, Any]) -> None:
        self.path, self.record = Path(path), record
        self.best, self.last = self.path / "best.pt", self.path / "last.pt"

    @contextmanager
    def held(self) -> Iterator[None]:
        if (self.path / "settings.json").exists() and folder_kind(self.path) != "run" and not self._has_checkpoint():
            raise UserError(f"{self.path} has a settings.json that is not a run's. Remove it, or give another --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            if rank() == 0:
                self._lock(stack)
            yield

    def _lock(self, stack: ExitStack) -> None:
        try:
            stack.enter_context(FileLock(self.path / _LOCK, timeout=0))
        except Timeout as error:
            raise UserError(f"Another process is training in {self.path}. Wait for it, or stop it.") from error
        except (OSError, NotImplementedError):  # some network file systems have no locks
            return
        for left_by_a_kill in self.path.glob(SCRATCH_FILES):
            if time.time() - left_by_a_kill.stat().st_mtime > _STALE_SECONDS:
                left_by_a_kill.unlink()

    def _has_checkpoint(self) -> bool:
        return self.last.exists() or self.best.exists()

    def read_best(self) -> dict[str, Any]:
        best = checkpoints.CHECKPOINT._replace(remedy="Copy it again, or copy last.pt in its place.")
        if not self.best.exists():
            raise best.damaged(self.path, "it has no best.pt")
        return best.read_tensors(self.best)

    def _has_sound_best(self) -> bool:
        try:
            self.read_best()
        except UserError:
            return False
        return True

    def resume(self) -> dict[str, Any] | None:
        """The last checkpoint, if there is one. Another run's folder is refused, and left as it is."""
        path = self.last if self.last.exists() else self.best
        content = _RESUMABLE.read_tensors(path) if path.exists() else None
        if content is not None:
            if changes := list(_changes(_completed(content.get("settings", {})), self.record)):
                raise UserError(
                    f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                    "Use the same ones to resume it, or another --out."
                )
            if "training" not in content:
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
    """A run from before a setting existed ran with its default. Format 1 calls the method `objective`."""
    tables = record.get("domains")
    if not isinstance(tables, dict) or not all(isinstance(each, dict) for each in tables.values()):
        return dict(record)
    domains = {name: asdict(DomainSettings()) | table for name, table in tables.items()}
    return {**asdict(Settings()), "method": record.get("objective"), "options": {}, **record, "domains": domains}


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    if prefix == "domains." and list(old) != list(new):
        yield f"the domains were {', '.join(old)} and are now {', '.join(new)}"
        return
    for key, value in new.items():
        if isinstance(value, Mapping) and isinstance(old.get(key), Mapping):
            yield from _changes(old[key], value, f"{prefix}{key}.")
        elif old.get(key) != value:
            yield f"{prefix}{key} was {old.get(key)} and is now {value}"
