"""Writing results, without losing another run's."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from url_models.errors import UserError
from url_models.evaluation.results import Results
from url_models.progress import note
from url_models.storage.reader import read_json
from url_models.storage.writer import atomic, file_kind, in_turn, write_json


def write_results(path: Path, results: Results) -> None:
    """Write `NAME.json`. If it has figures that these lack, first copy it to `NAME.1.json`, or the next free name."""
    with in_turn(path):
        if file_kind(path) and not _repeats(results, path):
            names = (path.with_name(f"{path.stem[:200]}.{number}{path.suffix}") for number in count(1))
            with atomic(kept := next(name for name in names if not name.exists())) as scratch:
                shutil.copyfile(path, scratch)
            note(f"{path} held another run's results, which are now in {kept}.")
        write_json(path, results)


def _repeats(results: Results, path: Path) -> bool:
    with suppress(UserError, AttributeError, LookupError, TypeError):
        return _figures(read_json(path)).items() <= _figures(results).items()
    return False


def _figures(results: Results) -> dict[Any, Any]:
    backbones = tuple(results.get("settings", {}).get("backbone", ()))
    return {
        (backbones, domain, key): entry
        for domain, entries in results["domains"].items()
        for key, entry in entries.items()
    }
